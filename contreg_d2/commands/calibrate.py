"""Write a copy of a checkpoint with another acceptance rule, which predict, evaluate and export then use.

Without keys it is the default rule, which aims at an escape rate of 5 %. The keys under TEST.RULE are:
  ESCAPE_RATE       with 95 % confidence, at most this share of defective parts pass
  REVIEW            True reaches that rate with a review band, and leaves the threshold for failing
  THRESHOLD, CLASS_THRESHOLDS, PER_CLASS, REVIEW_THRESHOLD, MIN_SIZE, ONE_PER_PLACE
  LIMITS            a JSON file of least sizes in millimetres, and zones: see docs/masks.md
  SURFACE_STOPS     the share of good parts that a surface model stops, to catch new kinds of defect

MODEL.SURFACE.ENABLED True fits a surface model anew, with the good parts of DATASETS.GOOD. False removes it.

examples:
  contreg calibrate --weights output/run/model_best.pth --output line.pth TEST.RULE.ESCAPE_RATE 0.05
  contreg calibrate --weights output/run/model_best.pth --output line.pth --folds 5 TEST.RULE.ESCAPE_RATE 0.05
"""

import argparse
from functools import partial
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, required=True, metavar="W", help="a .pth file")
    add("--output", type=Path, required=True, metavar="FILE", help="the .pth file to write")
    add("--data", type=Path, metavar="PATH", help="a labelled folder (default: the model's own)")
    add(
        "--split",
        choices=("train", "val", "test", "all"),
        help="where to calibrate (default: test for an ESCAPE_RATE and otherwise val, "
        "or all images of a new folder without splits)",
    )
    add(
        "--folds",
        type=int,
        metavar="K",
        help="for want of held-out parts, train K more models and calibrate on all parts of the model's data",
    )
    add(
        "overrides", nargs="*", metavar="KEY VALUE", help="under TEST.RULE or DATASETS, or INPUT.MM_PER_PIXEL"
    )


def run(args: argparse.Namespace) -> None:
    """Choose the rule and store it."""
    from contreg_d2.runs.folder import refuse_other_checkpoint
    from contreg_d2.scoring.calibrating import calibrate
    from contreg_d2.study.cross_validation import train_folds

    refuse_other_checkpoint(args.weights, args.output, new_rule=True)
    runs = args.output.with_name(f"{args.output.stem}_folds")
    folds = partial(train_folds, count=args.folds, folder=runs) if args.folds else None
    calibrate(args.weights, args.output, args.overrides, args.data, args.split, folds)
    print(f"Written to {args.output}.")
