"""Images that must share a split, because they show the same thing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping

from contreg_d2.data.findings import Findings
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

_KEY = "DATASETS.GROUP_PATTERN (--group-pattern)"
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")

# A kind of likeness -> image name -> a key that the images alike in that way share
Likenesses = dict[str, Mapping[str, Hashable]]


def compile_pattern(pattern: str) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern) if pattern else None
    except re.error as error:
        raise UserError(f"{_KEY} {pattern!r} is not a regular expression: {error}") from error


def find_likenesses(
    digests: Mapping[str, bytes], pattern: re.Pattern[str] | None, findings: Findings
) -> Likenesses:
    originals = {name: match[1] for name in digests if (match := _ROBOFLOW_COPY.search(name))}
    likenesses: Likenesses = {"identical images": digests, "Roboflow copies of one image": originals}
    if pattern:
        keys = {}
        for name in digests:
            if match := pattern.search(name if "/" in pattern.pattern else posixpath.basename(name)):
                keys[name] = match.groups() or match[0]
            else:
                findings.note("images that the group pattern does not match, each a group of its own", name)
        if not keys:
            raise UserError(f"{_KEY} {pattern.pattern!r} matches no file name, such as {next(iter(digests))}")
        likenesses["images of one group"] = keys
    return likenesses


def group(records: list[ImageRecord], likenesses: Likenesses) -> list[list[ImageRecord]]:
    """The sets of records that a chain of likenesses of any kind connects."""
    leaders = list(range(len(records)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for keys in likenesses.values():
        first_with: dict[Hashable, int] = {}
        for index, record in enumerate(records):
            if record.name in keys:
                leaders[leader(index)] = leader(first_with.setdefault(keys[record.name], index))
    groups = defaultdict(list)
    for index, record in enumerate(records):
        groups[leader(index)].append(record)
    return list(groups.values())


def note_leaks(splits: Mapping[str, list[ImageRecord]], likenesses: Likenesses, findings: Findings) -> None:
    for kind, keys in likenesses.items():
        places: dict[Hashable, dict[str, str]] = defaultdict(dict)
        for split, records in splits.items():
            for record in records:
                if record.name in keys:
                    places[keys[record.name]].setdefault(split, record.name)
        for place in places.values():
            if len(place) > 1:
                example = " = ".join(f"{name} in {split}" for split, name in place.items())
                findings.note(f"{kind} across splits, which inflates scores", example)
