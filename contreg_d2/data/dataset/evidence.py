"""Which images without boxes may count as free of defects.

A defect that is trained as good surface does the most harm, so an image in doubt is left out.
"""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import groupby

from contreg_d2.data.dataset.groups import MOST_SHOTS, compile_pattern, copies_of_defective, group_key
from contreg_d2.data.dataset.likeness import group_alike
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import parsing, yolo
from contreg_d2.data.formats.names import (
    apart_from_good,
    folded,
    folders,
    hints_of_good,
    in_good_folder,
    named_not_good,
    names_a_mask,
    natural,
    split_named,
    split_of_folder,
    stem,
)
from contreg_d2.data.formats.registry import FORMAT_REGISTRY, Entry, Labels
from contreg_d2.data.formats.tree import ACCEPT_KEY, Tree
from contreg_d2.data.records import ImageRecord, signatures
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES

_REMEDY = "(if they are good, set DATASETS.ACCEPT_EMPTY True, or --accept-empty)"
_HELD_OUT = {"val", "test"}
_SHORTEST_STRETCH = 5
_BY_CHANCE = 0.005  # how often a shuffled folder may give a stretch that is called long
_USUAL_STRETCHES = 8  # so many others show how long they are in this folder
LABEL_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NOT_LABELS = re.compile(
    r"(readme|licen[cs]e).*|notes\.\w+|(requirements|classes|class_names|labelmap|labels|names)\.txt"
    r"|.*\.(md|ya?ml|names|labels|data|cache)"
)
_MOST_WORDS = 12  # of a file's name, when another is looked for inside it


def entries_with_evidence(
    tree: Tree,
    labels: Labels,
    members: Mapping[str, Sequence[str | None]],
    findings: Findings,
    keep: Collection[str],
    apart: Collection[str],
) -> list[Entry]:
    """The reader's entries and one for each unlabelled image, without the images that are in doubt.

    Args:
        members: the splits of each image that the folder's lists or data.yaml name.
        keep: the images of a run's saved splits, which stay even so, because the run must go on as it began.
        apart: images that another input supplies, and that are used here only if they have a label or are
            in val or test.
    """
    used = {*labels.other_files, *(file for entry in labels.entries for file in (entry.source, entry.image))}
    apart = {
        image
        for image in apart
        if image not in keep
        and _HELD_OUT.isdisjoint(members.get(image, [split_of_folder(image, strict=True)]))
    }
    unused = note_unused(tree, labels, used, findings)
    unlabelled = sorted(set(tree.images).difference(used, apart, *labels.other_formats.values()))
    doubts = _doubts_by_split(unlabelled, labels, members) | _doubts_by_place(unlabelled, labels)
    if candidates := [image for image in unlabelled if image not in doubts]:
        by_format, damaged = doubts_by_other_formats(tree, labels.other_formats)
        candidates = [image for image in candidates if not in_good_folder(image)]
        doubts |= _doubts_by_unused_files(candidates, unused, damaged, tree, labels) | by_format
    entries = []
    for entry in labels.entries + [Entry(image, "", doubt=doubts.get(image, "")) for image in unlabelled]:
        # An image that the annotation file has lost is no longer what the run read.
        kept = keep if entry.source or not labels.lists_every_image else ()
        if entry.boxes or not entry.doubt or stays(entry.image, entry.doubt, kept, findings):
            entries.append(entry)
    return entries


