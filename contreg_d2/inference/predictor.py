"""A trained model, ready for new images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.runtime.decoding import BadImage
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.inspector import Inspector, Source, graph_file

from .onnx_model import OnnxModel, description_of

# Running an ONNX file must not load PyTorch, so what needs it is imported where it is used.
if TYPE_CHECKING:
    from contreg_d2.modeling import ContinuityDetector
    from contreg_d2.runs.checkpoint import Checkpoint

_OWN_CAP = 1000  # for each window, of a detector that selects its own detections


class Predictor(Inspector):
    """An `Inspector` that runs checkpoints too, resizing or tiling as in training.

    Args:
        weights: a checkpoint, an exported .onnx file or a bundle's folder.
        device: auto, cpu, cuda or cuda:N.
        check_frames: False takes any image that can be decoded, even a blank one.
    """

    model: Any

    def __init__(self, weights: str | Path, *, device: str = "auto", check_frames: bool = True) -> None:
        path = Path(weights)
        self.seen: dict[str, np.ndarray] = {}  # as in `Checkpoint`
        if is_onnx(path):
            network = OnnxModel(graph_file(path), device)
            self._adopt(path, network, network.description, check_frames)
            return
        from contreg_d2.runs.checkpoint import load_checkpoint

        checkpoint = load_checkpoint(path)
        self.seen = checkpoint.seen
        model: Any = restore_model(_for_prediction(checkpoint, device), path)
        self._adopt(path, model, description_of(checkpoint), check_frames)

    def __call__(self, image: Source, threshold: float | None = None) -> Detections:
        """The defects that `judge` finds. An unreadable image raises `UserError`: it has not "no defects"."""
        verdict = self.judge(image, threshold)
        if verdict.reason and isinstance(image, str | os.PathLike):
            raise BadImage(Path(image), verdict.reason)
        if verdict.reason:
            raise UserError(f"the image cannot be judged: {verdict.reason}")
        return verdict.defects


def is_onnx(weights: Path) -> bool:
    """Whether `weights` names an ONNX file or a bundle, which need neither PyTorch nor a plug-in."""
    return weights.suffix.lower() == ".onnx" or (weights.is_dir() and graph_file(weights).exists())


def restore_model(checkpoint: "Checkpoint", origin: Path) -> "ContinuityDetector":
    """The checkpoint's model in evaluation mode, with its regulariser if that was saved.

    `origin` is the file to name in an error.
    """
    from contreg_d2.modeling import build_model
    from contreg_d2.schema.values import with_values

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


def _for_prediction(checkpoint: "Checkpoint", device: str) -> "Checkpoint":
    from contreg_d2.schema.keys import detector_class
    from contreg_d2.schema.values import with_values

    from .pipeline import gives_candidates

    cfg = checkpoint.cfg
    changes: dict[str, Any] = {"MODEL.DEVICE": device}
    if not gives_candidates(detector_class(cfg)):  # the pipeline then drops the weak ones beyond its own cap
        changes["TEST.DETECTIONS_PER_IMAGE"] = max(_OWN_CAP, cfg.TEST.DETECTIONS_PER_IMAGE)
    return replace(checkpoint, cfg=with_values(cfg, changes))
