"""Telling by their content which images show the same part."""

from pathlib import Path

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from contreg_d2.runtime.images import DEFAULT_MAX_PIXELS, read_image, to_uint8

_SIDE = 32


def signature(pixels: np.ndarray) -> np.ndarray:
    """A small uint8 array of fixed shape that stands for an image of any size and depth."""
    small = cv2.resize(to_uint8(pixels), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(small).mean(2).round().astype(np.uint8)


def file_signature(path: Path, max_pixels: int = DEFAULT_MAX_PIXELS) -> np.ndarray:
    """The `signature` of an image file."""
    return signature(read_image(path, max_pixels=max_pixels))


def find_alike(
    signatures: np.ndarray | list, known: np.ndarray | list, copies_only: bool = False
) -> np.ndarray:
    """For each signature, the index of one in `known` that shows the same part, or -1.

    With `copies_only`, it must be the same picture, which may have been saved again or resized.
    """
    if not len(signatures) or not len(known):
        return np.full(len(signatures), -1)
    likeness = _patterns(signatures) @ _patterns(known).T
    return np.where(likeness.max(1) > (0.95 if copies_only else 0.8), likeness.argmax(1), -1)


def group_alike(signatures: np.ndarray | list) -> np.ndarray:
    """A group number for each signature, from 0. Those that show the same part share one."""
    sets = DisjointSet(range(len(signatures)))
    if len(signatures):
        patterns = _patterns(signatures)
        for first, second in np.argwhere(patterns @ patterns.T > 0.8).tolist():
            sets.merge(first, second)
    return np.unique([sets[index] for index in range(len(signatures))], return_inverse=True)[1]


def _patterns(signatures: np.ndarray | list) -> np.ndarray:
    small = np.asarray(signatures, np.float32)
    detail = small - np.array([cv2.GaussianBlur(each, (0, 0), 1) for each in small])
    detail -= detail.mean(1, keepdims=True)
    detail -= detail.mean(2, keepdims=True)
    vectors = detail.reshape(len(small), -1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-3)
