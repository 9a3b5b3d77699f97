"""Images that must share a split, because they show the same thing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping

from scipy.cluster.hierarchy import DisjointSet

from contreg_d2.data.findings import Findings
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

_KEY = "DATASETS.GROUP_PATTERN (--group-pattern)"
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")

# A kind of duplicate -> image name -> a key that duplicates of that kind share
Duplicates = dict[str, Mapping[str, Hashable]]


def compile_pattern(pattern: str) -> re.Pattern[str] | None:
    """DATASETS.GROUP_PATTERN as a regular expression; None if it is empty."""
    try:
        return re.compile(pattern) if pattern else None
    except re.error as error:
        raise UserError(f"{_KEY} {pattern!r} is not a regular expression: {error}") from error


def group_key(name: str, pattern: re.Pattern[str] | None) -> Hashable | None:
    """What the pattern captures in an image's name, or None if it does not match."""
    match = pattern and pattern.search(name if "/" in pattern.pattern else posixpath.basename(name))
    return match.groups() or match[0] if match else None


def find_duplicates(
    digests: Mapping[str, bytes], pattern: re.Pattern[str] | None, findings: Findings
) -> Duplicates:
    """Exact and near duplicates: identical pixels, Roboflow's copies, and the groups of `pattern`.

    Args:
        digests: a digest of the pixels for each image name.
    """
    originals = {name: match[1] for name in digests if (match := _ROBOFLOW_COPY.search(name))}
    duplicates: Duplicates = {"identical images": digests, "Roboflow copies of one image": originals}
    if pattern:
        keys = {}
        for name in digests:
            if (key := group_key(name, pattern)) is not None:
                keys[name] = key
            else:
                findings.note("images that the group pattern does not match, each a group of its own", name)
        if not keys:
            raise UserError(f"{_KEY} {pattern.pattern!r} matches no file name, such as {next(iter(digests))}")
        duplicates["images of one group"] = keys
    return duplicates


def group(records: list[ImageRecord], likenesses: Duplicates) -> list[list[ImageRecord]]:
    """The sets of records that a chain of duplicates connects. `likenesses` is from `find_duplicates`."""
    sets = DisjointSet(range(len(records)))
    for keys in likenesses.values():
        first_with: dict[Hashable, int] = {}
        for index, record in enumerate(records):
            if record.name in keys:
                sets.merge(index, first_with.setdefault(keys[record.name], index))
    return [[records[index] for index in sorted(subset)] for subset in sorted(sets.subsets(), key=min)]


def note_leaks(splits: Mapping[str, list[ImageRecord]], likenesses: Duplicates, findings: Findings) -> None:
    """Note the duplicates that lie in different splits. `likenesses` is from `find_duplicates`."""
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
