"""Writing files so that a crash or a full disk never leaves half of one."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from contreg_d2.errors import UserError

PARTIAL = ".contreg-{}.partial"  # a file while it is being written
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content takes the place of `path` once it is all on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, which neither a user's file nor a second writer has.
    partial = path.with_name(PARTIAL.format(f"{os.urandom(6).hex()}-{path.name[-40:]}"))
    try:
        with naming_errors(path), partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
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


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a `csv_table`, whole or not at all."""
    with replacing(path) as stream:
        stream.write(csv_table(header, rows))


def csv_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """A table that is safe to open in a spreadsheet."""
    text = io.StringIO()
    cells = ([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text).writerows([header, *cells])
    # Excel needs the byte-order mark to read names that are not ASCII.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a user's text in a CSV cell as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, or "" if there is none."""
    if not os.path.isfile(path):
        return ""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def require_version(found: object, newest: int, origin: str | Path) -> None:
    """Refuse a stored file whose format version is not one from 1 to `newest`."""
    if type(found) is not int or found < 1:
        raise UserError(f"{origin}: damaged: its format version is {found!r:.40}")
    if found > newest:
        raise UserError(f"{origin}: format {found} needs a newer contreg_d2")


def read_json(path: Path) -> Any:
    """The content of a JSON file, or a `UserError` that names it."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from error


def printable(text: str) -> str:
    """`text` with U+FFFD in place of each character that XML, HTML or UTF-8 forbids."""
    return _UNPRINTABLE.sub("\ufffd", text)


def write_text(path: Path, text: str) -> None:
    """Write `printable(text)` as UTF-8, whole or not at all."""
    with replacing(path) as stream:
        stream.write(printable(text).encode())
