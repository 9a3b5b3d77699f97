"""Listing a user's folder, without what operating systems and other programs leave in it."""

import os
from pathlib import Path

from contreg_d2.errors import UserError

MAX_FOLDER_DEPTH = 32
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir"}
_MARKS_OF_A_RUN = {"config.yaml", "metrics.json"}


def list_files(root: Path) -> list[str]:
    """Sorted POSIX paths, relative to `root`, of the files below it. Links are followed."""
    names: list[str] = []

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
        for child in children:
            if child.is_dir():
                visit(child.path, f"{prefix}{child.name}/", (*ancestors, real))
            # A dangling link is listed, so that it is reported instead of going missing.
            elif child.is_file() or not os.path.exists(child.path):
                names.append(prefix + child.name)

    visit(str(root), "", ())
    return sorted(names)
