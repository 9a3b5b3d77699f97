"""Average precision, through Detectron2's COCO evaluator."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from detectron2.utils.file_io import PathManager

from contreg_d2.data.dataset.coco_export import to_coco
from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.files import write_json

from .operating_point import Matches, match_detections

# iopath's telemetry is broken, and prints a traceback when Detectron2 first opens a file.
PathManager.set_logging(False)

_AP50, _AP75 = 0, 5  # indices into COCO's IoU thresholds


class SplitEvaluator(COCOEvaluator):
    """Scores one split. Leaves ground_truth.json and coco_instances_results.json in `folder`."""

    def __init__(
        self, records: list[ImageRecord], categories: list[Category], folder: Path, max_detections: int
    ) -> None:
        self._records, self._categories, self._folder = records, categories, folder
        write_json(folder / "ground_truth.json", to_coco(records, categories))
        name = f"contreg_d2:{folder}"
        MetadataCatalog.get(name).set(
            json_file=str(folder / "ground_truth.json"),
            thing_dataset_id_to_contiguous_id={category.id: i for i, category in enumerate(categories)},
        )
        super().__init__(name, ("bbox",), distributed=False, max_dets_per_image=max(100, max_detections))
        MetadataCatalog.remove(name)
        self.reset()

    def add(self, record: ImageRecord, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        found = Instances(
            (record.height, record.width),
            pred_boxes=Boxes(torch.from_numpy(boxes)),
            scores=torch.from_numpy(scores),
            pred_classes=torch.from_numpy(labels),
        )
        self.process([{"image_id": record.id}], [{"instances": found}])

    def score(self) -> tuple[dict[str, Any], Matches]:
        """AP on the 0-100 scale, None where no true box defines it, and the matches at IoU 0.5."""
        with contextlib.redirect_stdout(io.StringIO()):
            figures = self.evaluate()["bbox"]
            # By now Detectron2 has put the user's category ids into these.
            results = [result for prediction in self._predictions for result in prediction["instances"]]
            public = [{key: r[key] for key in ("image_id", "category_id", "bbox", "score")} for r in results]
            write_json(self._folder / "coco_instances_results.json", public)
            return figures, match_detections(self._coco_api, public, self._max_dets_per_image[-1])

    def _derive_coco_results(self, coco_eval: Any, iou_type: str, class_names: Any = None) -> dict[str, Any]:
        ordered = sorted(self._categories, key=lambda category: category.id)
        if coco_eval is None:
            precision = self._without_detections(ordered)
        else:
            precision = coco_eval.eval["precision"][..., -1]  # IoU × recall × class × size
        by_class = {category.name: precision[:, :, i, 0] for i, category in enumerate(ordered)}
        return {
            "AP": _mean(precision[..., 0]),
            "AP50": _mean(precision[_AP50, ..., 0]),
            "AP75": _mean(precision[_AP75, ..., 0]),
            **{name: _mean(precision[..., size]) for size, name in enumerate(("APs", "APm", "APl"), 1)},
            "per_class": {name: {"AP": _mean(p), "AP50": _mean(p[_AP50])} for name, p in by_class.items()},
        }

    def _without_detections(self, ordered: Sequence[Category]) -> np.ndarray:
        """pycocotools cannot score an empty list. Precision is then 0 wherever there is a true box."""
        precision = np.full((10, 1, len(ordered), 4), -1.0)
        columns = {category.id: i for i, category in enumerate(ordered)}
        for truth in self._coco_api.anns.values():
            if not truth["iscrowd"]:
                size = 1 + (truth["area"] > 32**2) + (truth["area"] > 96**2)
                precision[:, :, columns[truth["category_id"]], [0, size]] = 0
        return precision


def _mean(precision: np.ndarray) -> float | None:
    defined = precision[precision > -1]
    return 100 * float(defined.mean()) if defined.size else None
