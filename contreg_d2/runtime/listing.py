"""Listing a user's folder, without what operating systems, other programs and this one leave in it."""

import csv
import os
from pathlib import Path
from urllib.parse import quote, unquote

from contreg_d2.errors import UserError

MAX_FOLDER_DEPTH = 32
MANIFEST = ".contreg_output"  # in an output folder: the files that `predict` wrote there, one a line
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir"}
_MARKS_OF_A_RUN = {"config.yaml", "metrics.json"}
VERDICT_COLUMNS = ["image", "verdict", "defects", "top_score", "classes", "error"]


def list_files(root: Path, skipped: list[str] | None = None) -> list[str]:
    """Sorted POSIX paths, relative to `root`, of the files below it. Links are followed.

    Hidden files and run folders are left out. So are the files that `predict` wrote, whose paths are
    appended to `skipped`.
    """
    names: list[str] = []
    ours: set[str] = set()

    def visit(folder: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors:
            return
        if len(ancestors) > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder}: folders are nested more than {MAX_FOLDER_DEPTH} deep")
        try:
            with os.scandir(folder) as scan:
                children = [c for c in scan if not c.name.startswith(".") and c.name.lower() not in _JUNK]
        except OSError as error:
            raise UserError(f"{folder}: cannot be listed: {error.strerror}") from error
        if ancestors and {child.name for child in children} >= _MARKS_OF_A_RUN:
            return
        ours.update(prefix + name for name in written_by_predict(Path(folder)))
        for child in children:
            # A link that leads nowhere, or to itself, is listed: it is to be reported, not to go missing.
            if not os.path.exists(child.path) or child.is_file():
                names.append(prefix + child.name)
            elif child.is_dir():
                visit(child.path, f"{prefix}{child.name}/", (*ancestors, real))

    visit(str(root), "", ())
    if skipped is not None:
        skipped += sorted(ours.intersection(names))
    return sorted(set(names) - ours)


def manifest_line(name: str) -> bytes:
    """The line that stands for a relative POSIX path in a manifest."""
    return quote(name, errors="surrogateescape").encode() + b"\n"


def written_by_predict(folder: Path) -> list[str]:
    """The relative POSIX paths of the files that `predict` wrote with `folder` as its output."""
    if os.path.isfile(folder / MANIFEST):
        return [unquote(line, errors="surrogateescape") for line in (folder / MANIFEST).read_bytes().split()]
    if not os.path.isfile(folder / "verdicts.csv"):
        return []
    # Version 0.1 kept no manifest, but its verdicts name the pictures.
    with (folder / "verdicts.csv").open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        if stream.readline().strip().split(",") != VERDICT_COLUMNS:
            return []
        images = [row[0].removeprefix("'") for row in csv.reader(stream) if row]
    return ["verdicts.csv", "predictions.json", *(f"pictures/{image}.jpg" for image in images)]
