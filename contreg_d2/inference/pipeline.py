"""Running PyTorch models in the runtime's pipeline, from a config or a checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances

from contreg_d2.config.stored import dump_config
from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector, Detector, build_model
from contreg_d2.modeling.devices import resolve_device
from contreg_d2.runs.checkpoint import Checkpoint
from contreg_d2.runtime import pipeline
from contreg_d2.runtime.detections import Cap, Category, Detections
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS
from contreg_d2.runtime.model_file import Description
from contreg_d2.runtime.outlines import LogitMap, Mask, pixel_box
from contreg_d2.runtime.pipeline import CandidateNetwork, Key, Network, View, in_window, require_numbers
from contreg_d2.schema.keys import detector_class
from contreg_d2.schema.values import with_values
from contreg_d2.surface.model import SurfaceModel

Model = Callable[[list[dict[str, Any]]], list[dict[str, Instances]]]

_OWN_CAP = 1000  # for each window, of a detector that selects its own detections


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
            mm_per_pixel=cfg.INPUT.MM_PER_PIXEL,
        )

    def detect(
        self, network: Network | Model, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Each key with the detections of its H×W×C uint8 image, in order. A model must be in eval mode."""
        return super().detect(network if isinstance(network, Network) else _as_network(network), images)


def description_of(
    checkpoint: Checkpoint, origin: Path = Path("the model"), device: str = "cpu"
) -> Description:
    """All of a checkpoint but its detector and training state. A surface model is put on `device`."""
    surface = None
    if checkpoint.surface:
        network = SurfaceModel.restored(checkpoint.cfg, checkpoint.surface, origin).to(resolve_device(device))
        surface = network.as_surface(checkpoint.cfg, checkpoint.tails)
    return Description(
        Pipeline.from_config(checkpoint.cfg, checkpoint.categories),
        checkpoint.threshold,
        checkpoint.recall_threshold,
        checkpoint.rule,
        checkpoint.frames,
        dump_config(checkpoint.cfg),
        surface,
    )


def restore_model(checkpoint: Checkpoint, origin: Path) -> ContinuityDetector:
    """The checkpoint's model in evaluation mode, with its regulariser if that was saved.

    `origin` is the file to name in an error.
    """
    # Detectron2's detectors drop scores that are not numbers, and so would pass every part.
    if bad := next((name for name, values in checkpoint.detector.items() if values.isnan().any()), None):
        raise UserError(f"{origin}: damaged: the weights {bad} are not numbers")
    changes = {} if checkpoint.regularizer else {"MODEL.CONTINUITY.METHOD": "none"}
    model = build_model(with_values(checkpoint.cfg, changes), pretrained=False)
    try:
        model.detector.load_state_dict(checkpoint.detector)
        if model.regularizer is not None:
            model.regularizer.load_state_dict(checkpoint.regularizer)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{origin}: the weights do not fit the configured model: {cause}") from error
    return model.eval()


def restore_for_prediction(checkpoint: Checkpoint, origin: Path, device: str) -> ContinuityDetector:
    """`restore_model` on `device`, such that only the pipeline caps its detections."""
    cfg = checkpoint.cfg
    changes: dict[str, Any] = {"MODEL.DEVICE": device}
    if not _gives_candidates(detector_class(cfg)):
        changes["TEST.DETECTIONS_PER_IMAGE"] = max(_OWN_CAP, cfg.TEST.DETECTIONS_PER_IMAGE)
    return restore_model(replace(checkpoint, cfg=with_values(cfg, changes)), origin)


def _gives_candidates(kind: type) -> bool:
    """Whether detectors of this class leave it to others to select among their candidates."""
    return issubclass(kind, Detector) and kind.forward is Detector.forward


def _as_network(model: Model) -> Network:
    bare: Any = model.detector if isinstance(model, ContinuityDetector) else model
    return _Candidates(bare) if _gives_candidates(type(bare)) else _Instances(bare)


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
    def find(self, views: Sequence[View], cap: Cap) -> list[Detections]:
        inputs = [{"image": torch.from_numpy(v.planes), "height": v.height, "width": v.width} for v in views]
        model: Any = self._model
        results = []
        # Mask R-CNN would paste each of its masks into an array of the window's size.
        unpasted = isinstance(model, GeneralizedRCNN) and type(model).forward is GeneralizedRCNN.forward
        if unpasted := unpasted and getattr(model.roi_heads, "mask_on", False):
            outputs = model.inference(inputs, do_postprocess=False)
        else:
            outputs = [output["instances"] for output in model(inputs)]
        for view, output in zip(views, outputs, strict=True):
            instances = output.to("cpu")
            fields = (instances.pred_boxes.tensor.float(), instances.scores.float(), instances.pred_classes)
            found = Detections(*(field.numpy() for field in fields))
            require_numbers(found.boxes, found.scores[:, None])
            if unpasted:
                found = _with_box_masks(found, instances.pred_masks[:, 0].float().numpy(), view)
            elif instances.has("pred_masks"):
                pairs = zip(instances.pred_masks.numpy(), map(pixel_box, found.boxes), strict=True)
                masks = [Mask.of_pixels(own[y0:y1, x0:x1], x0, y0) for own, (x0, y0, x1, y1) in pairs]
                found = replace(found, shapes=np.array(masks, object))
            results.append(found[np.argsort(-found.scores, kind="stable")[: cap.of(found.scores)]])
        return results


def _with_box_masks(found: Detections, chances: np.ndarray, view: View) -> Detections:
    """From the network's pixels to the window's, with N×h×w `chances` that each span their box."""
    found = in_window(replace(found, shapes=np.pad(chances, ((0, 0), (1, 1), (1, 1))) - 0.5), view)
    assert found.shapes is not None
    corners = found.boxes[:, 1::-1].astype(float)
    steps = chances.shape[1:] / (found.boxes[:, :1:-1] - corners)
    maps = map(LogitMap, found.shapes, repeat((view.height, view.width)), steps, 1 - corners * steps)
    return replace(found, shapes=np.array([*maps], object))
