"""Run a trained model on an image or a folder tree. Writes verdicts.csv, predictions.json and pictures.

The exit status is 3 if any image was unreadable: damaged, or far from the training images.

example:
  contreg predict --weights output/dense/r18_baseline/model_best.pth --input new_images --output found
"""

import argparse
from functools import partial
from pathlib import Path

from tqdm import tqdm

from contreg_d2.inference.predictor import Predictor, is_onnx
from contreg_d2.runtime import command

before_parsing = command.discard_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, required=True, metavar="W", help="a .pth or .onnx file, or a bundle's folder")
    command.add_arguments(parser)
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def needs_detectron2(args: argparse.Namespace) -> bool:
    """False for an ONNX file or a bundle."""
    return not is_onnx(args.weights)


def run(args: argparse.Namespace) -> int:
    """Predict, and return the exit status."""
    progress = partial(tqdm, desc="predicting", unit="image")
    return command.run(args, partial(Predictor, args.weights, device=args.device), progress)
