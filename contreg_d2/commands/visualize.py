"""Picture checkpoints side by side: detections against the truth and feature maps at the worst error.

example:
  contreg visualize --weights output/demo/baseline/model_best.pth output/demo/mc/model_best.pth --output seen
"""

import argparse
from dataclasses import replace
from pathlib import Path

from contreg_d2.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's flags."""
    add = parser.add_argument
    add("--weights", type=Path, nargs="+", required=True, metavar="W", help="checkpoints, usually two")
    add("--output", type=Path, required=True, metavar="DIR", help="a folder for the pictures")
    add("--data", type=Path, metavar="PATH", help="a labelled folder (default: that of the first checkpoint)")
    add("--split", choices=("train", "val", "test"), default="val", help="default: val")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--count",
        type=int,
        default=6,
        metavar="N",
        help="images to draw, those with the worst errors first (default 6)",
    )
    which.add_argument("--images", nargs="+", metavar="NAME", help="file names to draw, from any split")
    add(
        "--maps", nargs="+", metavar="NAME", help="feature maps to draw (default: up to four, fine to coarse)"
    )
    add("overrides", nargs="*", metavar="KEY VALUE", help="keys under DATASETS to change")


def run(args: argparse.Namespace) -> None:
    """Draw the pictures and print their paths."""
    if args.count < 1:
        raise UserError("--count must be 1 or more")

    from contreg_d2.runs.folder import refuse_among_data
    from contreg_d2.runs.output import Output
    from contreg_d2.runtime.upgrade import is_unrecorded_figure
    from contreg_d2.scoring.labelled import config_for, load_splits
    from contreg_d2.visualization.figure import save_figure
    from contreg_d2.visualization.probe import (
        Probe,
        named_images,
        shared_maps,
        spread_over_classes,
        worst_errors,
    )

    output = Output(args.output, "pictures")
    if not output.record.exists():
        output = replace(output, movable=is_unrecorded_figure)
    output.clear()
    probes = [Probe(path) for path in args.weights]
    maps, stored = shared_maps(probes, args.maps), probes[0].checkpoint.cfg
    cfg = config_for(stored, args.data, args.overrides)
    refuse_among_data(args.output, cfg)
    dataset = load_splits(cfg, stored, args.weights[0])
    split = args.split if dataset.splits["train"] else "test"  # a new folder without splits is all test
    records = named_images(dataset, args.images) if args.images else dataset.splits[split]
    if not records:
        raise UserError(f"the {split} split has no images")
    centres = worst_errors(probes, records, dataset.categories)
    if not args.images:
        records = list(dict.fromkeys([*centres, *spread_over_classes(records)]))[: args.count]
    names = [f"{number:02}_{record.path.stem}.png" for number, record in enumerate(records, 1)]
    with output.writing() as stage:
        for name, record in zip(names, records, strict=True):
            views = [probe.look(record, dataset.categories, maps, centres.get(record)) for probe in probes]
            save_figure(record.name, views, stage / name)
    print(*(args.output / name for name in names), sep="\n")
