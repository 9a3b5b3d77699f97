"""A finished run, as the files in its folder tell it."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from contreg_d2.data.dataset.groups import compile_pattern, stated_part
from contreg_d2.errors import UserError
from contreg_d2.evaluation.matching import Boxes, Matcher
from contreg_d2.evaluation.parts import part_numbers
from contreg_d2.evaluation.results import Results
from contreg_d2.files import read_json

from .folder import RunFolder, RunSummary
from .upgrade import scores_of, upgraded_run_config

DETECTOR_LOSS = "detector_loss"
RANK, RATIO, SCALE = "embedding_rank", "gradient_ratio", "embedding_scale"  # each logged as NAME/source
LEAST_RANK, LEAST_RATIO = 3, 0.01  # below either, a source has collapsed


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
    areas = np.array([item["area"] for item in truth["annotations"]], float)
    scores = np.array([item["score"] for item in results], float)
    matcher = Matcher(true, crowd, boxes(results), scores, areas=areas)
    identity = [ids, *(part.tolist() for part in (true.images, true.classes, true.xywh, crowd))]
    names = [category["name"] for category in truth["categories"]]
    return Evaluation(names, [files[key] for key in ids], zlib.crc32(json.dumps(identity).encode()), matcher)


def late_median(values: Sequence[float]) -> float:
    """The median of the later half of a run's measurements, by which collapse is judged."""
    return float(np.median(values[len(values) // 2 :]))


class Run:
    """The scores, curves and matches of a finished run, each read when it is first needed.

    A folder that `contreg evaluate` wrote has `scores` and `evaluation` only.

    Attributes:
        files: the path of each file.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, RunFolder(folder)
        if not self.files.finished:
            raise UserError(f"{folder}: not a finished run; it has no {self.files.results.name}")
        if self.files.summary.exists():  # which refuses a newer version, before its scores seem damaged
            self.files.read_summary()
        self._evaluations: dict[str, Evaluation] = {}

    @cached_property
    def scores(self) -> Results:
        """The scores of each split."""
        try:
            return scores_of(self.files.read_results())
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.files.results}: damaged: {error!r}") from error

    @cached_property
    def summary(self) -> RunSummary:
        """What the run trained on, and for how long."""
        return self.files.read_summary()

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.yaml. As plain values, it can be read without the run's plug-ins."""
        try:
            return upgraded_run_config(yaml.safe_load(self.files.config.read_bytes()))
        except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise UserError(f"{self.files.config}: damaged: {error}") from error

    @property
    def folds(self) -> int:
        """The number of folds in the cross-validation that the run is part of, or 0."""
        return self.config["DATASETS"]["FOLDS"]

    @property
    def fold(self) -> int:
        """The fold that the run tested, or 0 without cross-validation."""
        return self.config["DATASETS"]["FOLD"] if self.folds else 0

    @property
    def timed(self) -> bool:
        """Whether SOLVER.MAX_MINUTES gave the run a time budget."""
        return bool(self.config["SOLVER"]["MAX_MINUTES"])

    @cached_property
    def curves(self) -> dict[str, np.ndarray]:
        """For each logged value, 2×N iterations and values."""
        points: dict[str, dict[float, float]] = {}
        for line in self.files.read_metrics():
            if "total_loss" in line:
                added = sum(value for name, value in line.items() if name.startswith("loss_continuity"))
                line[DETECTOR_LOSS] = line["total_loss"] - added
            for name, value in line.items():
                if value is not None:
                    points.setdefault(name, {})[line["iteration"]] = value
        return {name: np.array(sorted(values.items()), float).T for name, values in points.items()}

    def source_curves(self, figure: str) -> dict[str, np.ndarray]:
        """The `curves` of RANK, RATIO or SCALE, by the regulariser's source."""
        named = ((name.partition("/"), curve) for name, curve in self.curves.items())
        return {source: curve for (kind, _, source), curve in named if kind == figure}

    def weakest(self, figure: str) -> float | None:
        """The lowest `late_median` of RANK or RATIO among the sources, if the run logged any."""
        return min((late_median(curve[1]) for curve in self.source_curves(figure).values()), default=None)

    def parts(self, split: str) -> np.ndarray:
        """A number for each image of `evaluation(split)`, which the shots of one part share."""
        saved, pattern = self.files.saved_parts(), compile_pattern(self.config["DATASETS"]["GROUP_PATTERN"])
        names = self.evaluation(split).image_names
        return part_numbers(saved.get(name) or stated_part(name, pattern) or name for name in names)

    def evaluation(self, split: str) -> Evaluation:
        """A split's detections, matched to its truth."""
        if split not in self._evaluations:
            truth, found = self.files.ground_truth(split), self.files.detections(split)
            try:
                self._evaluations[split] = read_coco(read_json(truth), read_json(found))
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(f"{found}: damaged, or not made for {truth.name}: {error!r}") from error
        return self._evaluations[split]
