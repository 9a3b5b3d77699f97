"""Label files to Python values, within limits. Whatever goes wrong is a `Malformed`."""

import json
import math
import reprlib
import unicodedata
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from contreg_d2.data.findings import Malformed

MAX_JSON_BYTES = 512 * 2**20
MAX_TEXT_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
MAX_NESTING = 64
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_GLIMPSE_BYTES = 32 * 2**10
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\ufeff"))
_UTF8 = "utf-8"
_SET_ENCODING = "name its encoding in DATASETS.ENCODING (--encoding)"


def glimpse(path: Path) -> bytes:
    """Both ends of a file: enough to tell its format without parsing it. Empty if it is unreadable."""
    try:
        with path.open("rb") as stream:
            head = stream.read(_GLIMPSE_BYTES)
            stream.seek(max(len(head), path.stat().st_size - _GLIMPSE_BYTES))
            return (head + stream.read(_GLIMPSE_BYTES)).replace(b"\0", b"")
    except OSError:
        return b""


def skim(path: Path, encoding: str) -> str:
    """The first 16 MiB of a file of unknown kind as text, to search. Empty if it is unreadable."""
    try:
        with path.open("rb") as stream:
            return stream.read(MAX_TEXT_BYTES).decode(encoding, "replace").removeprefix("\ufeff")
    except OSError:
        return ""


def read_lines(path: Path, encoding: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = _text(_read(path, MAX_TEXT_BYTES), encoding).splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_json(path: Path, encoding: str) -> Any:
    """The content of a JSON file."""
    try:
        return json.loads(_for_parser(_read(path, MAX_JSON_BYTES), encoding))
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON: {error.msg} (column {error.colno})", error.lineno) from error
    except UnicodeDecodeError as error:
        raise _undecodable(error, encoding) from error
    except ValueError as error:
        raise Malformed(f"not valid JSON: {error}") from error
    except RecursionError as error:
        raise Malformed(_TOO_DEEP) from error


def read_yaml(path: Path, encoding: str) -> Any:
    """The content of a YAML file. Scalars stay text, so that classes named `no` or `007` keep their names."""
    try:
        return yaml.load(_text(_read(path, MAX_YAML_BYTES), encoding), Loader=_ShallowLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise Malformed(f"not valid YAML: {error.problem}", line) from error
    except yaml.YAMLError as error:
        raise Malformed(f"not valid YAML: {str(error).splitlines()[0]}") from error


def read_xml(path: Path, encoding: str, limit: int = MAX_TEXT_BYTES) -> Element:
    """The root of an XML file of up to `limit` bytes. Elements lose their namespace and gain a `line`."""

    class Builder(TreeBuilder):
        depth = 0

        def start(self, tag: Any, attributes: Any, /) -> Element:
            self.depth += 1
            if self.depth > MAX_NESTING:
                raise Malformed(_TOO_DEEP, parser.parser.CurrentLineNumber)
            line = str(parser.parser.CurrentLineNumber)
            return super().start(tag.rpartition("}")[2], {**attributes, "line": line})

        def end(self, tag: str, /) -> Element:
            self.depth -= 1
            return super().end(tag.rpartition("}")[2])

    parser = DefusedXMLParser(target=Builder())
    content = _for_parser(_read(path, limit), encoding)
    try:
        parser.feed(content)
        return parser.close()
    except ParseError as error:
        hint = "" if content.isascii() else f"; if it is not UTF-8, {_SET_ENCODING}"
        cause = f"not valid XML: {str(error).partition(': line')[0]}{hint}"
        raise Malformed(cause, error.position[0]) from error
    except DefusedXmlException as error:
        raise Malformed("XML entity definitions are not allowed") from error
    except (ValueError, LookupError) as error:
        raise Malformed(f"{error}; save the file as UTF-8, or {_SET_ENCODING}") from error


def number(value: Any, what: str) -> float:
    """`value` as a finite number. Here and below, `what` names it in the error."""
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise wrong(what, "a number", value)


def numbers(values: Any, what: str) -> list[float]:
    """`values` as a list of finite numbers."""
    return [number(value, f"each value of {what}") for value in listed(values, what)]


def points(value: Any) -> list[float]:
    """A list of [x, y] as x0, y0, x1, y1, ..."""
    pairs = [numbers(point, "a point") for point in listed(value, "points")]
    if any(len(pair) != 2 for pair in pairs):
        raise wrong("points", "a list of [x, y]", pairs)
    return [coordinate for pair in pairs for coordinate in pair]


def listed(value: Any, what: str) -> list[Any]:
    """`value`, which must be a list."""
    if not isinstance(value, list):
        raise wrong(what, "a list", value)
    return value


def mapping(value: Any, what: str) -> dict[str, Any]:
    """`value`, which must be a dict."""
    if not isinstance(value, dict):
        raise wrong(what, "an object with named fields", value)
    return value


def class_name(value: Any, what: str) -> str:
    """One spelling for names that look the same: composed accents and Hangul, and plain single spaces."""
    name = " ".join(str(value).translate(_INVISIBLE).split())
    if isinstance(value, bool) or not isinstance(value, str | int) or not name:
        raise wrong(what, "a class name", value)
    return unicodedata.normalize("NFC", name)


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """A label's width and height; None where the tool left them out, or wrote zeros."""
    if width in (None, "") or height in (None, ""):
        return None
    size = round(number(width, "the width")), round(number(height, "the height"))
    return size if min(size) > 0 else None


def wrong(what: str, expected: str, value: Any) -> Malformed:
    """The error that `what` is missing, or is `value` and should be `expected`."""
    if value is None:
        return Malformed(f"{what} is missing")
    return Malformed(f"{what} must be {expected}, not {reprlib.repr(value)}")


class _ShallowLoader(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Malformed(_TOO_DEEP, self.line + 1)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _read(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise Malformed(f"{size:,} bytes is over the limit of {limit // 2**20} MiB for such a file")
        return path.read_bytes()
    except OSError as error:
        raise Malformed(f"cannot be read: {error.strerror}") from error


def _text(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise _undecodable(error, encoding) from error


def _for_parser(content: bytes, encoding: str) -> bytes | str:
    """JSON and XML state their own encoding, unless the user has named one."""
    return content if encoding == _UTF8 else _text(content, encoding)


def _undecodable(error: UnicodeDecodeError, encoding: str) -> Malformed:
    cause = f"not {encoding.upper()} text; save it as {encoding.upper()}, or {_SET_ENCODING}"
    return Malformed(cause, error.object.count(b"\n", 0, error.start) + 1)
