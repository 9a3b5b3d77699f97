"""Train a detector, keep its best checkpoint by validation AP, and score it on val and test.

examples:
  contreg train --config-file dense/r18_baseline.yaml DATASETS.PATH my_folder
  contreg train --config-file output/dense/r18_baseline/config.yaml --eval-only
"""

import argparse
import logging
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from contreg_d2.errors import UserError
from contreg_d2.plugins import plugin_flags

from . import run_command

if TYPE_CHECKING:
    from detectron2.config import CfgNode

logger = logging.getLogger(__name__)

# With --eval-only: the keys that describe the trained model, and those among them that scoring does not read.
_OF_THE_MODEL = ("MODEL.", "INPUT.", "TEST.RULE.")
_OF_TRAINING = ("MODEL.WEIGHTS", "MODEL.CONTINUITY.", "INPUT.AUGMENT.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("--config-file", required=True, metavar="F", help="a file, or a shipped config's name")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--eval-only",
        action="store_true",
        help="score OUTPUT_DIR's best checkpoint, or the one given here as MODEL.WEIGHTS",
    )
    mode.add_argument("--resume", action="store_true", help="continue the run in OUTPUT_DIR, or start it")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes on this machine, one to a GPU")
    add("overrides", nargs="*", metavar="KEY VALUE", help="config keys to change")


def run(args: argparse.Namespace) -> int:
    """Train or evaluate, in this process or in one for each GPU. Returns the exit status."""
    from detectron2.utils import comm

    from contreg_d2.config import load_config

    cfg = load_config(args.config_file, args.overrides)
    if args.num_gpus < 0:
        raise UserError(f"--num-gpus must be 0 or more, not {args.num_gpus}")

    from contreg_d2.engine import train
    from contreg_d2.engine.processes import launch, process_group
    from contreg_d2.report import write_run_report

    if args.num_gpus > 1 and "WORLD_SIZE" not in os.environ:
        flags = ["--eval-only"] * args.eval_only + ["--resume"] * args.resume + plugin_flags()
        arguments = ["--config-file", args.config_file, *flags, *args.overrides]
        return launch(partial(run_command, "train", arguments), args.num_gpus)
    with process_group(cfg.MODEL.DEVICE):
        if args.eval_only:
            _score_again(cfg, args)
            return 0
        train(cfg, resume=args.resume)
        if comm.is_main_process():
            print(f"Report: {write_run_report(Path(cfg.OUTPUT_DIR))}")
    return 0


def _score_again(cfg: "CfgNode", args: argparse.Namespace) -> None:
    """Score a checkpoint with the config file's data and scoring keys, and name its keys that go unused."""
    from detectron2.utils import comm

    from contreg_d2.config.defaults import default_config
    from contreg_d2.config.loading import find_config
    from contreg_d2.engine import evaluate
    from contreg_d2.runs.checkpoint import load_checkpoint
    from contreg_d2.runs.folder import RunFolder
    from contreg_d2.runs.scores import scores_output
    from contreg_d2.schema.values import flatten, read_yaml

    if comm.is_main_process():
        scores_output(Path(cfg.OUTPUT_DIR)).clear()
    given = args.overrides[::2]
    if unread := [key for key in given if key.startswith(("INPUT.MIN_SIZE", "INPUT.MAX_SIZE", "TEST.AUG"))]:
        raise UserError(f"{unread[0]} has no effect on a trained model, which is scored at its INPUT.SIZE")
    # In a config file, MODEL.WEIGHTS is what training started from.
    weights = Path(cfg.MODEL.WEIGHTS) if "MODEL.WEIGHTS" in given else RunFolder(cfg.OUTPUT_DIR).best
    stored, defaults = (dict(flatten(own)) for own in (load_checkpoint(weights).cfg, default_config()))
    in_file = dict(flatten(read_yaml(find_config(args.config_file))))
    names_data = cfg.DATASETS.PATH or cfg.DATASETS.TRAIN or cfg.DATASETS.TEST
    used, unused = [], []
    for key, value in flatten(cfg):
        stated = key in in_file or value != defaults[key] or (names_data and key.startswith("DATASETS."))
        if not stated or value == stored[key] or key in given or key.startswith(_OF_TRAINING):
            continue
        if key.startswith(_OF_THE_MODEL) and key != "MODEL.DEVICE":
            unused.append(key)
        elif key.startswith(("DATASETS.", "TEST.", "MODEL.DEVICE")):
            used += [key, value]
    if unused:
        logger.warning(
            f"{weights} is scored with its own {', '.join(unused)}, not with those of {args.config_file}. "
            "To change one, give it as KEY VALUE or, for the rule, use `contreg calibrate`."
        )
    evaluate(weights, cfg.OUTPUT_DIR, [*used, *args.overrides])
