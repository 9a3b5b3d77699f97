"""Ground truth and detections in COCO's JSON, and the matcher for a pair of such files."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.data.dataset.coco_export import to_coco
from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.files import write_json
from contreg_d2.runtime.detections import Detections

from .matching import Matcher
from .overlaps import Boxes

GROUND_TRUTH = "ground_truth.json"
DETECTIONS = "coco_instances_results.json"  # Detectron2's name for it


@dataclass(frozen=True)
class Evaluation:
    """A split's detections matched to its truth.

    Attributes:
        class_names, image_names: what the matcher's indices stand for.
        fingerprint: equal for runs that were scored on the same images and boxes.
    """

    class_names: list[str]
    image_names: list[str]
    fingerprint: int
    matcher: Matcher


def write_coco(
    records: list[ImageRecord], found: Sequence[Detections], categories: list[Category], folder: Path
) -> None:
    """Write the truth and each image's detections into `folder`, under the ids of `categories`."""
    results = [
        item
        for record, own in zip(records, found, strict=True)
        for item in replace(own, categories=categories).to_coco(record.id)
    ]
    write_json(folder / GROUND_TRUTH, to_coco(records, categories))
    write_json(folder / DETECTIONS, results)


def read_coco(truth: Mapping[str, Any], results: Sequence[Mapping[str, Any]]) -> Evaluation:
    """Match COCO's list of results to the content of its ground truth file."""
    # Equal scores rank in the order of their image ids, as in pycocotools.
    files = {image["id"]: image.get("file_name", "") for image in truth["images"]}
    ids = sorted(files)
    images = {str(key): index for index, key in enumerate(ids)}
    classes = {category["id"]: index for index, category in enumerate(truth["categories"])}

    def boxes(items: Sequence[Mapping[str, Any]]) -> Boxes:
        return Boxes(
            np.array([images[str(item["image_id"])] for item in items], int),
            np.array([classes[item["category_id"]] for item in items], int),
            np.array([item["bbox"] for item in items], float).reshape(-1, 4),
        )

    true = boxes(truth["annotations"])
    crowd = np.array([item.get("iscrowd", 0) for item in truth["annotations"]], bool)
    matcher = Matcher(true, crowd, boxes(results), np.array([item["score"] for item in results], float))
    identity = [ids, *(part.tolist() for part in (true.images, true.classes, true.xywh, crowd))]
    names = [category["name"] for category in truth["categories"]]
    return Evaluation(names, [files[key] for key in ids], zlib.crc32(json.dumps(identity).encode()), matcher)
