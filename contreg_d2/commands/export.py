"""Write a trained detector without its regulariser or training state, as ONNX or as a slim checkpoint.

An ONNX file is checked against PyTorch before it is written.

example:
  contreg export --weights output/dense/r18_baseline/model_best.pth --output model.onnx
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="W", help="a checkpoint of a run")
    parser.add_argument("--output", type=Path, required=True, metavar="F", help="a .onnx or .pth file")


def run(args: argparse.Namespace) -> None:
    from contreg_d2.inference.export import export

    difference = export(args.weights, args.output)
    checked = "" if difference is None else f" It agrees with PyTorch to {difference:.1e}."
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB).{checked}")
