"""Write a copy of a checkpoint with another acceptance rule, which predict, evaluate and export then use.

The keys under TEST.RULE describe the rule:
  ESCAPE_RATE       with 95 % confidence, at most this share of defective parts pass
  REVIEW            True reaches that rate with a review band, and leaves the threshold for failing
  THRESHOLD, CLASS_THRESHOLDS, PER_CLASS, REVIEW_THRESHOLD, MIN_SIZE, ONE_PER_PLACE

example:
  contreg calibrate --weights output/run/model_best.pth --output line.pth TEST.RULE.ESCAPE_RATE 0.05
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's flags."""
    parser.add_argument("--weights", type=Path, required=True, metavar="W", help="a .pth file")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the .pth file to write")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="a labelled folder (default: the model's own)"
    )
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="where to calibrate (default: test, or all images of a new folder without splits)",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="keys under TEST.RULE or DATASETS")


def run(args: argparse.Namespace) -> None:
    """Choose the rule and store it."""
    from contreg_d2.runs.guards import refuse_other_checkpoint
    from contreg_d2.scoring.calibrating import calibrate

    refuse_other_checkpoint(args.weights, args.output, new_rule=True)
    calibrate(args.weights, args.output, args.overrides, args.data, args.split)
    print(f"Written to {args.output}.")
