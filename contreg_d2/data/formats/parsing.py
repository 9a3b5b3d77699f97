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


def glimpse(path: Path) -> bytes:
    """Both ends of a file: enough to tell its format without parsing it. Empty if it is unreadable."""
    try:
        with path.open("rb") as stream:
            head = stream.read(_GLIMPSE_BYTES)
            stream.seek(max(len(head), path.stat().st_size - _GLIMPSE_BYTES))
            return (head + stream.read(_GLIMPSE_BYTES)).replace(b"\0", b"")
    except OSError:
        return b""


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = _text(_read(path, MAX_TEXT_BYTES)).splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read(path, MAX_JSON_BYTES))
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON: {error.msg} (column {error.colno})", error.lineno) from error
    except UnicodeDecodeError as error:
        raise _not_utf8(error) from error
    except ValueError as error:
        raise Malformed(f"not valid JSON: {error}") from error
    except RecursionError as error:
        raise Malformed(_TOO_DEEP) from error


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, so that classes named `no` or `007` keep their names."""
    try:
        return yaml.load(_text(_read(path, MAX_YAML_BYTES)), Loader=_ShallowLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise Malformed(f"not valid YAML: {error.problem}", line) from error
    except yaml.YAMLError as error:
        raise Malformed(f"not valid YAML: {str(error).splitlines()[0]}") from error


def read_xml(path: Path) -> Element:
    """The root element. Tags lose their namespace, and each element's only attribute is its `line`."""

    class Builder(TreeBuilder):
        depth = 0

        def start(self, tag: Any, attributes: Any, /) -> Element:
            self.depth += 1
            if self.depth > MAX_NESTING:
                raise Malformed(_TOO_DEEP, parser.parser.CurrentLineNumber)
            return super().start(tag.rpartition("}")[2], {"line": str(parser.parser.CurrentLineNumber)})

        def end(self, tag: str, /) -> Element:
            self.depth -= 1
            return super().end(tag.rpartition("}")[2])

    parser = DefusedXMLParser(target=Builder())
    try:
        parser.feed(_read(path, MAX_TEXT_BYTES))
        return parser.close()
    except ParseError as error:
        raise Malformed(f"not valid XML: {str(error).partition(': line')[0]}", error.position[0]) from error
    except DefusedXmlException as error:
        raise Malformed("XML entity definitions are not allowed") from error
    except (ValueError, LookupError) as error:
        raise Malformed(f"{error}; save the file as UTF-8") from error


def number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise wrong(what, "a number", value)


def numbers(values: Any, what: str) -> list[float]:
    return [number(value, f"each value of {what}") for value in listed(values, what)]


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise wrong(what, "a list", value)
    return value


def mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(what, "an object with named fields", value)
    return value


def class_name(value: Any, what: str) -> str:
    """One spelling for names that look the same: composed accents and Hangul, and plain single spaces."""
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise wrong(what, "a class name", value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """None where the tool left the size out, or wrote zeros because it could not tell."""
    if width in (None, "") or height in (None, ""):
        return None
    size = round(number(width, "the width")), round(number(height, "the height"))
    return size if min(size) > 0 else None


def wrong(what: str, expected: str, value: Any) -> Malformed:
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


def _text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(error) from error


def _not_utf8(error: UnicodeDecodeError) -> Malformed:
    return Malformed("not UTF-8 text; save it as UTF-8", error.object.count(b"\n", 0, error.start) + 1)
