"""How the time to read a data set grows with its size: `python -m benchmarks.reading [IMAGES ...]`.

The files are generated: 40 × 20 PNGs, each labelled one with two defects.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset

_BOXES = [(2, 2, 10, 10), (20, 4, 30, 16)]
_GOOD_FOR_EACH_LABELLED = 10


def _voc(stem: Path) -> None:
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><name>pit</name><bndbox>{box.format(*b)}</bndbox></object>" for b in _BOXES)
    stem.with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")


def _yolo(stem: Path) -> None:
    stem.with_suffix(".txt").write_text("0 0.15 0.3 0.2 0.4\n0 0.625 0.5 0.25 0.6\n")


def _labelme(stem: Path) -> None:
    shapes = [{"label": "pit", "shape_type": "rectangle", "points": [box[:2], box[2:]]} for box in _BOXES]
    stem.with_suffix(".json").write_text(json.dumps({"shapes": shapes}))


def _masks(stem: Path) -> None:
    mask = Image.new("L", (40, 20))
    for box in _BOXES:
        mask.paste(255, box)
    mask.save(f"{stem}_mask.png")


def _fill(folder: Path, count: int, label: Callable[[Path], None] | None = None) -> Path:
    folder.mkdir()
    random = np.random.default_rng(list(folder.name.encode()))
    for number in range(count):
        Image.fromarray(random.integers(0, 256, (20, 40), np.uint8)).save(folder / f"{number}.png")
        if label:
            label(folder / str(number))
    return folder


def _time(what: str, count: int, folder: Path, good: Path | str = "") -> None:
    start, processor = time.perf_counter(), time.process_time()
    fingerprint(load_dataset(folder, good=good))
    seconds, used = time.perf_counter() - start, time.process_time() - processor
    print(f"{what:8} {count:>8,} images {seconds:6.1f} s, processor {used:.1f} s", flush=True)


def main(counts: list[int]) -> None:
    """Time reading and fingerprinting each count of labelled images, and ten times as many good parts."""
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            for label in (_voc, _yolo, _labelme, _masks):
                name = label.__name__[1:]
                _time(name, count, _fill(Path(scratch, name), count, label))
            good = _fill(Path(scratch, "good"), _GOOD_FOR_EACH_LABELLED * count)
            _time("good", _GOOD_FOR_EACH_LABELLED * count, _fill(Path(scratch, "few"), 10, _voc), good)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [1_000, 10_000])
