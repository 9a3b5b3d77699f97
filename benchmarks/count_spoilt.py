"""Count the labels that `benchmarks.spoil_labels` spoilt among those that `contreg evaluate` suspects most.

example:
  python -m benchmarks.count_spoilt --record output/spoilt.json --suspects output/checked/suspect_labels.csv
"""

import argparse
import csv
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from contreg_d2.evaluation.examples import MISSING
from contreg_d2.runtime.detections import box_overlaps

from .spoil_labels import KINDS, Spoilt


def points_at(suspect: dict[str, str], spoilt: Spoilt) -> bool:
    """Whether a row of suspect_labels.csv is the spoilt label itself, or calls its true place unlabelled."""
    box = np.array([[float(suspect[key]) for key in ("x0", "y0", "x1", "y1")]])
    itself, original = box_overlaps(box, np.array([spoilt.box, spoilt.original]))[0]
    same_place = (
        original >= 0.5 if suspect["problem"] == MISSING else spoilt.kind != "deleted" and itself > 0.99
    )
    return Path(suspect["image"]).name == spoilt.image and bool(same_place)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--record", type=Path, required=True, help="what was spoilt")
    parser.add_argument("--suspects", type=Path, required=True, help="a suspect_labels.csv")
    parser.add_argument("--top", type=int, default=50, help="how many suspects to look at (default 50)")
    args = parser.parse_args()

    spoilt = [Spoilt(**label) for label in json.loads(args.record.read_bytes())]
    with args.suspects.open(encoding="utf-8-sig") as stream:
        suspects = list(islice(csv.DictReader(stream), args.top))
    # A label counts once, however many rows point at it, and a row counts for one label.
    found = {next((i for i, label in enumerate(spoilt) if points_at(row, label)), None) for row in suspects}
    kinds, totals = Counter(spoilt[i].kind for i in found if i is not None), Counter(s.kind for s in spoilt)
    print(f"{kinds.total()} of the first {len(suspects)} suspects are spoilt labels.")
    print(", ".join(f"{kind}: {kinds[kind]} of {totals[kind]}" for kind in KINDS))


if __name__ == "__main__":
    main()
