"""An exported .onnx file on a named device, and the metadata that exporting gives it."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from contreg_d2.errors import UserError
from contreg_d2.runtime.description import Description
from contreg_d2.runtime.onnx_network import OnnxNetwork, Provider, import_extra, start_session

# Running an ONNX file must not load PyTorch, so what needs it is imported where it is used.
if TYPE_CHECKING:
    from contreg_d2.modeling.ops.selection import Suppression
    from contreg_d2.runs.checkpoint import Checkpoint


def description_of(checkpoint: "Checkpoint") -> Description:
    """All of a checkpoint but its weights and training state."""
    from contreg_d2.config.stored import dump_config

    from .pipeline import Pipeline

    return Description(
        Pipeline.from_config(checkpoint.cfg, checkpoint.categories),
        checkpoint.threshold,
        checkpoint.recall_threshold,
        checkpoint.rule,
        checkpoint.frames,
        dump_config(checkpoint.cfg),
    )


def describe(checkpoint: "Checkpoint", suppression: "Suppression | None") -> dict[str, str]:
    """The file's metadata, each value in JSON: all that a program needs around the graph."""
    return description_of(checkpoint).to_metadata(asdict(suppression) if suppression else None)


def open_session(model: Path | bytes, device: str = "cpu") -> Any:
    """An onnxruntime session on `device`: auto, cpu, cuda or cuda:N."""
    return start_session(model, _providers(device), _threads(), optional=device == "auto")


class OnnxModel(OnnxNetwork):
    """The graph in the file `path`, on `device`."""

    def __init__(self, path: Path, device: str) -> None:
        super().__init__(path, _providers(device), _threads(), optional=device == "auto")


def _providers(device: str) -> list[Provider]:
    available = import_extra("onnxruntime").get_available_providers()
    gpu = device != "cpu" and "CUDAExecutionProvider" in available
    if device.startswith("cuda") and not gpu:
        raise UserError(f"the device {device} was asked for, but this onnxruntime has no CUDA support")
    return [("CUDAExecutionProvider", {"device_id": device.partition(":")[2] or "0"})] if gpu else []


def _threads() -> int:
    """As many as PyTorch was told to use, in a program that has it."""
    return sys.modules["torch"].get_num_threads() if sys.modules.get("torch") else 0
