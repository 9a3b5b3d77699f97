"""A finished run, as the files in its folder tell it."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from contreg_d2.errors import UserError
from contreg_d2.evaluation.matching import Boxes, Matcher

DETECTOR_LOSS = "detector_loss"
_SCALE_PREFIX = "embedding_scale/"


def is_finished(folder: Path) -> bool:
    return (folder / "results.json").is_file()


@dataclass(frozen=True)
class Evaluation:
    class_names: list[str]
    image_names: list[str]
    fingerprint: int  # equal for runs that were scored on the same images and boxes
    matcher: Matcher


class Run:
    def __init__(self, folder: Path) -> None:
        if not is_finished(folder):
            raise UserError(f"{folder}: not a finished run; it has no results.json")
        self.folder = folder
        self.results: dict[str, dict[str, Any]] = self._read("results.json")
        self._evaluations: dict[str, Evaluation] = {}

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self._read("run.json")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._read("config.yaml", yaml.safe_load)

    @cached_property
    def curves(self) -> dict[str, np.ndarray]:
        """For each logged value, 2×N iterations and values."""
        points: dict[str, dict[int, float]] = {}
        for line in self._read("metrics.json", lambda text: [json.loads(row) for row in text.splitlines()]):
            if "total_loss" in line:
                added = sum(value for name, value in line.items() if name.startswith("loss_continuity"))
                line[DETECTOR_LOSS] = line["total_loss"] - added
            for name, value in line.items():
                if value is not None:
                    points.setdefault(name, {})[line["iteration"]] = value
        return {name: np.array(sorted(values.items()), float).T for name, values in points.items()}

    @property
    def scale_curves(self) -> dict[str, str]:
        """The name of each source's embedding scale among `curves`."""
        return {
            name.removeprefix(_SCALE_PREFIX): name for name in self.curves if name.startswith(_SCALE_PREFIX)
        }

    def evaluation(self, split: str) -> Evaluation:
        if split not in self._evaluations:
            self._evaluations[split] = self._evaluate(split)
        return self._evaluations[split]

    def _evaluate(self, split: str) -> Evaluation:
        content = self._read(f"{split}/ground_truth.json")
        detections = self._read(f"{split}/coco_instances_results.json")
        annotations = content["annotations"]
        # Equal scores rank in the order of their image ids, as in pycocotools.
        ids = np.unique([image["id"] for image in content["images"]]).tolist()
        images = {str(key): index for index, key in enumerate(ids)}
        classes = {category["id"]: index for index, category in enumerate(content["categories"])}

        def boxes(items: list[dict[str, Any]]) -> Boxes:
            return Boxes(
                np.array([images[str(item["image_id"])] for item in items], int),
                np.array([classes[item["category_id"]] for item in items], int),
                np.array([item["bbox"] for item in items], float).reshape(-1, 4),
            )

        truth, crowd = boxes(annotations), np.array([item["iscrowd"] for item in annotations], bool)
        matcher = Matcher(truth, crowd, boxes(detections), np.array([d["score"] for d in detections], float))
        identity = [ids, *(part.tolist() for part in (truth.images, truth.classes, truth.xywh, crowd))]
        names = [category["name"] for category in content["categories"]]
        files = {str(image["id"]): image["file_name"] for image in content["images"]}
        return Evaluation(
            names, [files[key] for key in images], zlib.crc32(json.dumps(identity).encode()), matcher
        )

    def _read(self, name: str, parse: Callable[[bytes], Any] = json.loads) -> Any:
        path = self.folder / name
        try:
            return parse(path.read_bytes())
        except (ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path}: damaged: {error}") from error
