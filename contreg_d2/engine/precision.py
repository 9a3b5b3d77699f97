"""Mixed precision: where it is faster, and in which 16-bit type."""

from functools import cache
from pathlib import Path

import torch
from detectron2.utils import comm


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