def sift_good(
    records: Iterable[ImageRecord],
    entries: list[Entry],
    tree: Tree,
    findings: Findings,
    keep: Collection[str],
    group_pattern: str,
) -> tuple[dict[str, str], list[ImageRecord]]:
    """The evidence for each image that counts as good, by name, and the records to leave out.

    Args:
        records: those of `entries`, with signatures.
        keep: as for `entries_with_evidence`.
    """
    by_name, listed = {record.name: record for record in records}, {entry.image: entry for entry in entries}
    empty = {name: entry for name, entry in listed.items() if not len(by_name[name].boxes)}
    classes = {box.name for entry in entries for box in entry.boxes}
    unlabelled = {name for name, entry in empty.items() if not entry.source}
    mostly_good = len(empty) - len(unlabelled) > len(listed) - len(empty)
    against = named_not_good(listed, classes, mostly_good)
    copies = copies_of_defective([by_name[name] for name in empty], by_name.values(), tree.max_pixels)
    doubted = {
        "all their boxes were dropped": {name for name, entry in empty.items() if entry.boxes},
        "they are copies of images that have boxes": copies.keys(),
        "they have no label file, and a name in their path speaks against them (good parts go in a folder "
        "called good)": against & unlabelled,
    }
    if not tree.options.accept_empty:
        apart = apart_from_good(tree.images) & unlabelled
        stretches = _unfinished([*listed.values()], by_name, group_pattern)
        doubted |= {
            f"their label marks nothing, but a name in their path speaks against it {_REMEDY}": against,
            f"they have no label file, and lie apart from the good parts {_REMEDY}": apart,
            f"they form a long stretch without boxes, as unfinished labelling does {_REMEDY}": stretches,
        }
    evidence, left_out = {}, []
    for name in sorted(empty, key=natural):
        doubt = next((reason for reason, names in doubted.items() if name in names), "")
        if doubt and not stays(name, doubt, keep, findings, twin=copies.get(name)):
            left_out.append(by_name[name])
        elif doubt or empty[name].doubt:
            evidence[name] = "in the run's saved splits"
        elif name in unlabelled:
            findings.note("images without a label file, kept as free of defects", name)
            named = in_good_folder(name)
            evidence[name] = "its folder's name says so" if named else "no label, among labelled images"
        else:
            evidence[name] = "its label marks nothing"
    for name, entry in listed.items():
        if entry.incomplete and name not in empty and not stays(name, entry.doubt, keep, findings):
            left_out.append(by_name[name])
    if (count := sum(not in_good_folder(name) for name in unlabelled & evidence.keys())) > len(listed) / 2:
        findings.note(
            f"{count:,} images have no label file, more than have one; if their labelling is "
            "unfinished, move them out, or their defects are trained as good surface"
        )
    return evidence, left_out


def stays(
    image: str, doubt: str, keep: Collection[str], findings: Findings, twin: ImageRecord | None = None
) -> bool:
    """Note the fate of an image in doubt."""
    saved = "images of the run's saved splits kept, though"
    fate = saved if image in keep else "images left out because"
    findings.note(f"{fate} {doubt}", f"{image} = {twin.name}" if twin else image)
    return image in keep


def _doubts_by_split(
    images: list[str], labels: Labels, members: Mapping[str, Sequence[str | None]]
) -> dict[str, str]:
    """A benchmark lists its test images, and withholds their labels."""
    with_labels = {split for entry in labels.entries for split in members.get(entry.image, ())}
    return {
        image: "nothing in their split has a label file"
        for image in images
        if image in members and with_labels.isdisjoint(members[image]) and not in_good_folder(image)
    }


def _doubts_by_place(images: list[str], labels: Labels) -> dict[str, str]:
    """Labelling tools write no file for an image without boxes. Masks and previews have none either."""
    labelled_stems = {posixpath.splitext(entry.image)[0] for entry in labels.entries}
    labelled_folders = {posixpath.dirname(entry.image) for entry in labels.entries}
    doubts = {}
    for image in images:
        among_labelled = posixpath.dirname(image) in labelled_folders
        named_good = in_good_folder(image) and not any(map(names_a_mask, folders(image)))
        if labels.lists_every_image and (among_labelled or not named_good):
            doubts[image] = "no annotation file lists them"
        elif posixpath.splitext(image)[0] in labelled_stems or names_a_mask(stem(image)):
            doubts[image] = "they are named like masks"
        elif not among_labelled and not named_good:
            doubts[image] = "nothing in their folder has a label file (good parts go in a folder called good)"
    return doubts


def _unfinished(entries: list[Entry], records: Mapping[str, ImageRecord], group_pattern: str) -> set[str]:
    """The images in stretches without boxes that are long even if the shots of one part count once."""
    if not (found := _in_long_stretches(entries, _SHORTEST_STRETCH)):
        return found
    pattern, parts = compile_pattern(group_pattern), defaultdict(list)
    alike = group_alike(signatures(records[entry.image] for entry in entries)).tolist()
    for entry, group in zip(entries, alike, strict=True):
        parts[group_key(entry.image, pattern) or group].append(entry)
    stands_for: dict[str, str] = {}
    for shots in parts.values():
        # Where only some shots have boxes, the labelling may have stopped within the part.
        step = MOST_SHOTS if len({bool(shot.boxes) for shot in shots}) == 1 else 1
        stands_for |= {shot.image: shots[index - index % step].image for index, shot in enumerate(shots)}
    confirmed = _in_long_stretches([entry for entry in entries if stands_for[entry.image] == entry.image], 1)
    return {image for image in found if stands_for[image] in confirmed}


