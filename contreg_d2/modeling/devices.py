"""The device that a model runs on, and the precision that is fastest there."""

import logging
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch
from detectron2.utils import comm

from contreg_d2.errors import UserError

logger = logging.getLogger(__name__)


class SharedDevice(UserError):
    """Several processes of one run were given the same GPU."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"MODEL.DEVICE {name} would put every process on one GPU. Set it to cuda, which gives each its "
            "own, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )


def resolve_device(name: str) -> torch.device:
    """The device for a value of MODEL.DEVICE: `auto` is a GPU if there is one."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"the device {name} was asked for, but PyTorch finds no CUDA device")
    if ":" in name and int(name.partition(":")[2]) >= (count := torch.cuda.device_count()):
        raise UserError(f"the device {name} was asked for, but the last GPU is cuda:{count - 1}")
    return torch.device(name)


def training_device(name: str) -> torch.device:
    """The device of MODEL.DEVICE, made the current one. Warns if `auto` has to leave a GPU unused."""
    places = comm.all_gather((platform.node(), name))
    if shared := [place[1] for place in places if ":" in place[1] and places.count(place) > 1]:
        raise SharedDevice(shared[0])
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


def mixed_precision_pays(device: torch.device) -> bool:
    """Whether 16 bits are faster than 32 on `device`: on a GPU, and on a CPU with bfloat16 instructions."""
    return device.type == "cuda" or _cpu_has_bfloat16()


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type for `device`: bfloat16, or float16 on a GPU that could only emulate that."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def training_dtype(device: torch.device) -> torch.dtype:
    """`half_dtype`, agreed among the ranks: they can share gradients only if all or none scale them."""
    return torch.float16 if any(comm.all_gather(half_dtype(device) == torch.float16)) else torch.bfloat16


def scoring_autocast(device: torch.device, enabled: bool) -> torch.autocast:
    """A context for inference in mixed precision, if that is `enabled` and pays on `device`."""
    # Emulated, bfloat16 is several times slower, and a study's runs may land on any machine.
    return torch.autocast(device.type, half_dtype(device), enabled=enabled and mixed_precision_pays(device))


@cache
def _cpu_has_bfloat16() -> bool:
    # PyTorch's own check is private. Macs have neither this file nor these instructions.
    processors = Path("/proc/cpuinfo")
    return processors.exists() and b"avx512_bf16" in processors.read_bytes()
