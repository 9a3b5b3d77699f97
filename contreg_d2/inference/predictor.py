"""A trained model, ready for new images."""

from pathlib import Path

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector, build_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.images import to_uint8

from .onnx_model import OnnxModel
from .pipeline import Pipeline


class Predictor:
    """Runs a checkpoint or an exported .onnx file, resizing or tiling as in training.

    Attributes:
        categories: the classes, with the user's ids and names.
        threshold: the confidence of the best F1 on validation.
        recall_threshold: the confidence that gave TEST.TARGET_RECALL on validation.
    """

    def __init__(self, weights: str | Path, *, device: str = "auto") -> None:
        path = Path(weights)
        self.model: ContinuityDetector | OnnxModel
        if path.suffix.lower() == ".onnx":
            self.model = OnnxModel(path, device)
            checkpoint = self.model.checkpoint
        else:
            checkpoint = load_checkpoint(path)
            checkpoint.cfg.MODEL.DEVICE = device
            self.model = restore_model(checkpoint, path)
        self.categories = checkpoint.categories
        self.threshold, self.recall_threshold = checkpoint.threshold, checkpoint.recall_threshold
        self.rule, self.frames, self.cfg = checkpoint.default_rule, checkpoint.frames, checkpoint.cfg
        self.pipeline = Pipeline.from_config(checkpoint.cfg, checkpoint.categories)

    def read(self, path: str | Path) -> np.ndarray:
        """An image file as H×W×C uint8, by the model's intensity rule."""
        return self.pipeline.read(Path(path))

    def __call__(self, image: str | Path | np.ndarray, threshold: float | None = None) -> Detections:
        """The defects in a file, or in a grey or RGB array of the camera's own bit depth."""
        threshold = self.threshold if threshold is None else threshold
        if threshold is None:
            raise UserError("this checkpoint was saved before its first validation: give a threshold")
        is_array = isinstance(image, np.ndarray)
        pixels = to_uint8(image, self.pipeline.intensity_range) if is_array else self.read(image)  # type: ignore[arg-type]
        [(_, found)] = self.pipeline.detect(self.model, [(None, pixels)])
        return found.above(threshold)


def restore_model(checkpoint: Checkpoint, origin: Path) -> ContinuityDetector:
    """The checkpoint's model in evaluation mode, with its regulariser if that was saved."""
    cfg = checkpoint.cfg.clone()
    if not checkpoint.regularizer:
        cfg.MODEL.CONTINUITY.METHOD = "none"
    model = build_model(cfg, pretrained=False)
    try:
        model.detector.load_state_dict(checkpoint.detector)
        if model.regularizer is not None:
            model.regularizer.load_state_dict(checkpoint.regularizer)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{origin}: the weights do not fit the configured model: {cause}") from error
    return model.eval()
