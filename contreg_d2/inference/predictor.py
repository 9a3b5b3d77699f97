"""A trained model, ready for new images."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.runtime.backends import Provider, import_extra
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.imaging.decoding import BadImage
from contreg_d2.runtime.inspector import Inspector, Source, graph_file
from contreg_d2.runtime.model_file import OnnxNetwork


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
            # As many threads as PyTorch was told to use, in a program that has it.
            threads = sys.modules["torch"].get_num_threads() if sys.modules.get("torch") else 0
            network = OnnxNetwork(graph_file(path), _providers(device), threads, optional=device == "auto")
            self._adopt(path, network, network.description, check_frames)
            return
        # Only now: running an ONNX file must not load PyTorch.
        from contreg_d2.runs.checkpoint import load_checkpoint

        from .pipeline import description_of, restore_for_prediction

        checkpoint = load_checkpoint(path)
        self.seen = checkpoint.seen
        model = restore_for_prediction(checkpoint, path, device)
        self._adopt(path, model, description_of(checkpoint, path, device), check_frames)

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


def _providers(device: str) -> list[Provider]:
    available = import_extra("onnxruntime").get_available_providers()
    gpu = device != "cpu" and "CUDAExecutionProvider" in available
    if device.startswith("cuda") and not gpu:
        raise UserError(f"the device {device} was asked for, but this onnxruntime has no CUDA support")
    return [("CUDAExecutionProvider", {"device_id": device.partition(":")[2] or "0"})] if gpu else []
