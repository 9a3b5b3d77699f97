"""Images without boxes, which folders sort into good and defective, or which are all good.

Only the surface model can learn from these. A defective image gets one crowd box over all of it.
"""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from contreg_d2.data.dataset.evidence import LABEL_SUFFIXES, note_unused, stays
from contreg_d2.data.dataset.groups import copies_of_defective
from contreg_d2.data.dataset.splits import name_hash
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import names, parsing
from contreg_d2.data.formats.registry import Entry, Labels, categories_by_name
from contreg_d2.data.formats.shapes import Box
from contreg_d2.data.formats.tree import Tree
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

SORTED = "sorted folders"  # as `Dataset.format`
SURFACE_CONFIG = "surface/baseline.yaml"
MOST_GOOD = 5000  # images in a split; more would add to the time, and hardly to the model or its rates
_DEFECTIVE = "defective"
_REMEDY = "put good images in a folder called good or OK, and the others in one called defective or NG"

Place = tuple[str, ...]  # the folders around an image, outermost first
_Children = Mapping[Place, Collection[str]]


def read_sorted(tree: Tree, findings: Findings, apart: Collection[str], other_good: bool) -> Labels:
    """An entry for each image of a folder without labels. An image whose folders say nothing is a problem.

    Args:
        apart: images that another input supplies.
        other_good: whether there is a folder of good parts as well.
    """
    images: dict[Place, list[str]] = defaultdict(list)
    for image in sorted(set(tree.images).difference(apart) or tree.images):
        images[tuple(image.split("/")[:-1])].append(image)
    unused = note_unused(tree, Labels([], []), set(), findings)
    good, kinds = _verdicts(images.keys())
    if not good and not kinds:
        good, kinds = _verdict_on_all(tree, images, unused, findings)
    entries = []
    for place, own in images.items():
        if place in good:
            entries += [Entry(image, "", called_good=True) for image in own]
        elif place in kinds:
            with findings.reading("/".join(place)):
                box = Box((0, 0, 1, 1), parsing.class_name(kinds[place], "a folder's name"), crowd=True)
                entries += [Entry(image, "", [box], normalised=True) for image in own]
        else:
            others = f" and {len(own) - 1:,} more in its folder" if own[1:] else ""
            findings.problem(own[0] + others, f"not sorted as either good or defective; {_REMEDY}")
    findings.raise_problems(tree.root)
    if not good and not other_good:
        raise UserError(
            f"{tree.root} holds no good images, by the names of its folders. Give the folder that holds "
            "both the good and the defective ones, or name the good ones as DATASETS.GOOD."
        )
    return Labels(entries, categories_by_name(entries))


def _verdicts(places: Collection[Place]) -> tuple[set[Place], dict[Place, str]]:
    """The places that are good, and the kind of defect in those that are defective."""
    children: dict[Place, set[str]] = defaultdict(set)
    for place in places:
        for depth, name in enumerate(place):
            children[place[:depth]].add(name)
    start = _shared(places)  # what lies around all images is the data set's name
    verdicts = {
        (*parent, name): verdict
        for parent, own in children.items()
        if len(parent) >= start
        for name, verdict in _among_siblings(parent, own, children).items()
    }
    good, below = set(), {}
    for place in places:
        depth = next((depth for depth in range(1, len(place) + 1) if place[:depth] in verdicts), 0)
        if not depth or any(map(_unjudged, place[start:])):
            continue
        kind, inner = verdicts[place[:depth]], place[depth:]
        if not kind and not any(map(names.says_defective, inner)):
            good.add(place)
        elif kind and not any(map(names.says_good, inner)):
            below[place] = kind, inner
    # A name that good images lie under too, as in OK/camera1 and NG/camera2, is no kind of defect.
    plain = {"", *(names.telling_words(name) for place in good for name in place)}
    return good, {
        place: next((name for name in inner if names.telling_words(name) not in plain), kind)
        for place, (kind, inner) in below.items()
    }


def _among_siblings(parent: Place, own: Collection[str], children: _Children) -> dict[str, str]:
    """For each of the folders `own` in `parent` that has a verdict: "" if it is good, or else its kind."""
    good, defective = set(filter(names.says_good, own)), set(filter(names.says_defective, own))
    # Beside `fail` or `bad_line3`, there is no doubt about `pass` or `good_line3`.
    opposite = {word for name in defective for word in names.words(name)}
    for name in set(own) - defective if defective else ():
        rest = [word for word in names.telling_words(name).split() if word not in opposite]
        if len(rest) == 1 and names.hints_of_good(rest[0]) and not names.speaks_against(name):
            good.add(name)
    # In MVTec AD's layout train holds only `good`, and test has a folder for each kind beside it.
    if good and parent and names.split_named(parent[-1], strict=True) in ("val", "test"):
        beside = [name for name in children[parent[:-1]] if names.split_named(name, strict=True) == "train"]
        trained = [name for train in beside for name in children.get((*parent[:-1], train), ())]
        if trained and all(map(names.says_good, trained)):
            defective |= {n for n in set(own) - good if names.telling_words(n) and not names.hints_of_good(n)}
    is_verdict = len(defective) == 1 and all(map(names.says_defective, defective))
    return dict.fromkeys(good, "") | {name: _DEFECTIVE if is_verdict else name for name in defective}


