"""Made-up spots, scratches and stains, which teach the probe what a defect of any kind tends to be."""

import cv2
import numpy as np

_DEFECTS = 4  # drawn on one image
_LEAST_CONTRAST = 8  # grey levels: a fainter change is no defect


def spoil(pixels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An H×W×C uint8 image with a few defects drawn on it, and H×W bools for where they are."""
    image, spoilt = pixels.astype(np.float32), np.zeros(pixels.shape[:2], bool)
    for _ in range(_DEFECTS):
        shape, blur = (_scratch if rng.random() < 0.35 else _spot)(np.zeros(spoilt.shape, np.uint8), rng)
        share, inside = cv2.GaussianBlur(shape / np.float32(255), (0, 0), blur)[:, :, None], shape > 127
        changed = (image + share * (_filling(image, rng) - image)).clip(0, 255)
        if inside.any() and np.abs(changed - image)[inside].mean() > _LEAST_CONTRAST:
            image, spoilt = changed, spoilt | inside
    return image.round().astype(np.uint8), spoilt


def _scratch(canvas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, 8).cumsum()
    points = np.column_stack([np.cos(angles), np.sin(angles)]).cumsum(0) * _log_uniform(20, 200, rng) / 8
    cv2.polylines(canvas, [_placed(points, canvas, rng)], False, [255], int(rng.integers(1, 4)), cv2.LINE_AA)
    return canvas, rng.uniform(0.4, 1)


def _spot(canvas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    radius, stretch = _log_uniform(3, 50, rng), rng.lognormal(0, 0.4)
    ring = radius * rng.lognormal(0, 0.2, 12) * np.exp(2j * np.pi * np.arange(12) / 12)
    ring = (ring.real * stretch + 1j * ring.imag / stretch) * np.exp(1j * rng.uniform(0, np.pi))
    cv2.fillPoly(canvas, [_placed(np.column_stack([ring.real, ring.imag]), canvas, rng)], [255], cv2.LINE_AA)
    return canvas, max(0.5, radius * rng.uniform(0.02, 0.2))


def _filling(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What shows inside a defect: the surface darker, brighter, from elsewhere and enlarged, or mottled."""
    (height, width), kind = image.shape[:2], rng.random()
    if kind < 0.5:
        return image * rng.uniform(0.15, 0.75)
    if kind < 0.7:
        return image * rng.uniform(1.2, 1.6) + rng.uniform(0, 40)
    if kind < 0.85:
        moved = np.roll(image, rng.integers(0, (height, width)), (0, 1)).transpose(1, 0, 2)
        return np.atleast_3d(cv2.resize(moved[: width // 2, : height // 2], (width, height)))
    grain = rng.uniform(1, 4)
    noise = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), grain)
    return image * (1 + noise[:, :, None] * grain * rng.uniform(0.4, 1.2))


def _placed(points: np.ndarray, canvas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (points - points.mean(0) + rng.uniform(0, canvas.shape[::-1])).astype(np.int32)


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()
