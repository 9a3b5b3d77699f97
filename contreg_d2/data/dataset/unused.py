"""The files of a folder that were not read, and the unlabelled images whose labels they may be."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import parsing, yolo
from contreg_d2.data.formats.labels import Labels
from contreg_d2.data.formats.names import folded, split_named, stem
from contreg_d2.data.formats.own_files import ACCEPT_KEY
from contreg_d2.data.formats.registry import FORMAT_REGISTRY
from contreg_d2.data.formats.tree import Tree
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES

_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NOT_LABELS = re.compile(
    r"(readme|licen[cs]e).*|notes\.\w+|(requirements|classes|class_names|labelmap|labels|names)\.txt"
    r"|.*\.(md|ya?ml|names|labels|data|cache)"
)
_MOST_WORDS = 12  # of a file's name, when another is looked for inside it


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
        if name.endswith(_LABEL_SUFFIXES):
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


def doubts_by_unused_files(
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
        if file.lower().endswith(_LABEL_SUFFIXES):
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
