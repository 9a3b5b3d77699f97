"""A batch as one block of memory: one file descriptor from a worker, and one copy to a GPU."""

import pickle
from io import BytesIO
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
_Place = tuple[int, torch.dtype, tuple[int, ...]]  # first byte, type, shape


def pack(batch: Any) -> tuple[bytes, Tensor]:
    """The structure of `batch` without its tensors, and the bytes of all of those as one uint8 tensor."""
    structure = BytesIO()
    packer = _Packer(structure)
    packer.dump(batch)
    block = torch.empty(packer.size, dtype=torch.uint8)
    for start, tensor in packer.placed:
        _part(block, start, tensor.dtype, tensor.shape).copy_(tensor)
    return structure.getvalue(), block


def unpack(structure: bytes, block: Tensor) -> Any:
    """The batch that `pack` was given. Its tensors are views of `block`, on whichever device that is."""
    return _Unpacker(structure, block).load()


class _Packer(pickle.Pickler):
    def __init__(self, structure: BytesIO) -> None:
        super().__init__(structure)
        self.placed: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> _Place | None:
        if not isinstance(value, Tensor):
            return None
        start = self.size
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.placed.append((start, value))
        return start, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, structure: bytes, block: Tensor) -> None:
        super().__init__(BytesIO(structure))
        self._block = block

    def persistent_load(self, place: _Place) -> Tensor:
        return _part(self._block, *place)


def _part(block: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return block[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
