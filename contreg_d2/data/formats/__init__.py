"""One module for each label format, with `recognise(tree)` and `read(tree, recognised, findings)`."""

from collections import Counter
from pathlib import PurePosixPath

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats import coco, labelme, voc, yolo
from contreg_d2.data.formats.labels import Labels
from contreg_d2.data.formats.tree import Tree
from contreg_d2.errors import UserError

READERS = {"coco": coco, "voc": voc, "yolo": yolo, "labelme": labelme}
_KEY = "DATASETS.FORMAT (--format)"


def read_labels(tree: Tree, format: str, findings: Findings) -> tuple[str, Labels]:
    """The format that the folder turns out to have, and its labels."""
    if format not in ("auto", *READERS):
        raise UserError(f"{_KEY} must be one of auto, {', '.join(READERS)}, not {format!r}")
    found = {name: files for name, reader in READERS.items() if (files := reader.recognise(tree))}
    described = " and ".join(
        f"{name} ({files[0]}{f' and {len(files) - 1:,} more' if files[1:] else ''})"
        for name, files in found.items()
    )
    if format == "auto" and len(found) > 1:
        raise UserError(f"{tree.root} holds labels in several formats: {described}. Choose with {_KEY}.")
    for name in (found or READERS) if format == "auto" else [format]:
        # With nothing recognised, a reader may still own files that are empty or damaged.
        labels = READERS[name].read(tree, found.get(name, []), findings)
        if labels.entries or name in found:
            return name, labels
        findings.raise_problems(tree.root)
    if found:
        raise UserError(f"{_KEY} is {format}, but {tree.root} holds {described}")
    kinds = Counter(PurePosixPath(file).suffix.lower() or "other" for file in tree.files)
    contents = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common(6)) or "none"
    raise UserError(
        f"{tree.root} holds no labels in a format that {_KEY} can name: COCO JSON, Pascal VOC XML, YOLO text "
        f"or LabelMe JSON. Files found: {contents}. Give the folder that holds both images and labels, "
        "exported in one of these formats: CVAT's own XML and Label Studio's own JSON are not among them."
    )
