"""Run a trained model on an image or a folder tree. Writes predictions.json, verdicts.csv and pictures.

The exit status is 3 if any image could not be read.

example:
  contreg predict --weights output/dense/r18_baseline/model_best.pth --input new_images --output found
"""

import argparse
from pathlib import Path

from contreg_d2.errors import UserError

_SOME_UNREADABLE = 3


def _threshold(text: str) -> str | float:
    if text in ("f1", "recall"):
        return text
    if text.replace(".", "", 1).isdecimal() and float(text) <= 1:
        return float(text)
    raise argparse.ArgumentTypeError(f"expected f1, recall or a number from 0 to 1, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="W", help="a .pth or .onnx file")
    parser.add_argument("--input", type=Path, required=True, metavar="PATH", help="an image or a folder")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a folder for the results")
    parser.add_argument(
        "--threshold",
        type=_threshold,
        default="f1",
        help="the score that fails an image: f1 (default) or recall, as chosen on validation, or a number",
    )
    parser.add_argument(
        "--pictures", choices=("all", "failed", "none"), default="all", help="which to draw (default: all)"
    )
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def run(args: argparse.Namespace) -> int:
    from contreg_d2.inference import Predictor
    from contreg_d2.inference.batch import list_inputs, predict_files

    inputs = list_inputs(args.input, args.output)
    predictor = Predictor(args.weights, device=args.device)
    stored = {"f1": predictor.threshold, "recall": predictor.recall_threshold}
    threshold = stored.get(args.threshold, args.threshold)
    if threshold is None:
        raise UserError(f"{args.weights} was saved before its first validation: give --threshold a number")
    counts = predict_files(predictor, inputs, args.output, threshold, args.pictures)
    print(
        f"{counts['pass']} passed, {counts['fail']} failed and {counts['unreadable']} unreadable, "
        f"at confidence {threshold:.3g}. Written to {args.output}."
    )
    return _SOME_UNREADABLE if counts["unreadable"] else 0
