"""Time scoring and the report on made-up detections, at two sizes that lie a factor of ten apart.

Times are the process's CPU seconds, the least of three tries. No network runs and no image is read.

example:
  python -m benchmarks.scoring
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.evaluation.paired import Evaluated, draw_images, resampled_ap
from contreg_d2.evaluation.parts import JudgedSplit, Prediction
from contreg_d2.evaluation.results import MatchedSplit, Thresholds, split_scores
from contreg_d2.files import write_json
from contreg_d2.report.pages import write_evaluation_report
from contreg_d2.runs.finished import Run
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import write_coco, write_findings
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.pipeline import Pipeline

CATEGORIES = [Category(1, "pit"), Category(2, "scratch")]
CASES = [(1, 100), (1, 1_000), (1, 10_000), (100, 3), (1_000, 3), (10_000, 3)]  # images, and boxes in each


def made_up(images: int, boxes: int) -> list[Prediction]:
    """Images whose area grows with their boxes, each box with a close and a loose detection."""
    rng, side, predictions = np.random.default_rng(0), round(80 * boxes**0.5), []
    for number in range(images):
        corners, classes = rng.uniform(0, side, (boxes, 2)), rng.integers(2, size=boxes)
        truth = np.hstack([corners, corners + rng.uniform(25, 50, (boxes, 2))])
        name = f"{number}.png"
        record = ImageRecord(number, Path(name), name, side + 50, side + 50, truth, classes, classes < 0)
        guesses = np.vstack([truth + rng.uniform(-spread, spread, truth.shape) for spread in (3, 12)])
        scores = np.append(rng.beta(4, 2, boxes), rng.beta(1, 4, boxes))
        found = Detections(guesses, scores, np.tile(classes, 2), CATEGORIES)[np.argsort(-scores)]
        predictions.append(Prediction(record, Observation(found)))
    return predictions


def score(predictions: list[Prediction], folder: RunFolder) -> None:
    """All that follows the network: AP, thresholds, part rates, errors, suspect labels, and their files."""
    matched = MatchedSplit([p.record for p in predictions], [p.found for p in predictions], CATEGORIES)
    thresholds = Thresholds.choose(matched.matches, 0.95)
    rule = AcceptanceRule(thresholds.best_f1)
    judged = JudgedSplit(predictions, rule, matched.class_names)
    write_coco(folder, "test", matched)
    write_findings(folder, {"test": judged}, Pipeline(categories=CATEGORIES, size=64, tiled=False))
    write_json(folder.results, {"test": asdict(split_scores(matched, judged, thresholds))})


def report(folder: RunFolder) -> None:
    """A model's page, from the files."""
    write_evaluation_report(Evaluated(folder.path, folder.path, [(folder.best, folder.path)], {}, []))


def bootstrap(folder: RunFolder) -> None:
    """One run's share of a study's interval over images."""
    scored = Run(folder.path).evaluation("test")
    resampled_ap(scored.matcher, draw_images(np.arange(len(scored.image_names)), seed=0), "AP50")


def seconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    rows = []
    for images, boxes in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(scratch)
            steps = (partial(score, made_up(images, boxes)), report, bootstrap)
            rows.append([images, boxes, *(seconds(partial(step, folder)) for step in steps)])
    print(
        tabulate(rows, ["images", "boxes in each", "scoring, s", "report, s", "bootstrap, s"], floatfmt=".3f")
    )


if __name__ == "__main__":
    main()
