"""Time training beside transformers and Ultralytics, in turns and under the same conditions.

Needs the yolo and transformers extras, and a machine that is doing nothing else.

example:
  python tools/benchmark.py --data datasets/NEU-DET --json output/benchmark.json
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from contreg_d2.errors import UserError

_SUITES = ("detr", "yolo", "overhead", "mamba")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--data", type=Path, required=True, metavar="PATH", help="a labelled folder")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the figures")
    parser.add_argument(
        "--only", nargs="+", choices=[*_SUITES, "accuracy"], default=_SUITES, help="default: all but accuracy"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        nargs="+",
        default=[10],
        help="for accuracy: a run of each length (default 10)",
    )
    parser.add_argument(
        "--backbone",
        default="",
        metavar="NAME",
        help="for accuracy: other weights of timm's ResNet-18, for us and for Ultralytics",
    )
    parser.add_argument(
        "--yolo-weights", type=Path, metavar="FILE", help="for accuracy: a yolo11n.pt to start from"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="for accuracy: an SVG of AP50 against minutes"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="CUDA_VISIBLE_DEVICES chooses among GPUs"
    )
    parser.add_argument(
        "--amp", action="store_true", help="time in mixed precision, which Ultralytics lacks on a CPU"
    )
    parser.add_argument("--size", type=int, default=160, help="the input's side in pixels (default 160)")
    parser.add_argument("--batch", type=int, default=8, help="default 8")
    parser.add_argument("--images", type=int, default=160, help="the most images in an epoch (default 160)")
    parser.add_argument("--rounds", type=int, default=4, help="each is an epoch, or four steps (default 4)")


def run(args: argparse.Namespace) -> None:
    """Run the chosen suites and print their figures."""
    if min(args.batch, args.rounds, *args.minutes) <= 0:
        raise UserError("--batch, --rounds and --minutes must be above 0")
    if not all(map(importlib.util.find_spec, ("transformers", "ultralytics"))):
        raise UserError('the benchmark needs its peers: pip install "contreg_d2[yolo,transformers]"')

    import torch

    from contreg_d2.data.dataset.folder import load_dataset
    from contreg_d2.files import replacing, write_json
    from contreg_d2.modeling.devices import resolve_device

    from .accuracy import accuracy, plot_accuracy
    from .own import Conditions
    from .suites import SUITES

    on_gpu = resolve_device(args.device).type == "cuda"
    device_name = torch.cuda.get_device_name() if on_gpu else "CPU"
    dataset = load_dataset(args.data)
    train = dataset.splits["train"]
    count = min(args.images, len(train)) // args.batch * args.batch
    if count < 1:
        raise UserError(f"{args.data}: an epoch needs at least one batch of {args.batch} training images")
    records, threads = [train[i * len(train) // count] for i in range(count)], torch.get_num_threads()
    figures: dict[str, Any] = {
        "format_version": 1,
        "conditions": {
            "device": device_name,
            "size": args.size,
            "batch": args.batch,
            "images": count,
            "threads": threads,
            "amp": args.amp,
            "minutes": max(args.minutes),
        },
    }
    print(f"{device_name}, {threads} threads.")
    if set(args.only) != {"accuracy"}:
        precision = "mixed precision" if args.amp else "float32"
        print(f"Times at {args.size} px, batch {args.batch} and {precision}: medians, with their quartiles.")
    for name in dict.fromkeys(args.only):
        with tempfile.TemporaryDirectory() as scratch:
            conditions = Conditions(
                dataset, records, args.size, args.batch, threads, Path(scratch), args.device, args.amp
            )
            if name == "accuracy":
                budgets = [60 * minutes for minutes in args.minutes]
                tools = accuracy(
                    args.data, dataset, budgets, Path(scratch), args.device, args.yolo_weights, args.backbone
                )
                found = {name: tools}
            else:
                found = SUITES[name](conditions, args.rounds)
        _show(found)
        figures |= found
        if args.json:
            write_json(args.json, figures, indent=1)
    if args.plot and "accuracy" in figures:
        with replacing(args.plot) as file:
            file.write((plot_accuracy(figures["accuracy"]) or "").encode())


def _show(figures: dict[str, Any]) -> None:
    def with_spread(values: dict[str, Any], key: str) -> str:
        return "{:.3f} ({:.3f} to {:.3f})".format(values[key], *values[f"{key}_quartiles"])

    for key, value in figures.items():
        if isinstance(value, float):
            print(f"{key}: {with_spread(figures, key)}")
        elif key == "accuracy":
            for name, own in value.items():
                scores = ", ".join("{AP50:.1f} in {minutes:g} min".format(**point) for point in own["curve"])
                print(f"{name} ({own['model']}, from {own['pretrained_on']}): test AP50 {scores}")
        elif isinstance(value, dict):
            for name, own in value.items():
                wait = f", {own['data_share']:.1%} waiting for data" if key.endswith("epoch") else ""
                print(f"  {key}, {name}: {with_spread(own, 'seconds')} s, peak {own['peak_gb']:.2f} GB{wait}")
