"""The frame check: whether an image is fit to be judged, by a summary of the training images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .decoding import read_header
from .images import DEFAULT_MAX_PIXELS


@dataclass(frozen=True)
class FrameSummary:
    """What the training images were like."""

    pixels: tuple[float, float]

    def to_json(self) -> dict[str, Any]:
        """The summary in plain values."""
        return asdict(self)

    @classmethod
    def from_json(cls, content: Any) -> "FrameSummary":
        """The summary that `to_json` gave."""
        return cls(**content)


def summarise_frames(
    paths: Sequence[Path],
    intensity_range: tuple[float, float] | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> FrameSummary:
    """The summary of these image files."""
    counts = [read_header(path, max_pixels).pixels for path in paths]
    return FrameSummary((min(counts), max(counts)))


def check_frame(pixels: np.ndarray, summary: FrameSummary | None) -> str:
    """Why the image cannot be judged, or ""."""
    return "the image is blank" if pixels.min() == pixels.max() else ""
