"""Quicker forms of an ONNX file, by back end and precision: timed and checked on validation images."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from contreg_d2.config.datasets import require_boxes
from contreg_d2.config.loading import config_from_text
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import with_review_band
from contreg_d2.evaluation.parts import JudgedSplit
from contreg_d2.inference.export import save_onnx
from contreg_d2.inference.int8 import is_quantised, quantise, quantise_products
from contreg_d2.inference.predictor import is_onnx
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.backends import BACKENDS, COMPILED_SHAPES, Backend, import_extra
from contreg_d2.runtime.detections import box_overlaps
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.model_file import embed_surface_graph, surface_graph
from contreg_d2.runtime.pipeline import STRIDE, Pipeline, stack_views
from contreg_d2.schema.keys import needs_boxes

from .labelled import config_for, load_splits, seen_by, with_model_classes
from .scorer import ScoredSplit, Scorer

_MEASURED_IMAGES = 64
# Their contrast is raised, or a defect that is clearer than any of theirs would be clipped, and score less.
_HEADROOM = 1.5
_FACTORS = [percent / 100 for percent in range(100, 49, -1)]
_TIMED_IMAGES, _ROUNDS = 5, 3
_WORTHWHILE = 0.9  # of the float model's time
_MOST_MOVED = 0.1
_MOST_CHANGED = 0.05  # of all verdicts
_MOST_NEWLY_STOPPED = 0.01  # of the good images


@dataclass(frozen=True)
class Check:
    """How a back end did beside onnxruntime in float32.

    Attributes:
        split, images, good: the split that both ran on, the count of its images, and of the good ones.
        float_ap, ap: from 0 to 100, or None without a detector.
        rule, factor: the back end's own rule, and by how much its thresholds were lowered, or 1.
        escapes, rejects: the defective images that pass and the good ones that do not, in float32 and here.
        new_escapes: the defective images that pass only here.
        changed: the images whose verdict differs.
        moved: how far an image's suspicion moves on average, as a share of that which stops a part.
    """

    backend: Backend
    split: str
    images: int
    good: int
    float_ap: float | None
    ap: float | None
    rule: AcceptanceRule
    factor: float
    escapes: tuple[int, int]
    rejects: tuple[int, int]
    new_escapes: int
    changed: int
    moved: float = 0.0

    def __str__(self) -> str:
        lowered = f"With its thresholds lowered to {self.factor:.0%}, it" if self.factor < 1 else "It"
        figure = f"AP is {self.ap:.1f} (float: {self.float_ap:.1f})" if self.float_ap is not None else ""
        figure += " and " * bool(figure and self.moved) + f"suspicion moves by {self.moved:.1%}" * bool(
            self.moved
        )
        return (
            f"On {self.images} {self.split} images, {figure or 'nothing moves'} with {self.backend}. "
            f"{lowered} passes {self.escapes[1]} defective parts "
            f"(float: {self.escapes[0]}) and stops {self.rejects[1]} good ones (float: {self.rejects[0]}). "
            f"Verdicts that differ: {self.changed}."
        )

    def loss(self, max_ap_loss: float) -> str:
        """Why the back end finds too little to be used, or ""."""
        if self.float_ap is not None and self.ap is not None:
            if not self.float_ap > max_ap_loss:
                return "the AP is too low to show a loss"
            if (lost := self.float_ap - self.ap) > max_ap_loss:
                return f"it loses more than --max-ap-loss {max_ap_loss:g}, {lost:.1f} points"
        if not self.moved <= _MOST_MOVED:  # a surface model is for defects that validation does not hold
            return f"it moves the suspicion by {self.moved:.0%} of its limit"
        return "it passes defective parts that float stops" if self.new_escapes else ""

    def drift(self) -> str:
        """Why its verdicts are too far from float's for it to be chosen unasked, or ""."""
        if (more := self.rejects[1] - self.rejects[0]) > _MOST_NEWLY_STOPPED * self.good:
            return f"it stops {more} more of the {self.good} good parts"
        if self.changed > _MOST_CHANGED * self.images:
            return f"it changes {self.changed} of {self.images} verdicts"
        return ""


