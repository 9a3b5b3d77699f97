"""How much the automatic split leaks, what grouping joins, and how long it takes.

A folder's own splits are ignored. For BSData and MagneticTile, known by their folders' names, the file names
tell the true parts. Elsewhere each image is taken for a part of its own. `--time` groups generated images.

examples:
  python -m benchmarks.grouping datasets/BSData datasets/MagneticTile datasets/NEU-DET datasets/SolarCells
  python -m benchmarks.grouping --time 100000
"""

import argparse
import resource
import time
from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.likeness import group_alike, signature
from contreg_d2.data.dataset.splits import deal
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.runtime.imaging.images import IMAGE_SUFFIXES, read_image

DRAWS = 200


def true_parts(folder: Path, names: list[str]) -> dict[str, object]:
    """By image name, the screw position, the run of serial numbers at most 150 apart, or the name itself."""
    fields = {name: Path(name).stem.split("_") for name in names}
    if folder.name == "BSData":
        return {name: tuple(own[2:4]) if own[0].isdigit() else name for name, own in fields.items()}
    if folder.name == "MagneticTile":
        numbers = np.unique([int(own[-1]) for own in fields.values()])
        starts = numbers[1:][np.diff(numbers) > 150]
        return {name: int(np.sum(starts <= int(own[-1]))) for name, own in fields.items()}
    return dict(zip(names, names, strict=True))


def leak(splits: dict[str, list[ImageRecord]], truth: dict[str, object], defective: bool) -> tuple[int, int]:
    """How many test images have their true part in train, and how many there are."""
    train, test = ([r for r in splits[split] if len(r.boxes) or not defective] for split in ("train", "test"))
    seen = {truth[record.name] for record in train}
    return sum(truth[record.name] in seen for record in test), len(test)


def measure(folder: Path) -> dict[str, object]:
    """One row of the table."""
    try:
        records = list(chain(*load_dataset(folder).splits.values()))
        parts = {record.name: record.part or record.name for record in records}
    except UserError:  # no boxes, and so no splits
        records, files = [], sorted(file for file in folder.rglob("*") if file.suffix in IMAGE_SUFFIXES)
        parts = dict(
            zip(
                map(str, files),
                map(str, group_alike([signature(read_image(file)) for file in files])),
                strict=True,
            )
        )
    truth, sizes = true_parts(folder, list(parts)), Counter(parts.values())
    pieces = len({(part, truth[name]) for name, part in parts.items()})
    row = {"data": folder.name, "images": len(parts), "parts by name": len(set(truth.values()))}
    row |= {"found": len(sizes), "largest": max(sizes.values()), "joins across names": pieces - len(sizes)}
    if len(set(truth.values())) == len(truth):
        return row
    # Other names for the same parts give other splits, which shows how much is luck.
    splits = deal(records)
    others = [deal(replace(r, part=f"{draw}/{parts[r.name]}") for r in records) for draw in range(DRAWS)]
    row["train:val:test"] = ":".join(str(len(own)) for own in splits.values())
    # A run of numbers may hold several tiles. Those with another kind of defect are no twins.
    twins: dict[str, object] = {name: (part, Path(name).parent) for name, part in truth.items()}
    for title, known, defective in (
        ("leaked", truth, False),
        ("defective", truth, True),
        ("twins", twins, True),
    ):
        shares = np.array([np.divide(*leak(other, known, defective)) for other in others])
        row[title] = "{} of {}".format(*leak(splits, known, defective))
        row[f"{title}, other names"] = (
            f"mean {shares.mean():.1%}, under a tenth in {np.mean(shares < 0.1):.0%}"
        )
    return row


def surface(seed: int) -> np.ndarray:
    """96 × 96 floats around 0."""
    noise = np.random.default_rng(seed).standard_normal((96, 96), np.float32)
    return 35 * (cv2.GaussianBlur(noise, (0, 0), 1) + 2 * cv2.GaussianBlur(noise, (0, 0), 4))


def time_grouping(count: int) -> dict[str, object]:
    """A twentieth shows one part, a tenth parts in one fixture, a tenth parts shot four times."""
    random, truth, signatures, start = np.random.default_rng(0), [], [], time.process_time()
    for index in range(count):
        share = index / count
        truth.append(0 if share < 0.05 else index // 4 * 4 if 0.15 <= share < 0.25 else index)
        pixels = surface(truth[-1])
        if 0.05 <= share < 0.15:
            pixels = np.where(np.pad(np.ones((56, 56), bool), 20), pixels, 2 * surface(count))
        pixels = np.roll(128 + pixels, random.integers(-1, 2, 2), (0, 1)) * random.uniform(0.8, 1.2)
        signatures.append(
            signature((pixels + random.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8))
        )
    made = time.process_time()
    groups = group_alike(signatures, pairwise(range(count))).tolist()
    pieces = len(set(zip(groups, truth, strict=True)))
    return {
        "images": count,
        "true parts": len(set(truth)),
        "false joins": pieces - len(set(groups)),
        "missed joins": pieces - len(set(truth)),
        "CPU s, images and signatures": round(made - start),
        "CPU s, grouping": round(time.process_time() - made),
        "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--time", type=int, metavar="IMAGES")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    rows = [*map(measure, args.folders), *([time_grouping(args.time)] if args.time else [])]
    print(tabulate(rows, headers="keys", tablefmt="github"))
