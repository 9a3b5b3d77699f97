"""The models that cross-validated calibration needs: one for each fold of a trained model's data."""

import logging
from pathlib import Path

from detectron2.config import CfgNode

from contreg_d2.engine import train
from contreg_d2.runs.folder import RunFolder
from contreg_d2.schema.values import with_values

logger = logging.getLogger(__name__)


def train_folds(cfg: CfgNode, count: int, folder: Path) -> list[Path]:
    """Train `cfg` on each of `count` folds, or go on with that, and return the best checkpoints."""
    # Their own rules go unused, and a fold's val may have too few parts for the one that is wanted.
    shared = {
        "DATASETS.FOLDS": count,
        "MODEL.DEVICE": "auto",
        "TEST.RULE.ESCAPE_RATE": 0.0,
        "TEST.RULE.REVIEW": False,
    }
    runs = [RunFolder(folder / f"fold{index}") for index in range(count)]
    for index, run in enumerate(runs):
        logger.info(f"\nFold {index + 1} of {count}")
        train(with_values(cfg, shared | {"DATASETS.FOLD": index, "OUTPUT_DIR": str(run.path)}), resume=True)
    return [run.best for run in runs]
