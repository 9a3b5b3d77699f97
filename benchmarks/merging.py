"""The time that merging tiles takes, for ten times as many defects on a larger image or on the same one.

example:
  python -m benchmarks.merging
"""

import timeit
from functools import partial

import numpy as np
from tabulate import tabulate

from contreg_d2.runtime.detections import Cap, Detections, merge_tiles
from contreg_d2.runtime.pipeline import tile_grid


def seconds(defects: int, side: int) -> float:
    """To merge what tiles of 256 px see of defects of 8 to 30 px, on a square image of `side` pixels."""
    random = np.random.default_rng(0)
    starts = random.uniform(0, side - 30, (defects, 2))
    true = np.hstack([starts, starts + random.uniform(8, 30, starts.shape)])
    seen = []
    for tile in tile_grid(side, side, 256, 0.2):
        parts = true.clip(tile[:2] * 2, tile[2:] * 2)
        seen += [(part, tile) for part in parts[(parts[:, 2:] > parts[:, :2]).all(1)]]
    boxes, tiles = map(np.array, zip(*seen, strict=True))
    scores, labels = random.uniform(0.5, 1, len(boxes)), np.zeros(len(boxes), int)
    merge = partial(merge_tiles, Detections(boxes, scores, labels), tiles, (side, side), Cap(defects))
    return min(timeit.repeat(merge, number=1, repeat=5))


def main() -> None:
    """Print the table."""
    rows = []
    for defects, side in [(200, 2000), (2000, 6325)]:
        for larger in (round(side * 10**0.5), side):
            before, after = seconds(defects, side), seconds(10 * defects, larger)
            rows.append([defects, side, before, 10 * defects, larger, after, after / before])
    print(tabulate(rows, [*["Defects", "Side, px", "Seconds"] * 2, "Ratio"], "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