def _in_long_stretches(entries: Iterable[Entry], shortest: int) -> set[str]:
    """The images in long stretches without boxes, of `shortest` images or more.

    Tools show images by name or in the order of their file, and a folder may have been dealt to splits since.
    """
    entries = [entry for entry in entries if entry.boxes or not (entry.doubt or entry.called_good)]
    misleading = {hint for entry in entries if entry.boxes for hint in hints_of_good(entry.image)}
    marked = {
        entry.image: bool(entry.boxes)
        for entry in entries
        if entry.boxes or not (in_good_folder(entry.image) or hints_of_good(entry.image) - misleading)
    }
    listed = [entry.image for entry in entries if entry.source and entry.image in marked]
    if all(marked.values()):
        return set()

    def before_splitting(image: str) -> tuple[str, ...]:
        return tuple(name for name in folders(image) if not split_named(name, strict=True))

    def stretches(order: list[str], place: Callable[[str], object]) -> list[list[str]]:
        rows = defaultdict(list)
        for image in order:
            rows[place(image)].append(image)
        return [stretch for row in rows.values() for stretch in _long_stretches(row, marked, shortest)]

    found: list[list[str]] = []
    sizes = Counter(map(posixpath.dirname, marked))
    for order in (listed, sorted(marked), sorted(marked, key=natural)):
        found += stretches(order, posixpath.dirname)
        # Folders differ in their share of good parts, so across them only one that is all but empty counts.
        for stretch in stretches(order, lambda image: None):
            held = Counter(map(posixpath.dirname, stretch))
            if any(count > 0.8 * sizes[folder] for folder, count in held.items()):
                found.append(stretch)
    found += stretches(sorted(marked, key=lambda image: natural(stem(image))), before_splitting)
    return {image for stretch in found for image in stretch}


def _long_stretches(images: list[str], marked: Mapping[str, bool], shortest: int) -> list[list[str]]:
    """The runs of images without boxes that are too long for chance, given how common such images are."""
    runs = [list(run) for has, run in groupby(images, marked.__getitem__) if not has]
    empty = sum(map(len, runs))
    boxed, count = len(images) - empty, len(runs)
    candidates = sorted((run for run in runs if len(run) >= shortest), key=len, reverse=True)

    def is_long(run: list[str]) -> bool:
        # There are many places for a run in the middle. The end is where labelling mostly stops.
        places = 0.25 if run[-1] == images[-1] else 1 if run[0] == images[0] else boxed
        chance = _chance_to_miss(boxed, boxed + empty, len(run))
        if count > _USUAL_STRETCHES:  # good parts may come in runs, as defects come in batches
            chance = max(chance, _chance_to_miss(count - 1, empty - 1, len(run) - 1))
        return places * chance < _BY_CHANCE

    found = []
    # One stretch makes empty images look common, so the others are judged again without it.
    while long := [run for run in candidates if is_long(run)]:
        candidates = [run for run in candidates if not is_long(run)]
        found += long
        empty, count = empty - sum(map(len, long)), count - len(long)
    return found


def _chance_to_miss(targets: int, total: int, draws: int) -> float:
    """The chance that so many draws from `total` things, none put back, hit none of `targets`."""
    return math.prod(1 - targets / (total - drawn) for drawn in range(draws))


def note_unused(tree: Tree, labels: Labels, used: set[str], findings: Findings) -> list[str]:
    """Name the files that were not read. Returns those of no known format."""
    for file in tree.own_outputs:
        findings.note("files skipped because this program wrote them", file)
    fate = "read as checked" if tree.options.accept_prelabels else f"skipped; once checked, set {ACCEPT_KEY}"
    for file in tree.prelabels:
        findings.note(f"model-labelled files {fate}", file)
    for name, files in labels.other_formats.items():
        for file in sorted(set(files) - used):
            findings.note(f"label files not read because their format is {name}; see DATASETS.FORMAT", file)
    known = used.union(tree.images, *labels.other_formats.values(), *labels.split_sources.values())
    unused = []
    for file in tree.files:
        name = posixpath.basename(file).lower()
        is_list = name.endswith(".txt") and split_named(stem(file), strict=True)
        if file in known or is_list or _NOT_LABELS.fullmatch(name):
            continue
        unused.append(file)
        if name.endswith(LABEL_SUFFIXES):
            findings.note("files that may be labels, but have no image or no known format", file)
        else:
            findings.note("files not read because they are no known kind of image or label", file)
    return unused


