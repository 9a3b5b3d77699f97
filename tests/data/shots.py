"""Made-up parts, and pictures of them that differ as a camera's do."""

import zlib

import cv2
import numpy as np


def texture(key, side=96, contrast=12):
    """A surface that is like that of no other key, as floats around 128."""
    noise = np.random.default_rng(zlib.crc32(repr(key).encode())).standard_normal((side, side), np.float32)
    pixels = cv2.GaussianBlur(noise, (0, 0), 1) + 2 * cv2.GaussianBlur(noise, (0, 0), 4)
    return 128 + contrast * pixels / pixels.std()


def shot(part, random, noise=2, shift=0.02, degrees=1):
    """`part` with another exposure and noise, moved by up to the share `shift` of its side, and rotated."""
    side = len(part)
    warp = cv2.getRotationMatrix2D((side / 2, side / 2), random.uniform(-degrees, degrees), 1)
    warp[:, 2] += side * random.uniform(-shift, shift, 2)
    moved = cv2.warpAffine(part.astype(np.float32), warp, (side, side), borderMode=cv2.BORDER_REFLECT)
    return (
        (moved * random.uniform(0.8, 1.2) + random.normal(0, noise, part.shape)).clip(0, 255).astype(np.uint8)
    )
