"""Score one model, or compare two, on a labelled folder, at the thresholds and rules stored in them.

Writes the scores, each image's verdict, the labels most likely to be wrong, and a page with pictures.

examples:
  contreg evaluate --weights output/demo/diff/model_best.pth --data new_parts --output scored
  contreg evaluate --weights old.pth new.onnx --data new_parts --output compared DATASETS.GOOD good_parts
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's flags."""
    parser.add_argument(
        "--weights", type=Path, nargs="+", required=True, metavar="W", help="one or two .pth or .onnx files"
    )
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="a labelled folder (default: that of the first model)"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a folder for the results")
    parser.add_argument(
        "--split",
        action="append",
        choices=("train", "val", "test", "all"),
        help="may be repeated (default: val and test, or all images of a new folder without splits)",
    )
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="keys under DATASETS to change")


def run(args: argparse.Namespace) -> None:
    """Score the models and write the page."""
    from contreg_d2.report.pages import write_evaluation_report
    from contreg_d2.scoring.comparing import evaluate_models

    evaluated = evaluate_models(args.weights, args.output, args.data, args.split, args.overrides, args.device)
    print(f"\nReport: {write_evaluation_report(evaluated)}")
