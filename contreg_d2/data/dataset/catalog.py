"""Data sets that a user registered in Detectron2's `DatasetCatalog`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from contreg_d2.data.dataset.fingerprint import file_digest
from contreg_d2.data.dataset.groups import note_leaks, with_parts
from contreg_d2.data.dataset.likeness import signature
from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.coco import read_geometry, stated_area
from contreg_d2.data.records import Category, Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.decoding import decode


def load_registered(
    train: Sequence[str],
    test: Sequence[str],
    max_pixels: int,
    crowd_as_targets: bool = False,
    group_pattern: str = "",
) -> Dataset:
    """A `Dataset` of sets in Detectron2's `DatasetCatalog`.

    Args:
        train: the names of the training sets, which are joined.
        test: the name of the validation set, and then those of any test sets. The first of these becomes
            the split "test", and each other one "test_<its name>".
        max_pixels: larger images are refused.
        crowd_as_targets: whether `iscrowd` is ignored.
        group_pattern: a regular expression. Images whose names give the same captures are one part.
    """
    if not test:
        raise UserError("DATASETS.TEST must name a validation set, and may name test sets after it")
    # A split's name is also that of its folder.
    others = {re.sub(r"[^\w.-]", "_", f"test_{name}"): [name] for name in test[2:]}
    if len(others) < len(test[2:]):
        raise UserError(f"DATASETS.TEST names a set twice, or two that differ only in punctuation: {test}")
    names = {"train": train, "val": test[:1], **others, "test": test[1:2]}
    require_registered([*train, *test])
    # Some loaders only fill in their metadata when called.
    items = {name: _items(name) for name in (*train, *test)}
    categories = _categories(next(iter(items)))
    labels = {category.name: label for label, category in enumerate(categories)}
    problems: list[str] = []
    splits: dict[str, list[ImageRecord]] = {split: [] for split in names}
    for split, name in ((part, own) for part in names for own in names[part]):
        own_names = [category.name for category in _categories(name)]
        if unknown := set(own_names) - set(labels):
            raise UserError(
                f"{name} has classes that {next(iter(items))} lacks: {', '.join(sorted(unknown))}"
            )
        for index, item in enumerate(items[name]):
            try:
                record = _record(item, index, [labels[n] for n in own_names], max_pixels)
                splits[split].append(replace(record, crowd=record.crowd & (not crowd_as_targets)))
            except UserError as error:
                problems.append(str(error))
    if problems:
        raise UserError("\n  ".join(["these images cannot be used:", *problems]))
    findings = Findings()
    digests = {record.name: file_digest(record.path) for records in splits.values() for record in records}
    splits = with_parts(splits, digests, group_pattern, findings)
    tested = [record for split in (*others, "test") for record in splits[split]]  # these may well overlap
    note_leaks({"train": splits["train"], "val": splits["val"], "test": tested}, findings)
    return Dataset(Path(), "catalog", categories, splits, findings.notes())


def require_registered(names: Sequence[str]) -> None:
    """Refuse a name that `DatasetCatalog` lacks."""
    for name in names:
        if not isinstance(name, str) or name not in DatasetCatalog:
            raise UserError(
                f"{name} is not registered in DatasetCatalog. Pass --plugin MODULE for the module that "
                "registers it or, for a folder, set DATASETS.PATH"
            )


def _items(name: str) -> list[dict[str, Any]]:
    try:
        return DatasetCatalog.get(name)
    except (OSError, ImportError, AssertionError) as error:  # as when a config of the zoo still names COCO
        raise UserError(f"{name} cannot be read ({error}); for your own folder, set DATASETS.PATH") from error


def _categories(name: str) -> list[Category]:
    metadata = MetadataCatalog.get(name)
    if not metadata.get("thing_classes"):
        raise UserError(f"{name} has no thing_classes in its MetadataCatalog entry")
    ids = {label: id_ for id_, label in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    return [
        Category(int(ids.get(label, label)), str(text)) for label, text in enumerate(metadata.thing_classes)
    ]


def _record(item: dict[str, Any], index: int, labels: list[int], max_pixels: int) -> ImageRecord:
    path = Path(item["file_name"])
    pixels = decode(path, max_pixels)
    height, width = pixels.shape[:2]
    if (item.get("width", width), item.get("height", height)) != (width, height):
        raise UserError(f"{path}: is {width}×{height}, but registered as {item['width']}×{item['height']}")
    objects = item.get("annotations", [])
    corners = [BoxMode.convert(list(o["bbox"]), o["bbox_mode"], BoxMode.XYXY_ABS) for o in objects]
    boxes = np.array(corners, float).reshape(-1, 4).clip(0, [width, height, width, height])
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    classes = np.array([labels[o["category_id"]] for o in objects], np.int64)
    crowd = np.array([o.get("iscrowd", 0) for o in objects], bool)
    outlines = [_outline(objects[number], boxes[number], max_pixels) for number in np.flatnonzero(kept)]
    labelled = boxes[kept], classes[kept], crowd[kept], outlines if any(outlines) else None
    # Detectron2's reader drops `area`, which in COCO is that of the polygons.
    areas = [
        stated_area(objects[number]) or sum(cv2.contourArea(points.astype(np.float32)) for points in outline)
        for number, outline in zip(np.flatnonzero(kept), outlines, strict=True)
    ]
    return ImageRecord(
        item.get("image_id", index),
        path,
        str(path),
        width,
        height,
        *labelled,
        signature=signature(pixels),
        stated_areas=np.array(areas),
    )


def _outline(annotation: dict[str, Any], box: np.ndarray, max_pixels: int) -> list[np.ndarray]:
    x0, y0, x1, y1 = box.tolist()
    as_coco = {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": annotation.get("segmentation")}
    return list(read_geometry(as_coco, max_pixels).outline_of((x0, y0, x1, y1)))
