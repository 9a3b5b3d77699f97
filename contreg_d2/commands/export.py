"""Write a trained detector without its regulariser or training state: as ONNX, a bundle or a slim checkpoint.

An ONNX file is checked against PyTorch before it is written. A bundle is a folder with that file, its
acceptance rule and a predict.py that needs no PyTorch.

examples:
  contreg export --weights output/dense/r18_baseline/model_best.pth --output model.onnx
  contreg export --weights output/dense/r18_baseline/model_best.pth --bundle line_3 --fastest
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from contreg_d2.errors import UserError
from contreg_d2.files import replacing

_MAX_AP_LOSS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, required=True, metavar="W", help="a checkpoint, or a .onnx file to convert")
    add(
        "--output",
        type=Path,
        metavar="F",
        help="a .onnx or .pth file: new, or an earlier export of this model",
    )
    add("--bundle", type=Path, metavar="DIR", help="a new folder, or an earlier bundle to replace")
    form = parser.add_mutually_exclusive_group().add_argument
    form(
        "--fastest",
        action="store_true",
        help="time each back end and precision here, and take the quickest that keeps the verdicts on val",
    )
    form("--int8", action="store_true", help="compute in 8-bit integers, if validation shows little loss")
    add(
        "--max-ap-loss",
        type=float,
        metavar="POINTS",
        help=f"refuse a precision that costs more AP than this, out of 100 (default: {_MAX_AP_LOSS:g})",
    )
    add("--data", type=Path, metavar="PATH", help="a labelled folder to check on (default: the model's own)")


def run(args: argparse.Namespace) -> None:
    """Export, and say what was written and how it was checked."""
    from contreg_d2.inference.bundle import require_bundle_folder, write_bundle
    from contreg_d2.inference.export import export, refuse_other_graph
    from contreg_d2.runtime.backends import import_extra

    converting = "--fastest" if args.fastest else "--int8" if args.int8 else ""
    _check_flags(args, converting)
    if args.bundle:
        require_bundle_folder(args.bundle)
    with TemporaryDirectory() as scratch:
        model, check = args.weights, ""
        if model.suffix.lower() != ".onnx":
            model = Path(scratch, "float.onnx") if args.bundle or converting else args.output
            if (difference := export(args.weights, model)) is not None:
                check = f"It agrees with PyTorch to {difference:.1e}."
        if converting:
            from contreg_d2.scoring.quantising import Trials

            limit = _MAX_AP_LOSS if args.max_ap_loss is None else args.max_ap_loss
            source, trials = model, Trials(model, args.weights, args.data, limit, Path(scratch))
            model, check = trials.fastest() if args.fastest else trials.int8()
        if args.bundle:
            write_bundle(model, args.bundle, args.weights)
        elif converting:
            refuse_other_graph(args.output, args.weights, *map(import_extra("onnx").load, (source, model)))
            with replacing(args.output) as stream:
                stream.write(model.read_bytes())
    size = (args.output or args.bundle / "model.onnx").stat().st_size
    print(f"Wrote {args.output or args.bundle} ({size / 1e6:.1f} MB). {check}".strip())


def _check_flags(args: argparse.Namespace, converting: str) -> None:
    if (args.output is None) == (args.bundle is None):
        raise UserError("give either --output FILE or --bundle DIR")
    if not converting and (args.data or args.max_ap_loss is not None):
        raise UserError("--data and --max-ap-loss are only for --fastest and --int8")
    if args.max_ap_loss is not None and not 0 <= args.max_ap_loss < 100:
        raise UserError(f"--max-ap-loss is in points of AP, from 0 to below 100, not {args.max_ap_loss:g}")
    if args.output and converting and args.output.suffix.lower() != ".onnx":
        raise UserError(f"{args.output}: with {converting} the name must end in .onnx")
    model = args.output or args.bundle / "model.onnx"
    if converting and model.exists() and model.samefile(args.weights):
        raise UserError(f"{model}: exporting over the model itself would lose its float weights")
    if args.weights.suffix.lower() == ".onnx" and not (args.bundle or converting):
        raise UserError(f"{args.weights} is exported already; --bundle, --fastest and --int8 can convert it")
