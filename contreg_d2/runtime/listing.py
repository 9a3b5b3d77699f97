"""Listing a user's folder, without what operating systems, other programs and this one leave in it."""

import csv
import hashlib
import logging
import os
from pathlib import Path
from urllib.parse import quote, unquote

from contreg_d2.errors import UserError

from .images import ANY_IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 32
MANIFEST = ".contreg_output"  # in an output folder: each file that `predict` wrote there, and its digest
VERDICTS, PREDICTIONS, TO_LABEL = "verdicts.csv", "predictions.json", "to_label.csv"
PICTURES, LABELS = "pictures", "model_labelled"
VERDICT_COLUMNS = ["image", "verdict", "defects", "top_score", "classes", "error"]
_NEVER_IMAGES = ("._", ".contreg", ".ds_store", "thumbs.db", "desktop.ini")  # how their names start
_JUNK = {"__macosx", "$recycle.bin", "system volume information", "@eadir", ".thumbnails", ".trashes"}
_JUNK |= {".git", ".venv", ".ipynb_checkpoints"}
_MARKS_OF_A_TRAINING = {"config.yaml", "metrics.json"}
_MARKS_OF_OUR_RUN = {*_MARKS_OF_A_TRAINING, "splits.json", "log.txt"}


def list_files(root: Path, skipped: list[str] | None = None, *, everything: bool = False) -> list[str]:
    """Sorted POSIX paths, relative to `root`, of the files below it. Links are followed.

    What systems and tools leave in a folder is left out, and a warning names any of it that holds images.

    Args:
        root: the folder.
        skipped: receives the paths of the files that `predict` wrote, which are left out too.
        everything: whether to list hidden files and the folders of training runs.
    """
    names: list[str] = []
    ours: set[str] = set()
    unseen: list[str] = []

    def visit(folder: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors:
            return
        if len(ancestors) > MAX_FOLDER_DEPTH:
            raise UserError(f"{folder}: folders are nested more than {MAX_FOLDER_DEPTH} deep")
        try:
            with os.scandir(folder) as scan:
                children = [child for child in scan if not child.name.lower().startswith(_NEVER_IMAGES)]
        except OSError as error:
            raise UserError(f"{folder}: cannot be listed: {error.strerror}") from error
        marks = {child.name for child in children}
        if ancestors and not everything and marks >= _MARKS_OF_A_TRAINING:
            if not _holds_images(folder):
                return
            if marks >= _MARKS_OF_OUR_RUN:  # the other two alone may be a camera's
                unseen.append(prefix)
                return
        ours.update(prefix + name for name in written_by_predict(Path(folder)))
        for child in children:
            if child.name.lower() in _JUNK or (child.name.startswith(".") and not everything):
                unseen.extend([prefix + child.name] * _holds_images(child.path))
            # A link that leads nowhere, or to itself, is listed: it is to be reported, not to go missing.
            elif not os.path.exists(child.path) or child.is_file():
                names.append(prefix + child.name)
            elif child.is_dir():
                visit(child.path, f"{prefix}{child.name}/", (*ancestors, real))

    visit(str(root), "", ())
    if unseen:
        listed = ", ".join(sorted(unseen)[:10]) + (f" and {len(unseen) - 10} more" if unseen[10:] else "")
        logger.warning(f"{root}: images are left out as hidden, or as a tool's or a run's: {listed}")
    if skipped is not None:
        skipped += sorted(ours.intersection(names))
    return sorted(set(names) - ours)


def _holds_images(path: str) -> bool:
    def is_image(name: str) -> bool:
        return name.lower().endswith(ANY_IMAGE_SUFFIXES) and not name.startswith(_NEVER_IMAGES)

    return is_image(path) or any(is_image(name) for _, _, files in os.walk(path) for name in files)


def manifest_line(name: str, written: Path | None = None) -> bytes:
    """The line that stands for a relative POSIX path in a manifest, with a digest once it is `written`."""
    return f"{quote(name, errors='surrogateescape')} {_digest(written) if written else ''}\n".encode()


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def written_by_predict(folder: Path) -> list[str]:
    """The relative POSIX paths of the files that are as `predict` wrote them, with `folder` as its output.

    Its labels count even once they are corrected.
    """
    record = folder / MANIFEST
    if os.path.isfile(record):
        lines = (line.partition(" ") for line in record.read_text("ascii", "replace").splitlines())
        digests = {unquote(name, errors="surrogateescape"): digest for name, _, digest in lines}
    elif is_verdict_table(record := folder / VERDICTS):  # version 0.1 kept no manifest
        with record.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
            images = [row[0].removeprefix("'") for row in csv.reader(stream) if row]
        digests = dict.fromkeys([PREDICTIONS, *(f"{PICTURES}/{image}.jpg" for image in images)], "")
    else:
        return []

    def is_unchanged(path: Path, digest: str) -> bool:
        if not digest:  # the record was written last, give or take a moment
            return path.stat().st_mtime <= record.stat().st_mtime + 1
        return _digest(path) == digest

    return [
        name
        for name, digest in digests.items()
        if os.path.isfile(folder / name)
        and (name.startswith(f"{LABELS}/") or is_unchanged(folder / name, digest))
    ]


def is_verdict_table(path: Path) -> bool:
    """Whether a file starts with the columns of `predict`'s verdicts."""
    if not os.path.isfile(path):
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.readline().startswith(",".join(VERDICT_COLUMNS))
