"""What the surface model adds: joined with detectors, on classes that it never saw, and from few good images.

examples:
  python -m benchmarks.surface MagneticTile --joined run*/model_best.pth --left-out --good 16
  python -m benchmarks.surface SolarCells --alone
"""

import argparse
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.config.resolve import resolve
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.evaluation.parts import JudgedSplit, Prediction, auroc
from contreg_d2.inference.pipeline import description_of, restore_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.detections import with_category
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.surface import UNKNOWN
from contreg_d2.schema.values import flatten, with_values
from contreg_d2.scoring.labelled import Seen, training_frames, with_model_classes
from contreg_d2.scoring.scorer import Scorer
from contreg_d2.scoring.surfacing import with_surface
from contreg_d2.surface.model import SurfaceModel

Figures = Iterator[tuple[str, float | None]]
_STOPPED = 5  # per cent of the good test images, at which a class that was left out is to be caught


class Bench:
    """Fits and scores surface models as training does. The frozen encoder sees each tile only once."""

    def __init__(self, data: Path) -> None:
        cfg = load_config("surface/baseline.yaml", ["DATASETS.PATH", data])
        self.dataset = load_data(cfg, None)
        self.cfg = resolve(cfg, self.dataset)
        self._model, features = SurfaceModel.unfitted(self.cfg), {}
        encode = self._model.encoder.forward

        def remembered(images: torch.Tensor) -> torch.Tensor:
            fitting = torch.is_autocast_enabled(images.device.type)
            key = hashlib.sha1(images.cpu().numpy()).digest(), fitting
            if key not in features:
                features[key] = encode(images).bfloat16() if fitting else encode(images)
            return features[key]

        self._model.encoder.forward = remembered  # type: ignore[method-assign]

    def run(self, dataset: Dataset, seed: int, detector: Checkpoint | None = None) -> dict[str, JudgedSplit]:
        """Val and test, under the default rule of a surface model that is joined to `detector`, if any."""
        cfg = with_values(self.cfg, {"SEED": seed})
        bare = Checkpoint(cfg, with_category([], UNKNOWN), {}, rule=AcceptanceRule(1.0))
        if detector:
            keys = dict(flatten(cfg.MODEL.SURFACE, "MODEL.SURFACE."))
            bare = replace(detector, cfg=with_values(detector.cfg, keys), surface={}, tails={})
        bare.frames = training_frames(dataset, description_of(bare).pipeline)
        dataset, network = with_model_classes(dataset, bare.categories, Path()), restore_model(bare, Path())
        train, names = dataset.splits["train"], [category.name for category in dataset.categories]
        joined, on_val = with_surface(bare, network, self._model, dataset, train, Seen(train))
        assert joined.rule is not None
        stored = replace(
            description_of(bare), rule=joined.rule, surface=self._model.as_surface(cfg, joined.tails)
        )
        on_test = Scorer(Inspector.around(network, stored)).predict(dataset.splits["test"])
        return {
            "val": JudgedSplit(on_val, joined.rule, names),
            "test": JudgedSplit(on_test, joined.rule, names),
        }

    def rates(self, seed: int, detector: Checkpoint | None = None) -> Figures:
        """With all labels."""
        for split, judged in self.run(self.dataset, seed, detector).items():
            for name in ("auroc", "escape_rate", "stopped_rate"):
                yield f"{split} {name}", getattr(judged.parts, name)
            if detector:
                yield (
                    f"{split} auroc of the detector",
                    auroc(*_scores(judged.predictions, AcceptanceRule(1.0))),
                )

    def left_out(self, seed: int) -> Figures:
        """With no image of a class in train or val. There is no detector, which would need training anew."""
        caught, splits = [], self.dataset.splits
        for label, category in enumerate(self.dataset.categories):
            rest = {split: [r for r in splits[split] if label not in r.classes] for split in ("train", "val")}
            test = [record for record in splits["test"] if label in record.classes or not len(record.boxes)]
            judged = self.run(replace(self.dataset, splits=rest | {"test": test}), seed)["test"]
            bad, good = _scores(judged.predictions, judged.rule)
            if len(bad):
                caught.append(100 * float(np.mean(bad > np.percentile(good, 100 - _STOPPED))))
                yield f"{category.name} ({len(bad)} images) caught", caught[-1]
        yield "mean caught", float(np.mean(caught))

    def few_good(self, seed: int, count: int) -> Figures:
        """From so many good training images alone, of which a quarter are held out."""
        splits = self.dataset.splits
        good: list[ImageRecord] = [record for record in splits["train"] if not len(record.boxes)]
        good = [good[index] for index in np.random.default_rng(seed).permutation(len(good))[:count]]
        few = {"train": good[count // 4 :], "val": good[: count // 4], "test": splits["test"]}
        parts = self.run(replace(self.dataset, splits=few), seed)["test"].parts
        for name in ("auroc", "escape_rate", "stopped_rate"):
            yield f"test {name}", getattr(parts, name)


def _scores(predictions: Any, rule: AcceptanceRule) -> tuple[np.ndarray, np.ndarray]:
    """Of the defective and of the good images that were fit to be judged."""
    judged: list[Prediction] = [each for each in predictions if each.judged]
    scores, bad = np.array([rule.score(p.seen) for p in judged]), np.array([p.defective for p in judged])
    return scores[bad], scores[~bad]


def main() -> None:
    """Print each figure by seed, and its mean."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a folder with its own splits")
    parser.add_argument(
        "--joined", type=Path, nargs="+", default=[], help="detectors that were trained on it"
    )
    parser.add_argument("--alone", action="store_true", help="the surface model alone, with all labels")
    parser.add_argument("--left-out", action="store_true", help="leave out each class in turn")
    parser.add_argument("--good", type=int, metavar="N", help="learn from N good images alone")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    bench, seeds = Bench(args.data), range(args.seeds)
    trials = {
        "joined": [bench.rates(own.cfg.SEED, own) for own in map(load_checkpoint, args.joined)],
        "alone": [bench.rates(seed) for seed in seeds if args.alone],
        f"{args.good} good images": [bench.few_good(seed, args.good) for seed in seeds if args.good],
        "left out": [bench.left_out(seed) for seed in seeds if args.left_out],
    }
    for title, runs in trials.items():
        figures = defaultdict(list)
        for name, value in (figure for run in runs for figure in run):
            figures[name].append(np.nan if value is None else value)
        if rows := [[name, np.mean(values), *values] for name, values in figures.items()]:
            print(tabulate(rows, [title, "mean", *[""] * len(runs)], floatfmt=".1f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
