"""Picture checkpoints side by side: detections against the truth, features, weights and discrepancies.

example:
  contreg visualize --weights output/demo/baseline/model_best.pth output/demo/mc/model_best.pth --output seen
"""

import argparse
from pathlib import Path

from contreg_d2.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", type=Path, nargs="+", required=True, metavar="W", help="checkpoints, usually two"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a folder for the pictures")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="a labelled folder (default: that of the first checkpoint)"
    )
    parser.add_argument("--split", choices=("train", "val", "test"), default="val", help="default: val")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--count",
        type=int,
        default=6,
        metavar="N",
        help="images to draw, spread over the classes (default 6)",
    )
    which.add_argument("--images", nargs="+", metavar="NAME", help="file names to draw, from any split")
    parser.add_argument(
        "--maps", nargs="+", metavar="NAME", help="feature maps to draw (default: up to four, fine to coarse)"
    )


def run(args: argparse.Namespace) -> None:
    if args.count < 1:
        raise UserError("--count must be 1 or more")

    from contreg_d2.engine.evaluating import data_for
    from contreg_d2.visualization.figure import save_figure
    from contreg_d2.visualization.probe import Probe, shared_maps
    from contreg_d2.visualization.subjects import named_images, spread_over_classes

    probes = [Probe(path) for path in args.weights]
    overrides = ["DATASETS.PATH", args.data, "DATASETS.FORMAT", "auto"] if args.data else []
    dataset = data_for(probes[0].checkpoint, args.weights[0], overrides)
    maps = shared_maps(probes, args.maps)
    if args.images:
        records = named_images(dataset, args.images)
    else:
        records = spread_over_classes(dataset.splits[args.split], args.count)
    if not records:
        raise UserError(f"the {args.split} split has no images")
    for number, record in enumerate(records, 1):
        path = args.output / f"{number:02}_{record.path.stem}.png"
        save_figure(record.name, [probe.look(record, dataset.categories, maps) for probe in probes], path)
        print(path)
