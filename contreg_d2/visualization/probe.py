"""Runs checkpoints on images, keeps what the figure shows, and finds the images most worth showing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from contreg_d2.continuity import ContinuityRegularizer, ContinuitySettings
from contreg_d2.continuity.regularizer import SourceResult
from contreg_d2.data.records import Category, Dataset, ImageRecord
from contreg_d2.data.sampling.augment import rescale
from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import worst_false_alarms, worst_misses
from contreg_d2.evaluation.matching import UNMATCHED, Matcher
from contreg_d2.evaluation.parts import JudgedSplit, Prediction
from contreg_d2.evaluation.precision import WITHOUT_HITS
from contreg_d2.inference import Detections
from contreg_d2.inference.pipeline import description_of, restore_model
from contreg_d2.modeling.wrapper import offered_maps, recording
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.pipeline import Window, network_pixels
from contreg_d2.schema.keys import needs_boxes
from contreg_d2.scoring.labelled import config_for

KINDS = ("features", "roughness", "weights", "discrepancy")
_DEFAULT_MAPS = 4
_PREVIEW_SIDE = 1600
# It has no parameters and no scale, so any two checkpoints compare, a baseline included.
_ROUGHNESS = ContinuitySettings(projection="none", normalize=True, both_axes=True)

Marks = dict[str, list[tuple[np.ndarray, str]]]


@dataclass(frozen=True)
class View:
    """One image as one checkpoint sees it.

    Attributes:
        preview: the whole image, shrunk if it is large.
        extent: the image's own width and height.
        window: the part of the image that the maps cover, and `crop` its pixels.
        marks: pixel corners and text, by outcome.
        outlines: K×2 points around the masks of the defects that it reports.
        maps: h×w values, by the map's name and then by kind.
        verdict: what the checkpoint's rule makes of the detections, if it has one.
    """

    label: str
    preview: np.ndarray
    extent: tuple[int, int]
    window: Window
    marks: Marks
    outlines: list[np.ndarray]
    maps: dict[str, dict[str, np.ndarray]]
    crop: np.ndarray
    verdict: str


class Probe:
    """A checkpoint's model, ready to show its detections and its feature maps."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, load_checkpoint(path)
        cfg = config_for(self.checkpoint.cfg, None, ["MODEL.DEVICE", "auto"])
        if not needs_boxes(cfg):
            raise UserError(f"{path} has no detector to look into; `contreg predict` draws its heat maps")
        self.model = restore_model(replace(self.checkpoint, cfg=cfg), path)
        self.rule = self.checkpoint.default_rule or AcceptanceRule(WITHOUT_HITS)
        self._inspector = Inspector.around(self.model, description_of(self.checkpoint, path, "auto"), path)
        self.pipeline = self._inspector.pipeline
        self.offered = offered_maps(self.model.detector)
        self.sources = self.model.regularizer.sources if self.model.regularizer is not None else []
        self.observe = cache(lambda record: self._inspector.observe(record.path, self.rule))

    def look(
        self,
        record: ImageRecord,
        categories: Sequence[Category],
        maps: Sequence[str],
        centre: np.ndarray | None = None,
    ) -> View:
        """The detections in an image, and the feature maps named `maps`.

        Args:
            categories: what the record's classes index.
            centre: for a tiled model, the pixel (x, y) to put a tile on. By default, the first defect's.
        """
        pixels, window = self.pipeline.read(record.path), self._window(record, centre)
        seen = self.observe(record)
        verdict, first_page = self.rule.judge(seen), self.rule.judge(replace(seen, later_pages=()))
        labelled = self.prediction(record, categories)
        outcome = verdict.outcome.value + f" on page {verdict.page + 1}" * bool(verdict.page)
        zoom, crop = self.pipeline.zoom(record.height, record.width), window.cut(pixels)
        crop = crop if zoom == 1 else rescale(crop, zoom)
        label = "/".join(self.path.resolve().parts[-3:])
        return View(
            label=label if self.checkpoint.default_rule else f"{label} (no threshold; at {WITHOUT_HITS})",
            preview=rescale(pixels, min(1, _PREVIEW_SIDE / max(pixels.shape[:2]))),
            extent=(record.width, record.height),
            window=window,
            marks=mark_outcomes(labelled.record, categories, first_page.defects.among(seen.found.categories)),
            outlines=[ring for mask in first_page.defects.masks or () for ring in mask.polygons()],
            maps=self._maps(crop, (record.boxes - np.tile(window[:2], 2)) * zoom, maps),
            crop=crop,
            verdict=outcome if self.checkpoint.default_rule else "",
        )

    def prediction(self, record: ImageRecord, categories: Sequence[Category]) -> Prediction:
        """What it sees in an image, with labels that index `categories` as the record's do."""
        seen = self.observe(record)
        return Prediction(record, replace(seen, found=_renumbered(seen.found, categories))).under(
            self.rule.limits
        )

    def _window(self, record: ImageRecord, centre: np.ndarray | None) -> Window:
        """The whole image or, for a tiled model, a tile as in training."""
        extent = np.array([record.width, record.height])
        tile = round(self.pipeline.size / self.pipeline.scale)
        sides = np.minimum(extent, tile) if self.pipeline.tiled else extent
        if centre is None:
            centre = record.boxes[0].reshape(2, 2).mean(0) if len(record.boxes) else extent / 2
        corner = (centre - sides / 2).round().clip(0, extent - sides).astype(int)
        return Window(*corner.tolist(), *(corner + sides).tolist())

    @torch.no_grad()
    def _maps(
        self, pixels: np.ndarray, boxes: np.ndarray, names: Sequence[str]
    ) -> dict[str, dict[str, np.ndarray]]:
        """`pixels` and `boxes` are at the network's scale."""
        image = torch.from_numpy(network_pixels(pixels, self.pipeline.bgr))
        with recording(self.offered) as features:
            self.model([{"image": image}])
        device = features[names[0]].device
        inputs = (features, image[None].to(device), [torch.tensor(boxes, device=device)])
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


