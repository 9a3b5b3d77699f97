"""A generated data set of brushed metal with scratches, pits and stains, for the demo and for tests."""

from pathlib import Path

import cv2
import numpy as np

from contreg_d2.data.formats.shapes import painted
from contreg_d2.data.records import SPLITS, Category, ImageRecord, to_coco
from contreg_d2.files import write_json

CATEGORIES = [Category(1, "scratch"), Category(2, "pit"), Category(3, "stain")]


def write_surface_dataset(
    root: Path,
    counts: tuple[int, int, int] = (240, 60, 100),
    size: int = 96,
    seed: int = 0,
    defect_sides: tuple[int, int] = (14, 36),
    thin: bool = False,
    shapes: bool = False,
) -> None:
    """Write a COCO folder of square grey images with 0 to 3 defects, `counts` for train, val and test.

    Args:
        size: the images' side in pixels.
        defect_sides: the range of the boxes' sides in pixels.
        thin: draw upright and level scratches 2 to 4 px wide, of these lengths, and pits of 4 to 6 px.
        shapes: write each defect's outline too.
    """
    categories, draw = (CATEGORIES[:2], _add_thin_defect) if thin else (CATEGORIES, _add_defect)
    for split_index, (split, count) in enumerate(zip(SPLITS, counts, strict=True)):
        (root / "images" / split).mkdir(parents=True, exist_ok=True)
        records = []
        for index in range(count):
            rng = np.random.default_rng([seed, split_index, index])
            pixels = _surface(size, rng)
            classes = rng.integers(len(categories), size=rng.choice(4, p=[0.1, 0.4, 0.3, 0.2]))
            boxes, outlines = np.empty((len(classes), 4)), []
            for box, label in zip(boxes, classes, strict=True):
                before = pixels.copy()
                box[:] = draw(pixels, label, defect_sides, rng)
                change = abs(pixels - before)
                least = change.max() / 2 if categories[label].name == "scratch" else 0  # its edges fade
                outlines.append(list(painted(change > least, "").outline))
            name = f"images/{split}/{split}_{index:04}.png"
            (root / name).write_bytes(cv2.imencode(".png", pixels.clip(0, 255).astype(np.uint8))[1].tobytes())
            crowd = np.zeros(len(classes), bool)
            records.append(
                ImageRecord(index + 1, root / name, name, size, size, boxes, classes, crowd, outlines)
            )
        write_json(root / "annotations" / f"instances_{split}.json", to_coco(records, categories, shapes))


def _surface(size: int, rng: np.random.Generator) -> np.ndarray:
    def noise(across: float, down: float) -> np.ndarray:
        blurred = cv2.GaussianBlur(rng.standard_normal((size, size), np.float32), (0, 0), across, sigmaY=down)
        return blurred / blurred.std()

    return rng.uniform(105, 150) + 7 * noise(8, 0.6) + 4 * noise(14, 14) + 3 * noise(0.4, 0.4)


def _add_defect(
    pixels: np.ndarray, label: int, sides: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Draw one defect in place and return its corners."""
    width, height = rng.integers(*sides, 2, endpoint=True).tolist()
    x, y = rng.integers(0, [len(pixels) - width, len(pixels) - height], endpoint=True).tolist()
    u, v = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    radius, strength = np.hypot(u, v), rng.uniform(30, 55)
    blob = ((1 - radius) * 6).clip(0, 1)
    if CATEGORIES[label].name == "scratch":
        off_line = (
            (rng.choice([-1, 1]) * u - v + rng.uniform(-0.3, 0.3) * (1 - u**2)) * min(width, height) / 2
        )
        mark = 1.3 * np.exp(-((off_line / 1.5) ** 2))
    elif CATEGORIES[label].name == "pit":
        mark = blob * (0.5 * v - 1)
    else:
        mark = blob * (0.5 + 0.35 * rng.standard_normal(blob.shape))
    pixels[y : y + height, x : x + width] += strength * mark
    return np.array([x, y, x + width, y + height], float)


def _add_thin_defect(
    pixels: np.ndarray, label: int, lengths: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    is_line = CATEGORIES[label].name == "scratch"
    sides = [rng.integers(*span, endpoint=True) for span in (((2, 4), lengths) if is_line else ((4, 6),) * 2)]
    width, height = rng.permutation(sides).tolist()
    x, y = rng.integers(0, [len(pixels) - width, len(pixels) - height], endpoint=True).tolist()
    pixels[y : y + height, x : x + width] += rng.uniform(40, 70) * (1 if is_line else -1)
    return np.array([x, y, x + width, y + height], float)
