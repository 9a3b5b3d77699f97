"""Train a detector, keep its best checkpoint by validation AP, and score it on val and test.

examples:
  contreg train --config-file dense/r18_baseline.yaml DATASETS.PATH my_folder
  contreg train --config-file output/dense/r18_baseline/config.yaml --eval-only
"""

import argparse
import os
from functools import partial
from pathlib import Path

from contreg_d2.errors import UserError
from contreg_d2.plugins import plugin_flags

from . import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument(
        "--config-file", required=True, metavar="F", help="a file, or a shipped config's name"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--eval-only",
        action="store_true",
        help="score OUTPUT_DIR's best checkpoint, or the one given here as MODEL.WEIGHTS",
    )
    mode.add_argument("--resume", action="store_true", help="continue the run in OUTPUT_DIR, or start it")
    parser.add_argument(
        "--num-gpus", type=int, default=1, metavar="N", help="processes on this machine, one to a GPU"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys to change")


def run(args: argparse.Namespace) -> int:
    """Train or evaluate, in this process or in one for each GPU. Returns the exit status."""
    from detectron2.utils import comm

    from contreg_d2.config import load_config
    from contreg_d2.schema.values import flatten

    cfg = load_config(args.config_file, args.overrides)
    if args.num_gpus < 0:
        raise UserError(f"--num-gpus must be 0 or more, not {args.num_gpus}")

    from contreg_d2.engine import evaluate, train
    from contreg_d2.engine.distributed import launch, process_group
    from contreg_d2.report import write_run_report
    from contreg_d2.runs.folder import RunFolder

    if args.num_gpus > 1 and "WORLD_SIZE" not in os.environ:
        flags = ["--eval-only"] * args.eval_only + ["--resume"] * args.resume + plugin_flags()
        arguments = ["--config-file", args.config_file, *flags, *args.overrides]
        return launch(partial(run_command, "train", arguments), args.num_gpus)
    with process_group(cfg.MODEL.DEVICE):
        if args.eval_only:
            # In a config file, MODEL.WEIGHTS is what training started from.
            named = "MODEL.WEIGHTS" in args.overrides[::2]
            weights = cfg.MODEL.WEIGHTS if named else RunFolder(cfg.OUTPUT_DIR).best
            names_data = cfg.DATASETS.PATH or cfg.DATASETS.TRAIN or cfg.DATASETS.TEST
            data = flatten(cfg.DATASETS, "DATASETS.") if names_data else ()
            from_file = [part for pair in data for part in pair]
            evaluate(weights, cfg.OUTPUT_DIR, [*from_file, *args.overrides])
            return 0
        train(cfg, resume=args.resume)
        if comm.is_main_process():
            print(f"Report: {write_run_report(Path(cfg.OUTPUT_DIR))}")
    return 0
