"""How often the frame check flags real images, and how often it catches spoilt copies of them.

Each folder holds .jpg images anywhere below it, and splits/train.txt and splits/SPLIT.txt, which name images
without their extension. Or it holds the folders train and SPLIT. No model is needed.

example:
  python -m benchmarks.frame_check datasets/NEU-DET datasets/BSData datasets/MagneticTile
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from contreg_d2.runtime.imaging.frames import check_frame, summarise_frames
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES, read_image


def blurred(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Under a Gaussian of `sigma` pixels."""
    return cv2.GaussianBlur(pixels, (0, 0), sigma).reshape(pixels.shape)


def noisy(pixels: np.ndarray) -> np.ndarray:
    """With sensor noise of two levels."""
    return pixels + 2 * np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32)


def lost(pixels: np.ndarray, share: float, level: int) -> np.ndarray:
    """With the last `share` of the rows at `level`."""
    return np.where(np.arange(len(pixels))[:, None, None] < (1 - share) * len(pixels), pixels, level)


VERSIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "as it is": lambda p: p,
    "black": lambda p: p * 0,
    "white": lambda p: p * 0 + 255,
    "even grey": lambda p: p * 0 + p.mean(),
    "even grey, with noise": lambda p: noisy(p * 0 + p.mean()),
    "exposure × 0.8, a fair drift": lambda p: p * 0.8,
    "exposure × 0.1": lambda p: p * 0.1,
    "exposure × 0.25": lambda p: p * 0.25,
    "exposure × 4": lambda p: p * 4,
    "exposure × 8": lambda p: p * 8,
    "blur of 2 px": lambda p: blurred(p, 2),
    "blur of 4 px": lambda p: blurred(p, 4),
    "blur of 4 px, with noise": lambda p: noisy(blurred(p, 4)),
    "blur of 8 px": lambda p: blurred(p, 8),
    "half lost, grey": lambda p: lost(p, 0.5, 128),
    "half lost, black": lambda p: lost(p, 0.5, 0),
    "quarter lost, black": lambda p: lost(p, 0.25, 0),
    "last 3 rows lost": lambda p: lost(p, 3 / len(p), 0),
    "last 3 columns lost": lambda p: lost(p.swapaxes(0, 1), 3 / p.shape[1], 0).swapaxes(0, 1),
    "turned grey": lambda p: p.mean(2, keepdims=True),
    "red and blue swapped": lambda p: p[:, :, ::-1],
}


def split_images(folder: Path, split: str) -> list[Path]:
    """The images that the split's list names, or that lie in its folder."""
    if (folder / split).is_dir():
        return [path for path in sorted((folder / split).rglob("*")) if path.suffix in IMAGE_SUFFIXES]
    names = {Path(name).name for name in (folder / "splits" / f"{split}.txt").read_text().split()}
    return [path for path in sorted(folder.rglob("*.jpg")) if path.stem in names]


def flagged(folder: Path, split: str, every: int) -> tuple[int, np.ndarray]:
    """The number of images, and for each version the percentage flagged with the summary and without."""
    summary, paths = summarise_frames(split_images(folder, "train")), split_images(folder, split)[::every]
    counts = np.zeros((len(VERSIONS), 2))
    for path in paths:
        pixels = read_image(path).astype(np.float32)
        for row, spoil in zip(counts, VERSIONS.values(), strict=True):
            frame = spoil(pixels).round().clip(0, 255).astype(np.uint8)
            row += [bool(check_frame(frame, summary)), bool(check_frame(frame, None))]
    return len(paths), 100 * counts / len(paths)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth image")
    args = parser.parse_args()
    results = {folder.name: flagged(folder, args.split, args.every) for folder in args.folders}
    rows = [
        [version, *("{:.1f} ({:.1f})".format(*shares[row]) for _, shares in results.values())]
        for row, version in enumerate(VERSIONS)
    ]
    print("Per cent flagged, and in brackets for a model without a summary of its training images.\n")
    print(tabulate(rows, ["", *(f"{name}, {count}" for name, (count, _) in results.items())], "github"))


if __name__ == "__main__":
    main()
