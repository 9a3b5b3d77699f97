"""Where the data is, and how to read it."""

from dataclasses import asdict, fields

from detectron2.config import CfgNode

from contreg_d2.config.checks import NOT_NEGATIVE, POSITIVE_SHARE, one_of, require
from contreg_d2.data.dataset.splits import Fold
from contreg_d2.data.formats import format_names
from contreg_d2.data.options import ReadOptions
from contreg_d2.errors import UserError

DATA_FOLDERS = ("DATASETS.PATH", "DATASETS.GOOD", "DATASETS.UNLABELLED")


def add_keys(cfg: CfgNode) -> None:
    """Add this project's keys under DATASETS, with their defaults."""
    cfg.DATASETS.PATH = ""
    cfg.DATASETS.GOOD = ""
    cfg.DATASETS.UNLABELLED = ""
    cfg.DATASETS.REST_UNLABELLED = False  # whether the images that TRAIN_FRACTION drops join them
    cfg.DATASETS.FORMAT = "auto"
    cfg.DATASETS.GROUP_PATTERN = ""
    cfg.DATASETS.FOLDS = 0  # no cross-validation
    cfg.DATASETS.FOLD = 0
    cfg.DATASETS.TRAIN_FRACTION = 1.0
    cfg.DATASETS.MAX_PIXELS = 0  # the reader's own limit
    for name, default in asdict(ReadOptions()).items():
        cfg.DATASETS[name.upper()] = default


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of those keys whose value cannot be used."""
    require(cfg, "DATASETS", "FORMAT", one_of(["auto", *format_names()]))
    require(cfg, "DATASETS", "TRAIN_FRACTION", POSITIVE_SHARE)
    require(cfg, "DATASETS", "MAX_PIXELS", NOT_NEGATIVE)
    read_options(cfg)
    chosen_fold(cfg)


def chosen_fold(cfg: CfgNode) -> Fold | None:
    """The turn of cross-validation that a config asks for, if any."""
    keys = cfg.DATASETS
    if keys.FOLD and not keys.FOLDS:
        raise UserError(f"DATASETS.FOLD {keys.FOLD} needs DATASETS.FOLDS, the number of folds")
    if keys.FOLDS and keys.TRAIN:
        raise UserError("DATASETS.FOLDS needs a folder in DATASETS.PATH; registered sets keep their splits")
    return Fold(keys.FOLD, keys.FOLDS) if keys.FOLDS else None


def read_options(cfg: CfgNode) -> ReadOptions:
    """The readers' settings in a config."""
    return ReadOptions(**{option.name: cfg.DATASETS[option.name.upper()] for option in fields(ReadOptions)})
