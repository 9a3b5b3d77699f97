"""Run a station: judge images that come by HTTP or into a folder, and record every verdict.

The operator's page is at http://localhost:8000. See docs/station.md.

example:
  contreg serve --weights output/line --watch incoming --output output/station
  curl --data-binary @part.png 'localhost:8000/judge?part=A17'
"""

import argparse
from functools import partial
from pathlib import Path

from contreg_d2.inference.predictor import Predictor, is_onnx
from contreg_d2.runtime.station import command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, metavar="W", help="a .pth or .onnx file, or a bundle's folder")
    command.add_arguments(parser)
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def needs_detectron2(args: argparse.Namespace) -> bool:
    """False for ONNX files and bundles."""
    return not all(map(is_onnx, command.camera_weights(args).values()))


def run(args: argparse.Namespace) -> int:
    """Serve until stopped."""
    return command.run(args, partial(Predictor, device=args.device))
