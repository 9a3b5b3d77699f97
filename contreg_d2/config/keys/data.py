"""Where the data is, and how to read it."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import NOT_NEGATIVE, POSITIVE_SHARE, one_of, require
from contreg_d2.data.formats import format_names


def add_keys(cfg: CfgNode) -> None:
    cfg.DATASETS.PATH = ""
    cfg.DATASETS.FORMAT = "auto"
    cfg.DATASETS.GROUP_PATTERN = ""
    cfg.DATASETS.TRAIN_FRACTION = 1.0
    cfg.DATASETS.MAX_PIXELS = 0  # the reader's own limit


def check(cfg: CfgNode) -> None:
    require(cfg, "DATASETS", "FORMAT", one_of(["auto", *format_names()]))
    require(cfg, "DATASETS", "TRAIN_FRACTION", POSITIVE_SHARE)
    require(cfg, "DATASETS", "MAX_PIXELS", NOT_NEGATIVE)
