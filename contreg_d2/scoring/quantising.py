"""An INT8 copy of an ONNX file, measured on training images and checked on validation images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contreg_d2.config.datasets import require_boxes
from contreg_d2.config.loading import config_from_text
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import with_review_band
from contreg_d2.evaluation.parts import JudgedSplit
from contreg_d2.inference.export import save_onnx
from contreg_d2.inference.int8 import quantise
from contreg_d2.inference.predictor import is_onnx
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.backends import import_extra
from contreg_d2.runtime.detections import box_overlaps
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.pipeline import Pipeline, stack_views

from .labelled import Seen, config_for, load_splits, seen_by, with_model_classes
from .scorer import Scorer

_MEASURED_IMAGES = 64
_FACTORS = [percent / 100 for percent in range(100, 49, -1)]


@dataclass(frozen=True)
class Int8Check:
    """How the INT8 model did beside the float one.

    Attributes:
        split, images: the name of the split that both ran on, and the count of its images and good parts.
        float_ap, int8_ap: from 0 to 100.
        factor: by which the INT8 model's thresholds were lowered, or 1.
        escapes, rejects: the defective images that pass and the good ones that do not, in float and in INT8.
        changed: the images whose verdict differs.
    """

    split: str
    images: int
    float_ap: float
    int8_ap: float
    factor: float
    escapes: tuple[int, int]
    rejects: tuple[int, int]
    changed: int

    def __str__(self) -> str:
        lowered = f"With its thresholds lowered to {self.factor:.0%}, " if self.factor < 1 else ""
        return (
            f"On {self.images} {self.split} images, AP is {self.int8_ap:.1f} in INT8 and {self.float_ap:.1f} "
            f"in float. {lowered}INT8 passes {self.escapes[1]} defective parts (float: {self.escapes[0]}) "
            f"and stops {self.rejects[1]} good ones (float: {self.rejects[0]}). "
            f"Verdicts that differ: {self.changed}."
        )


def write_int8(source: Path, output: Path, weights: Path, data: Path | None, max_ap_loss: float) -> Int8Check:
    """Write the .onnx file `source` in INT8 to `output`, unless that costs too much.

    Args:
        weights: the file that the user named. The run's splits are looked for beside it.
        data: a labelled folder. By default, the model's own.
        max_ap_loss: the most points of AP, out of 100, that it may lose on validation.
    """
    original = Inspector(source)
    original.path = weights
    original.rule_at(None)  # which refuses a model without one
    stored, is_checkpoint = config_from_text(original.config_text, weights), not is_onnx(weights)
    try:
        dataset = load_splits(config_for(stored, data, ()), stored, weights)
    except UserError as error:
        raise UserError(f"INT8 is checked on labelled images, which --data can name: {error}") from error
    dataset = with_model_classes(dataset, original.categories, weights)
    split = "val" if dataset.splits["val"] else "test"  # as all of a folder without splits is called
    require_boxes(dataset.splits[split], f"{split} split")
    metadata = {entry.key: entry.value for entry in import_extra("onnx").load(source).metadata_props}
    with TemporaryDirectory() as scratch:
        trial = Path(scratch, "int8.onnx")
        inputs = _network_inputs(original.pipeline, dataset.splits["train"] or dataset.splits[split])
        model = quantise(source, inputs, Path(scratch))
        save_onnx(model, metadata, trial)
        trained = seen_by(weights, stored, load_checkpoint(weights).seen if is_checkpoint else {}, dataset)
        check, lowered = _compare(original, Inspector(trial), dataset, split, trained)
    if not check.float_ap > max_ap_loss:
        raise UserError(f"{check} So low an AP could not show a loss, and nothing was written.")
    if check.float_ap - check.int8_ap > max_ap_loss:
        raise UserError(
            f"{check} INT8 loses more than --max-ap-loss {max_ap_loss:g}, so nothing was written."
        )
    if check.escapes[1] > check.escapes[0]:
        raise UserError(f"{check} INT8 lets more defective parts pass, so nothing was written.")
    stored_now = {
        "rule": replace(lowered, basis=f"{lowered.basis} {check}".strip()).to_json(),
        "threshold": original.threshold and original.threshold * check.factor,
        "recall_threshold": original.recall_threshold and original.recall_threshold * check.factor,
    }
    save_onnx(model, metadata | {key: json.dumps(value) for key, value in stored_now.items()}, output)
    return check


def _network_inputs(
    pipeline: Pipeline, records: Sequence[ImageRecord]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A window from each of some images. Defects come first, since they drive the activations furthest."""
    shuffled = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    for record in sorted(shuffled, key=lambda record: not len(record.boxes))[:_MEASURED_IMAGES]:
        pixels = pipeline.read(record.path)
        windows = pipeline.windows(*pixels.shape[:2])
        fullest = box_overlaps(np.array(windows, float), record.boxes).sum(1).argmax()
        yield stack_views([pipeline.view(pixels, windows[fullest])], pipeline.size)


def _compare(
    original: Inspector, int8: Inspector, dataset: Dataset, split: str, trained: Seen
) -> tuple[Int8Check, AcceptanceRule]:
    """Rounding moves scores even where AP stays, so thresholds go down until no more defects escape."""
    (float_boxes, before), (int8_boxes, after) = (
        Scorer(own).score(dataset, split) for own in (original, int8)
    )
    assert before is not None and after is not None
    rule, seen = before.rule, trained.among([prediction.record for prediction in after.predictions])
    for factor in _FACTORS:
        after = replace(after, rule=rule.scaled(factor))
        if _errors(after)[0] <= _errors(before)[0]:
            break
    renewed = replace(
        after.rule, basis="The float model's rule was carried over, and claims nothing in INT8."
    )
    if not rule.passes_below:
        renewed = replace(renewed, basis=rule.basis)
    elif rule.review_threshold and rule.claims:
        unseen = list(compress(after.predictions, ~seen))
        banded = with_review_band(renewed, unseen, f"the {split} split, in INT8")
        if banded.passes_below:
            limit = min(banded.review_threshold or 1, renewed.review_threshold or 1)
            basis = renewed.basis if trained.unsure else banded.basis  # it may have trained on these images
            renewed = replace(banded, review_threshold=limit, basis=basis)
    after = replace(after, rule=renewed)
    changed = sum(a.outcome != b.outcome for a, b in zip(before.verdicts, after.verdicts, strict=True))
    escapes, rejects = zip(_errors(before), _errors(after), strict=True)
    float_ap, int8_ap = (boxes.average_precision.AP or 0.0 for boxes in (float_boxes, int8_boxes))
    return Int8Check(split, len(seen), float_ap, int8_ap, factor, escapes, rejects, changed), renewed


def _errors(judged: JudgedSplit) -> tuple[int, int]:
    """How many defective images pass, and how many good ones do not."""
    pairs = [(each.defective, v.passed) for each, v in zip(judged.predictions, judged.verdicts, strict=True)]
    return pairs.count((True, True)), pairs.count((False, False))
