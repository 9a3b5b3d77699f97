"""Decoded training images, kept in a nameless file so that a tile costs a read and not a decode."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError

from .resizing import rescale

logger = logging.getLogger(__name__)

_MOST_OPTIONAL = 1000


class ImageCache:
    """Decoded images, indexed like `records`, shrunk to `longest_side` or, for tiling, by `scale`.

    `optional` images follow them in the index. Only the first thousand are kept, if there is room, and the
    others are decoded at each use.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        read: Callable[[Path], np.ndarray],
        longest_side: int | None,
        folder: Path,
        scale: float = 1.0,
        optional: Sequence[ImageRecord] = (),
    ) -> None:
        self._records, self._read = [*records, *optional], read
        self._longest_side, self._scale = longest_side, scale
        self._places: list[tuple[int, tuple[int, ...]]] = []
        folder.mkdir(parents=True, exist_ok=True)
        # The system removes it however the process ends.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        spare = shutil.disk_usage(folder).free // 2
        wanted = range(len(records) + min(len(optional), _MOST_OPTIONAL))
        for index in tqdm(wanted, desc="decoding", unit="image", delay=2, leave=False, disable=None):
            pixels = np.ascontiguousarray(self._decode(index))
            if self._file.tell() + pixels.nbytes > spare:
                problem = f"the decoded images would fill more than half of the free space in {folder}"
                if longest_side is None and index < len(records):
                    raise UserError(f"{problem}; set DATALOADER.CACHE_DIR to a folder on a larger disk")
                logger.warning(f"Training will be slower: {problem}, so some are decoded at each use.")
                break
            self._places.append((self._file.tell(), pixels.shape))
            self._file.write(pixels.data)
        self._file.flush()

    def __getitem__(self, index: int) -> np.ndarray:
        if index >= len(self._places):
            return self._decode(index)
        offset, shape = self._places[index]
        # A fresh mapping each time, so that the pages read do not pile up in this process.
        return np.memmap(self._file, np.uint8, "r", offset, shape)

    def _decode(self, index: int) -> np.ndarray:
        pixels = self._read(self._records[index].path)
        scale = self._longest_side / max(pixels.shape[:2]) if self._longest_side else self._scale
        return rescale(pixels, scale) if scale < 1 else pixels
