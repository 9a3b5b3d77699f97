"""An INT8 copy of an ONNX file, measured on training images and checked on validation images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contreg_d2.config.datasets import require_boxes
from contreg_d2.config.loading import config_from_text
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.parts import Prediction
from contreg_d2.inference.export import save_onnx
from contreg_d2.inference.int8 import quantise
from contreg_d2.runtime.acceptance import AcceptanceRule, Outcome
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.network import stack_views
from contreg_d2.runtime.onnx_network import import_extra
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.runtime.selection import box_overlaps

from .labelled import config_for, load_splits, with_model_classes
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
    rule, stored = original.rule_at(None), config_from_text(original.config_text, weights)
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
        check = _compare(original, Inspector(trial), rule, dataset, split)
    if not check.float_ap > max_ap_loss:
        raise UserError(f"{check} So low an AP could not show a loss, and nothing was written.")
    if check.float_ap - check.int8_ap > max_ap_loss:
        raise UserError(
            f"{check} INT8 loses more than --max-ap-loss {max_ap_loss:g}, so nothing was written."
        )
    if check.escapes[1] > check.escapes[0]:
        raise UserError(f"{check} INT8 lets more defective parts pass, so nothing was written.")
    basis = f"{rule.basis} It was chosen for the float model, and this one is in INT8. {check}".strip()
    stored_now = {
        "rule": replace(_lowered(rule, check.factor), basis=basis).to_json(),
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
    original: Inspector, int8: Inspector, rule: AcceptanceRule, dataset: Dataset, split: str
) -> Int8Check:
    """Rounding moves scores even where AP stays, so thresholds go down until no more defects escape."""
    scores, predictions = [], []
    for own in (original, int8):
        scorer = Scorer(detector=own.model, pipeline=own.pipeline, rule=rule, frames=own.frames)
        matched, judged = scorer.score(dataset, split, "")
        assert judged is not None
        scores.append(matched.average_precision.AP or 0.0)
        predictions.append(judged.predictions)
    defective = np.array([prediction.defective for prediction in predictions[0]])
    before = _outcomes(predictions[0], rule)
    for factor in _FACTORS:
        after = _outcomes(predictions[1], _lowered(rule, factor))
        passed = np.array([before, after]) == Outcome.PASS
        escapes, rejects = (passed & defective).sum(1).tolist(), (~passed & ~defective).sum(1).tolist()
        if escapes[1] <= escapes[0]:
            break
    changed = int((before != after).sum())
    return Int8Check(split, len(after), scores[0], scores[1], factor, tuple(escapes), tuple(rejects), changed)


def _outcomes(predictions: Sequence[Prediction], rule: AcceptanceRule) -> np.ndarray:
    return np.array([rule.judge(prediction.found, prediction.fault).outcome for prediction in predictions])


def _lowered(rule: AcceptanceRule, factor: float) -> AcceptanceRule:
    return replace(
        rule,
        threshold=rule.threshold * factor,
        class_thresholds={name: value * factor for name, value in rule.class_thresholds.items()},
        review_threshold=rule.review_threshold and rule.review_threshold * factor,
    )
