"""Runs one checkpoint on one image, and keeps what the figure shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.continuity.regularizer import SourceResult
from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.matching import UNMATCHED, Boxes, Matcher
from contreg_d2.inference import Detections
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.inference.predictor import restore_model
from contreg_d2.modeling.wrapper import offered_maps, recording
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runtime.windows import Window, network_pixels, rescale

KINDS = ("features", "roughness", "weights", "discrepancy")
_DEFAULT_MAPS = 4
_PREVIEW_SIDE = 1600
# It has no parameters and no scale, so any two checkpoints compare, a baseline included.
_ROUGHNESS = ContinuitySettings(projection="none", normalize=True, both_axes=True)


@dataclass(frozen=True)
class View:
    label: str
    preview: np.ndarray
    extent: tuple[int, int]  # the image's width and height
    window: Window  # the part of the image that the maps cover
    marks: dict[str, list[tuple[np.ndarray, str]]]  # corners and text, by outcome
    maps: dict[str, dict[str, np.ndarray]]  # h×w, by map and then by kind


class Probe:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, load_checkpoint(path)
        self.checkpoint.cfg.MODEL.DEVICE = "auto"
        self.model = restore_model(self.checkpoint, path)
        self.pipeline = Pipeline.from_config(self.checkpoint.cfg, self.checkpoint.categories)
        self.offered = offered_maps(self.model.detector)
        self.sources = self.model.regularizer.sources if self.model.regularizer is not None else []

    def look(self, record: ImageRecord, categories: Sequence[Category], maps: Sequence[str]) -> View:
        """`categories` are those that the record's classes index."""
        if self.checkpoint.threshold is None:
            raise UserError(f"{self.path} was saved before its first validation, so it has no threshold")
        pixels = self.pipeline.read(record.path)
        [(_, found)] = self.pipeline.detect(self.model, [(None, pixels)])
        window = self._window(record)
        return View(
            label="/".join(self.path.resolve().parts[-3:]),
            preview=rescale(pixels, min(1, _PREVIEW_SIDE / max(pixels.shape[:2]))),
            extent=(record.width, record.height),
            window=window,
            marks=mark_outcomes(record, categories, found.above(self.checkpoint.threshold)),
            maps=self._maps(window.cut(pixels), record.boxes - np.tile(window[:2], 2), maps),
        )

    def _window(self, record: ImageRecord) -> Window:
        """The whole image or, for a tiled model, a tile on the first defect."""
        extent = np.array([record.width, record.height])
        sides = np.minimum(extent, self.pipeline.size) if self.pipeline.tiled else extent
        centre = record.boxes[0].reshape(2, 2).mean(0) if len(record.boxes) else extent / 2
        corner = (centre - sides / 2).round().clip(0, extent - sides).astype(int)
        return Window(*corner.tolist(), *(corner + sides).tolist())

    @torch.no_grad()
    def _maps(
        self, pixels: np.ndarray, boxes: np.ndarray, names: Sequence[str]
    ) -> dict[str, dict[str, np.ndarray]]:
        scale = 1 if self.pipeline.tiled else self.pipeline.size / max(pixels.shape[:2])
        image = torch.from_numpy(network_pixels(rescale(pixels, scale), self.pipeline.bgr))
        with recording(self.offered) as features:
            self.model([{"image": image}])
        device = features[names[0]].device
        inputs = (features, image[None].to(device), [torch.tensor(boxes * scale, device=device)])
        strides = {name: self.offered[name].stride for name in names}
        rough = ContinuityRegularizer(
            {name: self.offered[name].channels for name in names}, _ROUGHNESS, strides=strides
        ).analyse(*inputs)
        trained = self.model.regularizer.analyse(*inputs) if self.model.regularizer is not None else {}
        maps = {}
        for name, stride in strides.items():
            kinds = {"features": features[name].square().mean(1).sqrt(), "roughness": _mean_term(rough[name])}
            if name in trained:
                kinds |= {"weights": trained[name].weights, "discrepancy": _mean_term(trained[name])}
            rows, columns = (-(-side // stride) for side in image.shape[1:])
            maps[name] = {kind: values[0, :rows, :columns].cpu().numpy() for kind, values in kinds.items()}
        return maps


def shared_maps(probes: Sequence[Probe], wanted: Sequence[str] | None) -> list[str]:
    """The maps to draw, of those that every checkpoint has. By default the regularised ones come first."""
    offered = probes[0].offered
    common = [name for name in offered if all(name in probe.offered for probe in probes)]
    if not common:
        raise UserError("these checkpoints have no feature map in common; draw each on its own")
    if unknown := [name for name in wanted or () if name not in common]:
        raise UserError(f"--maps {unknown[0]}: the maps that these checkpoints share are {', '.join(common)}")
    ranked = sorted(common, key=lambda name: not any(name in probe.sources for probe in probes))
    chosen = [name for name in common if name in ranked[:_DEFAULT_MAPS]]
    return list(dict.fromkeys(wanted)) if wanted else sorted(chosen, key=lambda name: offered[name].stride)


def mark_outcomes(
    record: ImageRecord, categories: Sequence[Category], found: Detections
) -> dict[str, list[tuple[np.ndarray, str]]]:
    """True boxes as "found" or "missed", and detections as "correct" or "false alarm", at IoU 0.5."""
    true_names = [categories[label].name for label in record.classes]
    # By name, since two checkpoints may number their classes differently.
    labels = np.unique([*true_names, *found.names], return_inverse=True)[1]

    def as_boxes(corners: np.ndarray, classes: np.ndarray) -> Boxes:
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return Boxes(np.zeros(len(corners), int), classes, xywh)

    truth = as_boxes(record.boxes, labels[: len(true_names)])
    matcher = Matcher(truth, record.crowd, as_boxes(found.boxes, labels[len(true_names) :]), found.scores)
    matches = matcher.match()
    missed, texts = matcher.missed(matches), list(map("{} {:.2f}".format, found.names, found.scores))
    return {
        "found": [(record.boxes[i], "") for i in np.flatnonzero(~missed & ~record.crowd)],
        "missed": [(record.boxes[i], true_names[i]) for i in np.flatnonzero(missed)],
        "correct": [(found.boxes[i], texts[i]) for i in np.flatnonzero(matcher.hits(matches))],
        "false alarm": [(found.boxes[i], texts[i]) for i in np.flatnonzero(matches == UNMATCHED)],
    }


def _mean_term(result: SourceResult) -> Tensor:
    """The mean of a loss's discrepancies at each cell, of those that are defined there."""
    defined = torch.stack([term.weights > 0 for term in result.terms.values()])
    return (torch.stack([term.values for term in result.terms.values()]) * defined).sum(0) / defined.sum(0)
