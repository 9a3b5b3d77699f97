"""A model's plain and quickest bundles, installed in a new venv and run on the test images of its own data.

It compares their verdicts with those of `contreg predict` on the checkpoint, and gives size, times and AP.
pip needs a package index.

example:
  OMP_NUM_THREADS=2 python -m benchmarks.bundle output/bsdata/model_best.pth
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tabulate import tabulate

from contreg_d2.commands import main as contreg
from contreg_d2.data.records import Category, ImageRecord, to_coco
from contreg_d2.evaluation.precision import average_precision
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runs.finished import read_coco
from contreg_d2.runtime import Inspector
from contreg_d2.scoring.labelled import config_for, load_splits

_STARTS = 7


def verdicts(folder: Path) -> list[tuple[str, str]]:
    """The verdict and the count of defects in each row of a verdicts.csv."""
    with (folder / "verdicts.csv").open(encoding="utf-8-sig", newline="") as stream:
        return [(row["verdict"], row["defects"]) for row in csv.DictReader(stream)]


def megabytes(folder: Path) -> float:
    """The size of all files below a folder."""
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def run_bundle(python: Path, bundle: Path, images: Path, output: Path) -> float:
    """The seconds that predict.py takes from start to exit, with its default pictures."""
    started = time.perf_counter()
    command: list[str | Path] = [python, "-E", bundle / "predict.py", "--input", images, "--output", output]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode not in (0, 3):
        sys.exit(result.stderr)
    return time.perf_counter() - started


def latencies(bundles: list[Path], records: list[ImageRecord]) -> np.ndarray:
    """For each bundle, the median milliseconds of `judge` on a decoded image. They take turns."""
    inspectors, seconds = [Inspector(bundle) for bundle in bundles], np.zeros((len(bundles), len(records)))
    for index, record in enumerate(records):
        pixels = inspectors[0].read(record.path)
        for own, inspector in zip(seconds, inspectors, strict=True):
            started = time.perf_counter()
            inspector.judge(pixels)
            own[index] = time.perf_counter() - started
    return 1000 * np.median(seconds, 1)


def scores(folder: Path, records: list[ImageRecord], categories: list[Category]) -> list[float | None]:
    """AP and AP50 of a predictions.json, whose images are `records` numbered from 1."""
    truth = to_coco([replace(record, id=number) for number, record in enumerate(records, 1)], categories)
    matched = read_coco(truth, json.loads((folder / "predictions.json").read_bytes())["annotations"])
    figures = average_precision(matched.matcher, matched.class_names)
    return [figures.AP, figures.AP50]


def measure(weights: Path, scratch: Path) -> list[list[object]]:
    """A row of the table for the checkpoint, and for each bundle that could be exported."""
    cfg = load_checkpoint(weights).cfg
    dataset = load_splits(config_for(cfg, None, ()), cfg, weights)
    records = dataset.splits["test"]
    (images := scratch / "images").mkdir()
    for index, record in enumerate(records):
        (images / f"{index:06}{record.path.suffix}").symlink_to(record.path.resolve())
    contreg(["predict", "--weights", str(weights), "--input", str(images), "--output", str(scratch / "own")])
    bundles = [
        scratch / name
        for name, flags in {"plain": [], "fastest": ["--fastest"]}.items()
        if contreg(["export", "--weights", str(weights), "--bundle", str(scratch / name), *flags]) == 0
    ]
    python = scratch / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    rows: list[list[object]] = [
        ["checkpoint", *[None] * 5, *scores(scratch / "own", records, dataset.categories)]
    ]
    for bundle, latency in zip(bundles, latencies(bundles, records[::4]), strict=True):
        subprocess.run([python, "-Em", "pip", "install", "-qr", bundle / "requirements.txt"], check=True)
        run_bundle(python, bundle, images, scratch / "out")
        same = np.array(verdicts(scratch / "out")) == verdicts(scratch / "own")
        figures = scores(scratch / "out", records, dataset.categories)
        starts = [run_bundle(python, bundle, min(images.iterdir()), scratch / "out") for _ in range(_STARTS)]
        agreement = [f"{count} of {len(records)}" for count in same.sum(0)]
        size = megabytes(scratch / "venv") + megabytes(bundle)
        rows.append([bundle.name, *agreement, size, np.median(starts), latency, *figures])
    return rows


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", type=Path, help="a checkpoint, in its run's folder")
    with TemporaryDirectory() as scratch:
        rows = measure(parser.parse_args().weights, Path(scratch))
    header = [
        "",
        "Same verdict",
        "Same count",
        "MB with venv",
        "First verdict, s",
        "An image, ms",
        "AP",
        "AP50",
    ]
    print(tabulate(rows, header, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