class Trials:
    """The float32 model in the .onnx file `source`, and its quicker forms.

    Args:
        weights: the file that the user named. The run's splits are looked for beside it.
        data: a labelled folder. By default, the model's own.
        max_ap_loss: the most points of AP, out of 100, that a form may lose on validation.
        scratch: a folder for the forms' files.
    """

    def __init__(
        self, source: Path, weights: Path, data: Path | None, max_ap_loss: float, scratch: Path
    ) -> None:
        self._source, self._max_ap_loss, self._scratch = source, max_ap_loss, scratch
        self._original = original = Inspector(source)
        original.path = weights
        original.rule_at(None)  # which refuses a model without one
        self._alone = bool(original.surface and original.surface.alone)
        self._model = import_extra("onnx").load(source)
        self._metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        if "backend" in self._metadata or is_quantised(self._model):
            raise UserError(f"{weights} is converted already: export from its checkpoint or its float file")
        stored, is_checkpoint = config_from_text(original.config_text, weights), not is_onnx(weights)
        try:
            dataset = load_splits(config_for(stored, data, ()), stored, weights)
        except UserError as error:
            raise UserError(f"the check needs labelled images, which --data can name: {error}") from error
        self._dataset = dataset = with_model_classes(dataset, original.categories, weights)
        self._split = "val" if dataset.splits["val"] else "test"  # as a folder without splits is called
        if needs_boxes(stored):
            require_boxes(dataset.splits[self._split], f"{self._split} split")
        self._records = [*dataset.splits[self._split], *dataset.good.get(self._split, [])]
        seen = load_checkpoint(weights).seen if is_checkpoint else {}
        self._trained = seen_by(weights, stored, seen, dataset)

    def int8(self) -> tuple[Path, str]:
        """The file for onnxruntime in INT8 and the result of its check, unless it finds too little."""
        backend = Backend("onnxruntime", "INT8")
        check = self.check(backend, self.inspector(backend))
        if loss := check.loss(self._max_ap_loss):
            raise UserError(f"{check} Nothing was written, since {loss}.")
        return self._write(check)

    def fastest(self) -> tuple[Path, str]:
        """The file of the quickest form that keeps the verdicts, and an account of all forms."""
        inspectors, notes = {Backend(): self._original}, {}
        for backend in BACKENDS[1:]:
            try:
                inspectors[backend] = self.inspector(backend)
            except UserError as error:
                notes[backend] = str(error)
        seconds, result = self.times(inspectors), (self._source, "")
        for backend in sorted(seconds, key=lambda backend: seconds[backend]):
            if not seconds[backend] < _WORTHWHILE * seconds[Backend()]:
                notes[Backend()] = "chosen"
                break
            check = self.check(backend, inspectors[backend])
            if not (fault := check.loss(self._max_ap_loss) or check.drift()):
                notes[backend], result = "chosen", self._write(check)
                break
            notes[backend] = f"refused: {fault}"
        rows = [[str(own), 1000 * seconds.get(own, 0) or None, notes.get(own)] for own in BACKENDS]
        return result[0], f"{result[1]}\n\n{tabulate(rows, ['', 'ms an image', ''], floatfmt='.1f')}"

    def inspector(self, backend: Backend) -> Inspector:
        """The model on this back end, with float's rule. Raises `UserError` if it cannot run here."""
        if obstacle := backend.obstacle():
            raise UserError(obstacle)
        if self._alone and _for_surface(backend) != backend:
            raise UserError("it is only for a detector")
        if backend.compiles_each_shape and self._count_shapes() > COMPILED_SHAPES:
            raise UserError("the images have too many sizes, for each of which it would compile anew")
        trial = self._scratch / f"{backend}.onnx"
        self._save(backend, {}, trial)
        try:
            inspector = Inspector(trial)
            inspector.judge(self._records[0].path)
        except RuntimeError as error:  # OpenVINO lacks an operator
            raise UserError(f"it cannot run this model: {str(error).strip().splitlines()[-1]}") from error
        return inspector

    def times(self, inspectors: dict[Backend, Inspector]) -> dict[Backend, float]:
        """The seconds from file to verdict. They take turns, and each image's best round counts."""
        records = self._records[:: -(-len(self._records) // _TIMED_IMAGES)]
        seconds = np.zeros((_ROUNDS, len(records), len(inspectors)))
        for place in np.ndindex(seconds.shape):
            inspector, started = list(inspectors.values())[place[2]], time.perf_counter()
            inspector.judge(records[place[1]].path)
            seconds[place] = time.perf_counter() - started
        return dict(zip(inspectors, seconds.min(0).mean(0).tolist(), strict=True))

    def check(self, backend: Backend, inspector: Inspector) -> Check:
        """Rounding moves scores even where AP stays, so thresholds go down until no new defect escapes."""
        float_boxes, before = self._float_scores
        boxes, after = Scorer(inspector).score(self._dataset, self._split)
        assert before is not None and after is not None
        for factor in _FACTORS:
            lowered = replace(after, rule=before.rule.scaled(factor))
            if not (_escaped(lowered) & ~_escaped(before)).any():
                break
        if backend.precision != "float32" or factor < 1:
            after = replace(after, rule=self._renewed(before.rule, lowered, backend))
        good = np.array([not prediction.defective for prediction in before.predictions])
        rejects = [int(np.logical_and(*own.errors["stopped_rate"]).sum()) for own in (before, after)]
        return Check(
            backend=backend,
            split=self._split,
            images=len(good),
            good=int(good.sum()),
            float_ap=None if self._alone else float_boxes.average_precision.AP or 0.0,
            ap=None if self._alone else boxes.average_precision.AP or 0.0,
            rule=after.rule,
            factor=factor,
            escapes=(int(_escaped(before).sum()), int(_escaped(after).sum())),
            rejects=(rejects[0], rejects[1]),
            new_escapes=int((_escaped(after) & ~_escaped(before)).sum()),
            changed=sum(a.outcome != b.outcome for a, b in zip(before.verdicts, after.verdicts, strict=True)),
            moved=_suspicion_moved(before, after),
        )

    @cached_property
    def _float_scores(self) -> ScoredSplit:
        return Scorer(self._original).score(self._dataset, self._split)

    @cached_property
    def _int8_model(self) -> Any:
        records = self._dataset.splits["train"] or self._records
        return quantise(self._source, _network_inputs(self._original.pipeline, records), self._scratch)

    def _renewed(self, rule: AcceptanceRule, lowered: JudgedSplit, backend: Backend) -> AcceptanceRule:
        """The lowered rule, with a review band of its own. What float's `rule` claims does not carry over."""
        if not rule.passes_below:
            return replace(lowered.rule, basis=rule.basis)
        basis = f"The float model's rule was carried over, and claims nothing in {backend.precision}."
        renewed = replace(lowered.rule, basis=basis)
        if not ((rule.review_threshold or rule.review_suspicion) and rule.claims):
            return renewed
        seen = self._trained.among([prediction.record for prediction in lowered.predictions])
        unseen = list(compress(lowered.predictions, ~seen))
        banded = with_review_band(renewed, unseen, f"the {self._split} split, in {backend.precision}")
        if not banded.passes_below:
            return renewed
        if not rule.joined:  # for then the band can only have widened
            limit = min(banded.review_threshold or 1, renewed.review_threshold or 1)
            banded = replace(banded, review_threshold=limit)
        return replace(banded, basis=basis) if self._trained.unsure else banded  # it may have seen them

    def _count_shapes(self) -> int:
        pipeline, shapes = self._original.pipeline, set()
        for size in {(record.height, record.width) for record in self._records}:
            window = pipeline.windows(*size)[0]
            sides = np.array([window.y1, window.x1]) * pipeline.zoom(*size)
            shapes.add(tuple(np.ceil(sides.round().clip(pipeline.size) / STRIDE)))
        return len(shapes)

    def _write(self, check: Check) -> tuple[Path, str]:
        original, path = self._original, self._scratch / "chosen.onnx"
        values = {
            "rule": replace(check.rule, basis=f"{check.rule.basis} {check}".strip()).to_json(),
            "threshold": original.threshold and original.threshold * check.factor,
            "recall_threshold": original.recall_threshold and original.recall_threshold * check.factor,
        }
        self._save(check.backend, {key: json.dumps(value) for key, value in values.items()}, path)
        return path, f"{check} {check.rule.basis}".strip()

    def _save(self, backend: Backend, changes: dict[str, str], path: Path) -> None:
        onnx, metadata = import_extra("onnx"), self._metadata | backend.to_metadata() | changes
        if self._original.surface:
            surface, own = onnx.load_from_string(surface_graph(metadata)), _for_surface(backend)
            surface = quantise_products(surface, self._scratch) if own.precision == "INT8" else surface
            onnx.helper.set_model_props(surface, own.to_metadata())
            metadata |= embed_surface_graph(surface.SerializeToString())
        int8 = backend.precision == "INT8" and not self._alone
        save_onnx(self._int8_model if int8 else self._model, metadata, path)


def _for_surface(backend: Backend) -> Backend:
    """OpenVINO runs a transformer no quicker in INT8 than in bfloat16, and less exactly."""
    if backend != ("OpenVINO", "INT8"):
        return backend
    half = backend._replace(precision="bfloat16")
    return backend._replace(precision="float32") if half.obstacle() else half


def _network_inputs(
    pipeline: Pipeline, records: Sequence[ImageRecord]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A window from each of some images. Defects come first, since they drive the activations furthest."""
    shuffled = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    for record in sorted(shuffled, key=lambda record: not len(record.boxes))[:_MEASURED_IMAGES]:
        pixels = pipeline.read(record.path)
        windows = pipeline.windows(*pixels.shape[:2])
        fullest = box_overlaps(np.array(windows, float), record.boxes).sum(1).argmax()
        view = pipeline.view(pixels, windows[fullest])
        stretched = _HEADROOM * view.planes - (_HEADROOM - 1) * view.planes.mean()
        yield stack_views([view._replace(planes=stretched.clip(0, 255))], pipeline.size)


def _suspicion_moved(before: JudgedSplit, after: JudgedSplit) -> float:
    """Beyond twice the limit, it no longer matters how high it is."""
    limit = before.rule.review_suspicion or before.rule.fail_suspicion
    if not limit:
        return 0.0
    first, second = ([min(2, (v.suspicion or 0) / limit) for v in own.verdicts] for own in (before, after))
    return float(np.abs(np.subtract(first, second)).mean())


def _escaped(judged: JudgedSplit) -> np.ndarray:
    """For each image, whether it is defective and passes."""
    return np.logical_and(*judged.errors["escape_rate"])