def doubts_by_other_formats(tree: Tree, formats: Mapping[str, list[str]]) -> tuple[dict[str, str], list[str]]:
    """The reason to doubt each image that the files of these formats label, and the damaged ones of them."""
    doubts: dict[str, str] = {}
    judged: set[str] = set()
    for name, files in formats.items():
        # On a copy, because a reader may add images to the tree.
        entries = FORMAT_REGISTRY[name].read(deepcopy(tree), files, Findings()).entries
        doubts |= {e.image: f"their labels are in the format {name}" for e in entries if e.boxes or e.doubt}
        judged |= {entry.source for entry in entries}
    return doubts, [file for files in formats.values() for file in files if file not in judged]


def _doubts_by_unused_files(
    images: list[str], unused: list[str], damaged: list[str], tree: Tree, labels: Labels
) -> dict[str, str]:
    """The reason to doubt each of the unlabelled `images` whose label may be a file that was not read."""
    # A kind of file that labelled images have too, such as a camera's metadata, is no label.
    labelled_stems = {folded(stem(entry.image)) for entry in labels.entries}
    sidecars = {posixpath.splitext(file)[1] for file in unused if folded(stem(file)) in labelled_stems}
    suspects = damaged + [file for file in unused if posixpath.splitext(file)[1] not in sidecars]
    # x.txt.bak and x.png.csv are named after x.
    stems = {folded(name) for file in suspects for name in (stem(file), stem(stem(file)))}
    prelabelled = {folded(stem(file)) for file in tree.prelabels}
    orphans = [file for file in unused if yolo.holds_boxes(tree, file)]
    doubted = {
        "a file that was not read names them, and may hold their labels": _named_in(suspects, images, tree),
        "a file of their name, which may be their label, was not read": [
            image for image in images if folded(stem(image)) in stems
        ],
        "a label file without an image may be theirs": _possible_owners(orphans, images),
        "only a model has labelled them": [image for image in images if folded(stem(image)) in prelabelled],
    }
    return {image: reason for reason, own in doubted.items() for image in own}


def _named_in(files: list[str], images: list[str], tree: Tree) -> list[str]:
    """The images that a table of labels mentions. A plain list, or an index of all images, is none."""

    def words(text: str) -> list[str]:
        return re.split(r"[\s\"',;<>/\\|]+", folded(text))

    every = {words(image)[-1] for image in tree.images}
    named: set[str] = set()
    for file in files:
        if file.lower().endswith(LABEL_SUFFIXES):
            text = parsing.skim(tree.root / file, tree.options.encoding)
            is_list = all(line.lower().endswith(IMAGE_SUFFIXES) for line in text.splitlines() if line)
            if not is_list and (mentioned := every.intersection(words(text))) != every:
                named |= mentioned
    return [image for image in images if words(image)[-1] in named]


def _possible_owners(labels: list[str], images: list[str]) -> list[str]:
    """The images whose names hold a label's, or lie inside one. If a label has none, it could be any."""
    by_name, by_part = defaultdict(list), defaultdict(list)
    for image in images if labels else ():
        by_name[folded(stem(image))].append(image)
        for part in _parts(stem(image)):
            by_part[part].append(image)
    owners = []
    for label in labels:
        found = [image for part in _parts(stem(label)) for image in by_name.get(part, [])]
        found += by_part.get(folded(stem(label)), [])
        if not found:
            return images
        owners += found
    return owners


def _parts(name: str) -> set[str]:
    """3fa1-b0_x gives 3fa1, b0, x, 3fa1-b0, b0_x and itself."""
    name = folded(name)
    spans = [match.span() for match in re.finditer(r"[^\W_]+", name)][:_MOST_WORDS]
    return {name, *(name[start:end] for start, _ in spans for _, end in spans if start < end)}
