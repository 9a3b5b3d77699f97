"""An INT8 copy of an ONNX file, measured on training images and checked on validation images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contreg_d2.config.loading import config_from_text
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.inference.export import save_onnx
from contreg_d2.inference.int8 import quantise
from contreg_d2.runtime.acceptance import AcceptanceRule, Outcome
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.network import stack_views
from contreg_d2.runtime.onnx_network import import_extra
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.runtime.selection import box_overlaps

from .data import require_boxes
from .labelled import config_for, load_splits, with_model_classes
from .scoring import Scorer

_MEASURED_IMAGES = 64


@dataclass(frozen=True)
class Int8Check:
    """How the INT8 model did beside the float one.

    Attributes:
        split, images: the name of the split that both ran on, and the count of its images and good parts.
        float_ap, int8_ap: from 0 to 100.
        changed: the images whose verdict differs.
        newly_passed: those among them that have a labelled defect and now pass.
    """

    split: str
    images: int
    float_ap: float
    int8_ap: float
    changed: int
    newly_passed: int

    def __str__(self) -> str:
        return (
            f"On {self.images} {self.split} images, AP is {self.int8_ap:.1f} in INT8 and {self.float_ap:.1f} "
            f"in float. Verdicts that change: {self.changed}; defective parts that pass only in INT8: "
            f"{self.newly_passed}."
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
    basis = f"{rule.basis} It was chosen for the float model, and this one is in INT8. {check}".strip()
    save_onnx(model, metadata | {"rule": json.dumps(replace(rule, basis=basis).to_json())}, output)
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
    scores, outcomes = [], []
    for own in (original, int8):
        scorer = Scorer(detector=own.model, pipeline=own.pipeline, rule=rule, frames=own.frames)
        matched, judged = scorer.score(dataset, split, "")
        assert judged is not None
        scores.append(matched.average_precision.AP or 0.0)
        outcomes.append(np.array([verdict.outcome for verdict in judged.verdicts]))
        defective = np.array([len(prediction.record.boxes) > 0 for prediction in judged.predictions])
    changed = outcomes[0] != outcomes[1]
    newly_passed = changed & defective & (outcomes[1] == Outcome.PASS)
    return Int8Check(split, len(changed), scores[0], scores[1], int(changed.sum()), int(newly_passed.sum()))
