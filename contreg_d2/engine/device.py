"""The device that a run trains on."""

import logging
import shutil
import subprocess

import torch

from contreg_d2.modeling.build import resolve_device

logger = logging.getLogger(__name__)


def training_device(name: str) -> torch.device:
    """The device of MODEL.DEVICE, made the current one. Warns if `auto` has to leave a GPU unused."""
    device = resolve_device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or pinning memory would occupy the first GPU too
    if name == "auto" and device.type == "cpu" and not torch.backends.cuda.is_built() and _has_gpu():
        logger.warning(
            "This machine has a GPU, but this build of PyTorch has no CUDA, so the run is on the CPU. "
            "For the CUDA build, run `make env CUDA=12.9`, with the CUDA version that nvidia-smi shows."
        )
    return device


def _has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")