def _unjudged(folder: str) -> bool:
    """Whether a name, such as `unsorted` or `OK_and_NG`, speaks of neither verdict alone."""
    return names.speaks_against(folder) and not names.says_defective(folder)


def _shared(places: Collection[Place]) -> int:
    """How many folders lie around all of `places`."""
    return len(posixpath.commonprefix(list(places)))


def _verdict_on_all(
    tree: Tree, images: Mapping[Place, list[str]], unused: list[str], findings: Findings
) -> tuple[set[Place], dict[Place, str]]:
    """As `_verdicts`, where no folder sets some images apart, so that those around them all decide."""
    first, start = next(iter(images)), _shared(images.keys())
    *outside, own = ("", *tree.root.resolve().parts)
    # Further out, `defect_data` is a project's name, but `NG` is still a verdict.
    around = [*(name for name in outside[-1:] if len(names.words(name)) == 1), own, *first[:start]]
    for name in reversed(around):
        if names.says_good(name):
            return {place for place in images if not any(map(_unjudged, place[start:]))}, {}
        if names.says_defective(name):
            return set(), dict.fromkeys(images, _DEFECTIVE)
        if names.speaks_against(name):
            return set(), {}
    if len(images) > 1:  # they may be sorted, under names such as 0 and 1
        return set(), {}
    doubts = [file for file in unused if file.lower().endswith((*LABEL_SUFFIXES, ".xlsx", ".xls", ".ods"))]
    stems = {image: names.stem(image) for image in images[first]}
    called_good = [image for image, stem in stems.items() if names.hints_of_good(stem)]
    doubts += called_good if len(called_good) < len(stems) else []
    doubts += [
        image for image, stem in stems.items() if names.speaks_against(stem) or names.says_defective(stem)
    ]
    if doubts:
        raise UserError(
            f"{tree.root} holds no labels in a known format, but {doubts[0]} suggests that not all its "
            f"images are good; {_REMEDY}"
        )
    findings.note(
        f"ALL {len(stems):,} IMAGES COUNT AS GOOD, since they have no labels and lie in one folder; if some "
        f"are defective, {_REMEDY}"
    )
    return {first}, {}


def good_by_folder(entry: Entry) -> bool:
    """Whether an image has no label, and its folder says that it is good."""
    return not (entry.source or entry.boxes) and (entry.called_good or names.in_good_folder(entry.image))


def with_bounded_good(entries: list[Entry], keep: Collection[str], findings: Findings) -> list[Entry]:
    """At most `MOST_GOOD` images of good folders for each split: those in `keep`, then others by chance."""
    good = defaultdict(list)
    for entry in entries:
        if good_by_folder(entry):
            good[entry.split].append(entry.image)
    spare: set[str] = set()
    for own in good.values():
        spare.update(sorted(own, key=lambda image: (image not in keep, name_hash(image)))[MOST_GOOD:])
    for image in sorted(spare := spare.difference(keep)):
        findings.note(f"good images not read because {MOST_GOOD:,}, drawn at random, are enough", image)
    return [entry for entry in entries if entry.image not in spare]


def sift_sorted(
    records: Iterable[ImageRecord], labels: Labels, tree: Tree, findings: Findings, keep: Collection[str]
) -> tuple[dict[str, str], list[ImageRecord]]:
    """As `evidence.sift_good`, for the records of `read_sorted`."""
    by_name = {record.name: record for record in records}
    good = [record for record in by_name.values() if not len(record.boxes)]
    copies = copies_of_defective(good, by_name.values(), tree.max_pixels)
    # The folders have been judged, so only the files' own names are left.
    files = {posixpath.basename(name) for name in by_name}
    against = names.named_not_good(files, [category.name for category in labels.categories], mostly_good=True)
    evidence, left_out = {}, []
    for record in good:
        doubt = "their names speak against them" if posixpath.basename(record.name) in against else ""
        doubt = "they are copies of defective images" if record.name in copies else doubt
        if doubt and not stays(record.name, doubt, keep, findings, copies.get(record.name)):
            left_out.append(record)
        else:
            evidence[record.name] = "in the run's saved splits" if doubt else "its folder"
    return evidence, left_out
