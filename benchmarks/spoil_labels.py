"""Copy a data set with a share of one split's labels spoilt, and record which.

A third of the chosen labels get another class, a third a displaced or mis-sized box, a third are deleted.

example:
  python -m benchmarks.spoil_labels --data datasets/NEU-DET --output output/spoilt --record output/spoilt.json

Train on the copy and evaluate it with `--split train`; `benchmarks.count_spoilt` then marks the ranking.
"""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from pycocotools import mask

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import ImageRecord
from contreg_d2.files import write_json

from .copies import write_copy

KINDS = ("class", "box", "deleted")


@dataclass(frozen=True)
class Spoilt:
    """One spoilt label. Boxes are pixel corners; `box` is the original's where the label was deleted."""

    image: str  # the file's name, without its folder
    kind: str
    box: list[float]
    original: list[float]


def spoil(
    records: list[ImageRecord], classes: int, share: float, seed: int
) -> tuple[list[ImageRecord], list[Spoilt]]:
    """`records` with `share` (0 to 1) of their boxes spoilt, and what was done to each of those."""
    rng = np.random.default_rng(seed)
    labels = [(record, index) for record in records for index in range(len(record.boxes))]
    chosen = rng.permutation(len(labels))[: round(share * len(labels))]
    kinds = KINDS if classes > 1 else KINDS[1:]
    fates = {labels[place]: kinds[turn % len(kinds)] for turn, place in enumerate(chosen)}
    result, spoilt = [], []
    for record in records:
        boxes, names, kept = record.boxes.copy(), record.classes.copy(), np.ones(len(record.boxes), bool)
        for index, original in enumerate(record.boxes):
            if (kind := fates.get((record, index))) is None:
                continue
            if kind == "class":
                names[index] = (names[index] + rng.integers(1, classes)) % classes
            elif kind == "box":
                boxes[index] = _misplace(original, record.width, record.height, rng)
            else:
                kept[index] = False
            spoilt.append(Spoilt(record.path.name, kind, boxes[index].tolist(), original.tolist()))
        # Outlines are dropped, since they would still show the true places.
        result.append(
            replace(
                record,
                boxes=boxes[kept],
                classes=names[kept],
                crowd=record.crowd[kept],
                outlines=None,
                stated_areas=None,
            )
        )
    return result, spoilt


def _misplace(box: np.ndarray, width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """`box` shifted or resized until it is wrong by the scores' own standard: an IoU below 0.5."""
    centre, size = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
    while True:
        if rng.random() < 0.5:
            middle, sides = centre + size * rng.uniform(-0.8, 0.8, 2), size
        else:
            middle, sides = centre, size * 2.5 ** rng.uniform(-1, 1, 2)
        corners = np.concatenate([middle - sides / 2, middle + sides / 2])
        moved = corners.round().clip(0, [width, height, width, height])
        new_size = moved[2:] - moved[:2]
        if new_size.min() >= 1 and mask.iou([[*moved[:2], *new_size]], [[*box[:2], *size]], [0])[0, 0] < 0.5:
            return moved


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a labelled folder")
    parser.add_argument("--output", type=Path, required=True, help="a new folder, for the copy")
    parser.add_argument("--record", type=Path, required=True, help="a JSON file, for what was spoilt")
    parser.add_argument("--split", default="train", help="default train")
    parser.add_argument("--share", type=float, default=0.05, help="default 0.05")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    dataset = load_dataset(args.data)
    changed, spoilt = spoil(dataset.splits[args.split], len(dataset.categories), args.share, args.seed)
    write_copy(replace(dataset, splits=dataset.splits | {args.split: changed}), args.output)
    write_json(args.record, [asdict(label) for label in spoilt])
    print(f"Spoilt {len(spoilt)} labels of {args.split}")


if __name__ == "__main__":
    main()