def mark_outcomes(record: ImageRecord, categories: Sequence[Category], found: Detections) -> Marks:
    """True boxes as "found" or "missed", and detections as "correct" or "false alarm", at IoU 0.5."""
    true_names = [categories[label].name for label in record.classes]
    matcher = Matcher.of([record], [_renumbered(found, categories)])
    matches = matcher.match()
    missed, texts = matcher.missed(matches), list(map("{} {:.2f}".format, found.names, found.scores))
    return {
        "found": [(record.boxes[i], "") for i in np.flatnonzero(~missed & ~record.crowd)],
        "missed": [(record.boxes[i], true_names[i]) for i in np.flatnonzero(missed)],
        "correct": [(found.boxes[i], texts[i]) for i in np.flatnonzero(matcher.hits(matches))],
        "false alarm": [(found.boxes[i], texts[i]) for i in np.flatnonzero(matches == UNMATCHED)],
    }


def _renumbered(found: Detections, categories: Sequence[Category]) -> Detections:
    """`found` with labels that index `categories`, by name. Classes that are not among those come after."""
    names = {category.name for category in categories}
    joined = [*categories, *(category for category in found.categories if category.name not in names)]
    labels = {category.name: label for label, category in enumerate(joined)}
    return replace(found, labels=np.array([labels[name] for name in found.names], int), categories=joined)


def _mean_term(result: SourceResult) -> Tensor:
    """The mean of a loss's discrepancies at each cell, of those that are defined there."""
    defined = torch.stack([term.weights > 0 for term in result.terms.values()])
    return (torch.stack([term.values for term in result.terms.values()]) * defined).sum(0) / defined.sum(0)


def worst_errors(
    probes: Sequence[Probe], records: Sequence[ImageRecord], categories: Sequence[Category]
) -> dict[ImageRecord, np.ndarray]:
    """The images in which any probe errs, the worst first, each with the centre (x, y) of its worst error.

    A wrong verdict is worse than a wrong box. `categories` are what the records' classes index.
    """
    examples = []
    for probe in probes:
        progress = tqdm(records, desc="finding errors", unit="image", delay=2, leave=False)
        predictions = [probe.prediction(record, categories) for record in progress]
        names = [category.name for category in predictions[0].found.categories]
        judged = JudgedSplit(predictions, probe.rule, names)
        examples += [*worst_misses(judged), *worst_false_alarms(judged)]
    centres: dict[ImageRecord, np.ndarray] = {}
    for example in sorted(examples, key=lambda example: -example.weight):
        centres.setdefault(records[example.image], np.reshape(example.subject.corners, (2, 2)).mean(0))
    return centres


def spread_over_classes(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """The images, each class in turn, with those that have no boxes as the last class."""
    by_class = defaultdict(list)
    for record in records:
        by_class[(not len(record.classes), *record.classes[:1])].append(record)
    turns = zip_longest(*(by_class[key] for key in sorted(by_class)))
    return [record for record in chain.from_iterable(turns) if record is not None]


def named_images(dataset: Dataset, names: Sequence[str]) -> list[ImageRecord]:
    """The images by these names, from any split: paths inside the data set, or file names or stems."""
    records = list(chain.from_iterable(dataset.splits.values()))
    chosen = []
    for name in names:
        matches = [record for record in records if name in (record.name, record.path.name, record.path.stem)]
        if not matches:
            raise UserError(f"{name}: no such image in {dataset.root}")
        chosen += matches
    return chosen
