"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from contreg_d2.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content takes the place of `path` once it is all on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with naming_errors(path), partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Make an `OSError` inside the block name `path`, if it names no file. That of a full disk does not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write `content` as strict JSON, whole or not at all."""
    # ASCII escapes, because pycocotools opens files in the locale's encoding.
    with replacing(path) as stream:
        stream.write(json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n")


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a user's text in a CSV cell as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def require_version(found: object, newest: int, origin: str | Path) -> None:
    """Refuse a stored file whose format version is not one from 1 to `newest`."""
    if type(found) is not int or found < 1:
        raise UserError(f"{origin}: damaged: its format version is {found!r:.40}")
    if found > newest:
        raise UserError(f"{origin}: format {found} needs a newer contreg_d2")
