"""Score one model, or compare two, on a labelled folder, at the thresholds and rules stored in them.

Writes the scores, each image's verdict, the labels most likely to be wrong, and a page with pictures.
For two models, A and B, it also lists every changed verdict, and says whether B is no worse than A: B must
pass no defective image that A stops, and stop hardly more good images. Both kinds of image are needed.

examples:
  contreg evaluate --weights output/demo/diff/model_best.pth --data new_parts --output scored
  contreg evaluate --weights old.pth new.onnx --data new_parts --output compared DATASETS.GOOD good_parts
  contreg evaluate --weights line new.pth --data held_out --output compared --gate
"""

import argparse
from pathlib import Path

from contreg_d2.errors import UserError

WORSE = 4  # the exit status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, nargs="+", required=True, metavar="W", help="one or two models or bundles")
    add("--data", type=Path, metavar="PATH", help="a labelled folder (default: that of the first model)")
    add("--output", type=Path, required=True, metavar="DIR", help="a folder for the results")
    add(
        "--split",
        action="append",
        choices=("train", "val", "test", "all"),
        help="may be repeated (default: val and test, or all images of a new folder without splits)",
    )
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add(
        "--gate",
        action="store_true",
        help=f"exit with status {WORSE} unless B is shown to be no worse than A",
    )
    add(
        "--max-extra-stops",
        type=float,
        default=2.0,
        metavar="POINTS",
        help="by how much B's stopped rate may exceed A's, out of 100 (default: %(default)g)",
    )
    add("overrides", nargs="*", metavar="KEY VALUE", help="keys under DATASETS to change")


def run(args: argparse.Namespace) -> int:
    """Score the models and write the page. Returns the exit status."""
    from contreg_d2.report.pages import write_evaluation_report
    from contreg_d2.runs.folder import RunFolder
    from contreg_d2.runs.scores import scores_output
    from contreg_d2.scoring.evaluating import evaluate_models

    scores_output(args.output).clear()
    if args.gate and len(args.weights) != 2:
        raise UserError("--gate compares two models: give the old one and then the new one as --weights")
    if not 0 <= args.max_extra_stops <= 100:
        raise UserError(f"--max-extra-stops is in points, from 0 to 100, not {args.max_extra_stops:g}")
    evaluated = evaluate_models(
        args.weights,
        args.output,
        args.data,
        args.split,
        args.overrides,
        args.device,
        max_extra_stops=args.max_extra_stops,
        report=write_evaluation_report,
    )
    folder = RunFolder(evaluated.folder)
    print(f"\nReport: {folder.report}" + f"\nChanged verdicts: {folder.changes}" * bool(evaluated.changes))
    return WORSE if args.gate and not (evaluated.gate and evaluated.gate.no_worse) else 0
