"""A model, ready to judge images."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from contreg_d2.errors import UserError

from .acceptance import AcceptanceRule, Verdict
from .decoding import BadImage, read_header
from .description import Description
from .detections import Detections
from .network import Network
from .onnx_network import OnnxNetwork, Provider
from .pipeline import Frame, Key
from .selection import MIN_SCORE

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | np.ndarray | Image.Image

BUNDLE_MODEL, BUNDLE_RULE = "model.onnx", "rule.json"
_LEAST_ZOOM = 0.25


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

    def _adopt(self, path: Path, network: Network, stored: Description, check_frames: bool) -> None:
        self.path, self.model, self.pipeline, self.check_frames = path, network, stored.pipeline, check_frames
        self.categories, self.frames = list(stored.pipeline.categories), stored.frames
        self.threshold, self.recall_threshold = stored.threshold, stored.recall_threshold
        self.config_text, self._warned_of_size = stored.config_text, False
        self._rule = stored.rule
        if path.is_dir():
            try:
                self.rule = AcceptanceRule.from_json(json.loads((path / BUNDLE_RULE).read_bytes()))
            except (OSError, ValueError, RecursionError, UserError) as error:
                raise UserError(f"{path / BUNDLE_RULE}: {error}") from error

    @property
    def rule(self) -> AcceptanceRule | None:
        """The acceptance rule that was stored or assigned, or else `threshold` alone, or else none."""
        return self._rule or (None if self.threshold is None else AcceptanceRule(self.threshold))

    @rule.setter
    def rule(self, rule: AcceptanceRule) -> None:
        names = [category.name for category in self.categories]
        if unknown := sorted(set(rule.class_thresholds) - set(names)):
            raise UserError(f"the model has no class {unknown[0]!r}, only {', '.join(names)}")
        self._rule = rule

    def rule_at(self, threshold: float | None) -> AcceptanceRule:
        """The model's rule, with `threshold`, if given, in place of its thresholds and review band."""
        rule = self.rule
        if threshold is not None:
            return AcceptanceRule(threshold, {}, *((rule.min_size, rule.one_per_place) if rule else ()))
        if rule is None:
            raise UserError(
                f"{self.path} has no threshold, as it was saved before its first validation or found no "
                "defect there: train it for longer, or give a threshold"
            )
        return rule

    def judge(self, image: Source, threshold: float | None = None) -> Verdict:
        """The verdict on one image. One that is damaged or fails the frame check is `unreadable`.

        Args:
            image: a file, a Pillow image, or an H×W or H×W×3 RGB array of the camera's own bit depth.
            threshold: from 0 to 1, in place of the rule's.
        """
        rule, nothing = self.rule_at(threshold), Detections.none(self.categories)
        try:
            if isinstance(image, str | os.PathLike):
                pages = read_header(Path(image), self.pipeline.max_pixels).pages
                if pages > 1:
                    logger.warning(f"{image}: only the first of its {pages} pages is judged")
            pixels, fault = self.frame(image)
        except BadImage as error:
            return rule.judge(nothing, error.cause)
        if fault:
            return rule.judge(nothing, fault)
        [(_, found)] = self.detect([(None, pixels)], rule)
        return rule.judge(found)

    def read(self, path: str | Path) -> np.ndarray:
        """An image file as H×W×C uint8, by the model's intensity rule."""
        return self.pipeline.read(Path(path))

    def frame(self, image: Source, page: int = 0) -> Frame:
        """An image, or a page of a file, as the model takes it, with the result of the frame check."""
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)
            image = np.asarray(upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB"))
        if not isinstance(image, np.ndarray | str | os.PathLike):
            raise UserError(
                f"an image must be a path, a NumPy array or a Pillow image, not {type(image).__name__}"
            )
        frame = self.pipeline.frame(
            image if isinstance(image, np.ndarray) else Path(image), self.frames, page
        )
        zoom = self.pipeline.zoom(*frame.pixels.shape[:2])
        if zoom < _LEAST_ZOOM and not (self.frames or self.pipeline.tiled or self._warned_of_size):
            self._warned_of_size = True
            logger.warning(
                f"An image of {max(frame.pixels.shape):,} px is shrunk to {self.pipeline.size} px, where "
                "small defects vanish. This model does not record whether its training images were as large."
            )
        return frame if self.check_frames else frame._replace(fault="")

    def detect(
        self, images: Iterable[tuple[Key, np.ndarray]], rule: AcceptanceRule
    ) -> Iterator[tuple[Key, Detections]]:
        """As `Pipeline.detect`: weak detections too, and every one that has a say under `rule`."""
        lowest = rule.lowest_threshold
        if lowest <= MIN_SCORE:  # which asks for weak detections, not for every candidate
            lowest = self.threshold or np.inf
        return replace(self.pipeline, keep_above=lowest).detect(self.model, images)


def graph_file(model: Path) -> Path:
    """The .onnx file of a bundle's folder, or `model` itself."""
    return model / BUNDLE_MODEL if model.is_dir() else model
