"""Released functions that the package no longer calls, in terms of what took their place.

They are reached by their old import paths, through the tables in moved.py.
"""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from pycocotools.coco import COCO

from contreg_d2.config.defaults import default_config
from contreg_d2.config.keys.model import registered_detector
from contreg_d2.data.records import ImageRecord
from contreg_d2.evaluation.average_precision import within_cap
from contreg_d2.evaluation.coco import SplitEvaluator
from contreg_d2.evaluation.coco_files import read_coco
from contreg_d2.evaluation.matching import Matcher
from contreg_d2.evaluation.operating_point import Matches
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.pipeline import Pipeline

_FAMILIES = {"YOLO": "Yolo", "MAMBA_YOLO": "MambaYolo", "TRANSFORMERS": "TransformersDetr"}


def add_detector_keys(model: CfgNode) -> None:
    """Add the groups YOLO, MAMBA_YOLO and TRANSFORMERS to a config's MODEL node."""
    defaults = default_config().MODEL
    model.update({group: defaults[group] for group in _FAMILIES})


def validate_detector_keys(model: CfgNode) -> None:
    """Raise a `UserError` for a value in those groups that cannot work."""
    cfg = default_config()
    cfg.MODEL = model
    for name in _FAMILIES.values():
        registered_detector(name).check_config(cfg)


def score_split(
    found: list[Detections], pipeline: Pipeline, records: list[ImageRecord], folder: Path
) -> tuple[dict[str, Any], Matches]:
    """`SplitEvaluator.score` for the result of `detect_split`, the same on every rank."""
    scored = None
    if comm.is_main_process():
        evaluator = SplitEvaluator(records, list(pipeline.categories), folder, pipeline.max_detections)
        for record, detections in zip(records, found, strict=True):
            evaluator.add(record, detections.boxes, detections.scores, detections.labels)
        scored = evaluator.score()
    return comm.all_gather(scored)[0]


def match_detections(truth: COCO, results: list[dict[str, Any]], max_detections: int) -> Matches:
    """Match COCO's list of results, with at most `max_detections` of a class in an image."""
    whole = read_coco(truth.dataset, results).matcher
    groups = whole.found.images * len(truth.cats) + whole.found.classes
    kept = within_cap(groups, whole.scores, max_detections)
    matcher = Matcher(whole.truth, whole.crowd, whole.found[kept], whole.scores[kept])
    return Matches.of(matcher, len(truth.cats), len(truth.imgs))
