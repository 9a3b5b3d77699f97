"""The runtime's pipeline, set up from a config and able to run PyTorch models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances

from contreg_d2.modeling import ContinuityDetector, Detector
from contreg_d2.runtime import pipeline
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.images import DEFAULT_MAX_PIXELS
from contreg_d2.runtime.network import CandidateNetwork, Network, View
from contreg_d2.runtime.pipeline import Key
from contreg_d2.runtime.selection import Cap, Found

Model = Callable[[list[dict[str, Any]]], list[dict[str, Instances]]]


class Pipeline(pipeline.Pipeline):
    """`runtime.pipeline.Pipeline`, for any model with Detectron2's interface too."""

    @classmethod
    def from_config(cls, cfg: CfgNode, categories: Sequence[Category]) -> "Pipeline":
        """The pipeline of a config that is resolved against its data."""
        return cls(
            categories=categories,
            size=cfg.INPUT.SIZE,
            tiled=cfg.INPUT.TILING.MODE == "on",
            overlap=cfg.INPUT.TILING.OVERLAP,
            scale=cfg.INPUT.TILING.SCALE,
            window=cfg.INPUT.TILING.WINDOW,
            intensity_range=tuple(cfg.INPUT.INTENSITY_RANGE) or None,
            max_pixels=cfg.DATASETS.MAX_PIXELS or DEFAULT_MAX_PIXELS,
            bgr=cfg.INPUT.FORMAT == "BGR",
            batch_size=cfg.TEST.IMS_PER_BATCH,
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
        )

    def detect(
        self, network: Network | Model, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Each key with the detections of its H×W×C uint8 image, in order. A model must be in eval mode."""
        return super().detect(network if isinstance(network, Network) else _as_network(network), images)


def gives_candidates(kind: type) -> bool:
    """Whether detectors of this class leave it to others to select among their candidates."""
    return issubclass(kind, Detector) and kind.forward is Detector.forward


def _as_network(model: Model) -> Network:
    bare: Any = model.detector if isinstance(model, ContinuityDetector) else model
    return _Candidates(bare) if gives_candidates(type(bare)) else _Instances(bare)


class _Candidates(CandidateNetwork):
    """Takes the same steps around the network as its ONNX export does."""

    def __init__(self, detector: Detector) -> None:
        rule = detector.suppression
        super().__init__(detector.input_spec.size, **(asdict(rule) if rule else {}))
        self._detector = detector

    @torch.no_grad()
    def candidates(self, images: np.ndarray, sizes: np.ndarray) -> Sequence[np.ndarray]:
        pixels, sides = (torch.from_numpy(a).to(self._detector.pixel_mean.device) for a in (images, sizes))
        inputs = self._detector.normalise(pixels, sides).contiguous(memory_format=torch.channels_last)
        return [output.float().cpu().numpy() for output in self._detector.candidates(inputs, sides)]


class _Instances(Network):
    """A model that selects its own detections."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @torch.no_grad()
    def find(self, views: Sequence[View], cap: Cap) -> list[Found]:
        inputs = [{"image": torch.from_numpy(v.planes), "height": v.height, "width": v.width} for v in views]
        results = []
        for output in self._model(inputs):
            instances = output["instances"].to("cpu")
            fields = (instances.pred_boxes.tensor.float(), instances.scores.float(), instances.pred_classes)
            found = Found(*(field.numpy() for field in fields))
            results.append(found.take(np.argsort(-found.scores, kind="stable")[: cap.of(found.scores)]))
        return results
