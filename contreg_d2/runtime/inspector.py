"""A model, ready to judge images."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from contreg_d2.errors import UserError

from .acceptance import AcceptanceRule, Observation, Verdict
from .backends import Provider
from .detections import MIN_SCORE, Detections
from .imaging.decoding import BadImage, decode_pages
from .model_file import Description, OnnxNetwork
from .pipeline import Frame, Key
from .upgrade import upgrade_rule

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | np.ndarray | Image.Image

BUNDLE_MODEL, BUNDLE_RULE = "model.onnx", "rule.json"
_LEAST_ZOOM = 0.25
_NO_PIXELS = np.empty((0, 0, 1), np.uint8)


class Inspector:
    """Judges images with an exported model, without PyTorch.

    Args:
        model: a .onnx file, or a bundle's folder.
        providers: onnxruntime's execution providers, in order of preference. The default is the CPU.
        threads: for the CPU. With 0, OMP_NUM_THREADS if that is set, and otherwise one for each core.
        check_frames: False judges any image that can be decoded, even a blank one.

    Attributes:
        categories: the classes, with the user's ids and names.
        threshold: the confidence of the best F1 on validation.
        recall_threshold: the confidence that gave TEST.TARGET_RECALL on validation.
        frames: the summary of the training images, if the model has one.
        surface: its surface model, if it has one.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        providers: Sequence[Provider] = (),
        threads: int = 0,
        check_frames: bool = True,
    ) -> None:
        network = OnnxNetwork(graph_file(Path(model)), providers, threads)
        self._adopt(Path(model), network, network.description, check_frames)

    @staticmethod
    def around(network: Any, stored: Description, path: Path = Path("the model")) -> "Inspector":
        """An inspector for a network in memory: anything that `stored.pipeline` can run."""
        inspector = object.__new__(Inspector)
        inspector._adopt(path, network, stored, check_frames=True)
        return inspector

    def _adopt(self, path: Path, network: Any, stored: Description, check_frames: bool) -> None:
        self.path, self.model, self.pipeline, self.check_frames = path, network, stored.pipeline, check_frames
        self.categories, self.frames = list(stored.pipeline.categories), stored.frames
        self.threshold, self.recall_threshold = stored.threshold, stored.recall_threshold
        self.config_text, self._warned_of_size = stored.config_text, False
        self._rule = self._stored_rule = stored.rule
        self.surface = stored.surface
        if path.is_dir():
            try:
                content = json.loads((path / BUNDLE_RULE).read_bytes())
                self.rule = AcceptanceRule.from_json(upgrade_rule(content), path)
            except (OSError, ValueError, RecursionError, UserError) as error:
                raise UserError(f"{path / BUNDLE_RULE}: {error}") from error

    @property
    def rule(self) -> AcceptanceRule | None:
        """The acceptance rule that was stored or assigned, or else `threshold` alone, or else none.

        It claims an escape rate only while it is the rule that was chosen for this network.
        """
        if self._rule is None:
            return None if self.threshold is None else AcceptanceRule(self.threshold)
        if not (self._stored_rule and self._rule.decides_like(self._stored_rule)):
            return self._rule.without_claim("it is not the one that was chosen for this model")
        if self._rule.claims and self._rule.basis != self._stored_rule.basis:
            return replace(self._rule, basis=self._stored_rule.basis)
        unchecked = not self.check_frames and self._rule.passes_below
        return self._rule.without_claim("the frame check is off") if unchecked else self._rule

    @rule.setter
    def rule(self, rule: AcceptanceRule) -> None:
        names = [category.name for category in self.categories]
        if unknown := sorted(set(rule.class_thresholds) - set(names)):
            raise UserError(f"the model has no class {unknown[0]!r}, only {', '.join(names)}")
        rule.limits.require_classes(names)
        if rule.joined and not self.surface:
            raise UserError("the rule has a limit on suspicion, but the model has no surface model")
        if self.surface and self.surface.alone and not rule.joined:
            raise UserError(
                "the model has no detector, so a rule without fail_suspicion would pass every part"
            )
        self._rule = rule

    def rule_at(self, threshold: float | None) -> AcceptanceRule:
        """The model's rule, with `threshold`, if given, in place of its thresholds and review band."""
        rule = self.rule
        if threshold is not None and self.surface and self.surface.alone:
            raise UserError(
                f"a threshold is for a detector, and {self.path} has none: see `contreg calibrate`"
            )
        if threshold is not None:
            plain: dict[str, Any] = {"class_thresholds": {}, "review_threshold": None, "basis": ""}
            return replace(rule, threshold=threshold, **plain) if rule else AcceptanceRule(threshold)
        if rule is None:
            raise UserError(
                f"{self.path} has no threshold, as it was saved before its first validation or found no "
                "defect there: train it for more steps, on more parts or with better labels"
            )
        return rule

    def judge(self, image: Source, threshold: float | None = None) -> Verdict:
        """The verdict on one image. One that is damaged or fails the frame check is `unreadable`.

        Args:
            image: a file, a Pillow image, or an H×W or H×W×3 RGB array of the camera's own bit depth.
            threshold: from 0 to 1, in place of the rule's.
        """
        rule = self.rule_at(threshold)
        return rule.judge(self.observe(image, rule))

    def observe(self, image: Source, rule: AcceptanceRule | None = None) -> Observation:
        """What the model sees in an image: all that `rule`, by default its own, needs for a verdict."""
        [seen] = self.observe_all([image], rule or self.rule)
        return seen

    def observe_all(self, images: Iterable[Source], rule: AcceptanceRule | None) -> Iterator[Observation]:
        """`observe` for many images, which share batches. Without a rule, the cap on detections is strict."""
        frames = ((number, frame) for number, image in enumerate(images) for frame in self.pages(image))
        for _, pages in groupby(self.observe_frames(frames, rule), lambda pair: pair[0]):
            first, *later = (seen for _, seen in pages)
            yield replace(first, later_pages=tuple(later))

    def observe_frames(
        self, frames: Iterable[tuple[Key, Frame]], rule: AcceptanceRule | None
    ) -> Iterator[tuple[Key, Observation]]:
        """Each key, in order, with what is seen in its frame. One with a fault never reaches the network."""
        kept_from = rule.kept_from if rule else np.inf
        # So low a score asks for weak detections, not for every candidate. But those that the rule
        # ignores must not crowd out one that counts.
        if rule and kept_from <= MIN_SCORE and not rule.ignores_some:
            kept_from = self.threshold or np.inf
        pipeline, nothing = replace(self.pipeline, keep_above=kept_from), Detections.none(self.categories)
        for faulty, run in groupby(frames, lambda pair: bool(pair[1].fault)):
            if faulty:
                yield from ((key, Observation(nothing, frame.fault)) for key, frame in run)
            else:
                look = self.surface.look if self.surface else lambda pixels: None
                looked = (((key, look(frame.pixels)), frame.pixels) for key, frame in run)
                for (key, surface), found in pipeline.detect(self.model, looked):
                    yield key, Observation(found, surface=surface)

    def read(self, path: str | Path) -> np.ndarray:
        """An image file as H×W×C uint8, by the model's intensity rule."""
        return self.pipeline.read(Path(path))

    def pages(self, image: Source) -> Iterator[Frame]:
        """An image, or each page of a file, as the model takes it, with the result of the frame check."""
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
            image = np.asarray(upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB"))
        if isinstance(image, np.ndarray):
            yield self._frame(image, is_file=False)
        elif isinstance(image, str | os.PathLike):
            window = self.pipeline.intensity_range
            if window and not (self.frames and self.frames.own_units):
                window = (
                    0,
                    np.inf,
                )  # the model may expect all 16 bits, so a file that states fewer is refused
            for page in decode_pages(Path(image), self.pipeline.max_pixels, window):
                yield Frame(_NO_PIXELS, page.cause) if isinstance(page, BadImage) else self._frame(page, True)
        else:
            raise UserError(
                f"an image must be a path, a NumPy array or a Pillow image, not {type(image).__name__}"
            )

    def _frame(self, raw: np.ndarray, is_file: bool) -> Frame:
        frame = self.pipeline.frame(raw, self.frames, is_file)
        zoom = self.pipeline.zoom(*frame.pixels.shape[:2])
        if zoom < _LEAST_ZOOM and not (self.frames or self.pipeline.tiled or self._warned_of_size):
            self._warned_of_size = True
            logger.warning(
                f"An image of {max(frame.pixels.shape):,} px is shrunk to {self.pipeline.size} px, where "
                "small defects vanish. This model does not record whether its training images were as large."
            )
        return frame if self.check_frames else frame._replace(fault="")


def graph_file(model: Path) -> Path:
    """The .onnx file of a bundle's folder, or `model` itself."""
    return model / BUNDLE_MODEL if model.is_dir() else model
