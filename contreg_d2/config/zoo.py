"""Configs that were written for Detectron2, such as those of its model zoo.

They leave much unsaid, so they get Detectron2's defaults in place of ours. DETECTRON2_RECIPE marks them, and
makes the trainer follow the keys that it otherwise refuses.
"""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.modeling import Detector
from contreg_d2.schema.keys import WRAPPER, add_keys
from contreg_d2.schema.values import NOT_NEGATIVE, POSITIVE, Rule, are_numbers, flatten, one_of, require

logger = logging.getLogger(__name__)

ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"
# These say how to run, and not what to train, so they keep our defaults.
_OF_THE_RUN = ("SEED", "OUTPUT_DIR", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "SOLVER.CHECKPOINT_PERIOD")
_WITHOUT_BOXES = {
    "ProposalNetwork": "gives proposals without classes",
    "PanopticFPN": "needs panoptic labels",
    "SemanticSegmentor": "gives no boxes",
}
_SIDES = Rule("a list of sides above 0", lambda v: bool(v) and are_numbers(v) and min(v) > 0)


@cache
def _defaults() -> tuple[dict[str, Any], dict[str, Any]]:
    """Detectron2's and ours."""
    ours = get_cfg()
    add_keys(ours)
    return dict(flatten(get_cfg())), dict(flatten(ours))


def is_recipe(content: Mapping[str, Any]) -> bool:
    """Whether a file is the root of a Detectron2 config.

    It is if it names a meta-architecture that is not ours, and sets none of our own keys for training.
    """
    keys, (theirs, ours) = dict(flatten(content)), _defaults()
    name = str(keys.get("MODEL.META_ARCHITECTURE"))
    if "_BASE_" in keys or name == WRAPPER or name not in META_ARCH_REGISTRY:
        return False
    own = (key.startswith(("SOLVER.", "MODEL.TIMM.")) for key in keys if key in ours and key not in theirs)
    return not (any(own) or Detector in getattr(META_ARCH_REGISTRY.get(name), "__mro__", ()))


def recipe_defaults() -> dict[str, Any]:
    """The dotted keys that make our defaults Detectron2's."""
    theirs, ours = _defaults()
    return {key: value for key, value in theirs.items() if ours[key] != value and key not in _OF_THE_RUN} | {
        "DETECTRON2_RECIPE": True,
        "SOLVER.OPTIMIZER": "sgd",
        "SOLVER.FINAL_LR_FACTOR": 0.0,
        "INPUT.AUGMENT.SCALE": [],
    }


def wrap_detector(cfg: CfgNode) -> None:
    """Put a recipe's meta-architecture inside the wrapper, in place."""
    model = cfg.MODEL
    if cfg.DETECTRON2_RECIPE and model.META_ARCHITECTURE != WRAPPER:
        model.CONTINUITY.DETECTOR, model.META_ARCHITECTURE = model.META_ARCHITECTURE, WRAPPER


def adopt_recipe(cfg: CfgNode) -> None:
    """Make a recipe ready for this trainer, in place, or refuse it. Any other config stays as it is."""
    if not cfg.DETECTRON2_RECIPE:
        return
    wrap_detector(cfg)
    model, advice = cfg.MODEL, "Choose a config of Faster R-CNN, Mask R-CNN or RetinaNet"
    if cause := _WITHOUT_BOXES.get(model.CONTINUITY.DETECTOR):
        raise UserError(f"{model.CONTINUITY.DETECTOR} {cause}, so it cannot be trained here. {advice}")
    if model.KEYPOINT_ON:
        raise UserError(f"MODEL.KEYPOINT_ON: keypoints cannot be trained here. {advice}")
    if model.LOAD_PROPOSALS:
        raise UserError(f"MODEL.LOAD_PROPOSALS: precomputed proposals cannot be read here. {advice}")
    require(cfg, "SOLVER", "REFERENCE_WORLD_SIZE", Rule("0, as no batch is scaled here", lambda v: not v))
    require(cfg, "SOLVER", "WARMUP_METHOD", one_of(["linear", "constant"]))
    require(cfg, "DATALOADER", "SAMPLER_TRAIN", one_of(["TrainingSampler", "RepeatFactorTrainingSampler"]))
    require(cfg, "", "SOLVER.BIAS_LR_FACTOR DATALOADER.REPEAT_THRESHOLD INPUT.MIN_SIZE_TEST", NOT_NEGATIVE)
    require(cfg, "", "INPUT.MAX_SIZE_TRAIN INPUT.MAX_SIZE_TEST TEST.PRECISE_BN.NUM_ITER", POSITIVE)
    require(cfg, "INPUT", "MIN_SIZE_TRAIN CROP.SIZE", _SIDES)
    require(cfg, "INPUT", "RANDOM_FLIP", one_of(["horizontal", "vertical", "none"]))
    if cfg.INPUT.CROP.ENABLED:
        require(cfg, "INPUT.CROP", "TYPE", one_of(["relative_range"]))
    if cfg.DATASETS.PATH:
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ()


def follow_input_keys(cfg: CfgNode, records: list[ImageRecord]) -> None:
    """Fill in our size and augmentation, in place, to do to the median image what Detectron2's keys would."""
    keys, augment = cfg.INPUT, cfg.INPUT.AUGMENT
    sides = np.array([sorted((record.width, record.height)) for record in records])
    aspect = float(np.median(sides[:, 1] / sides[:, 0]))
    longer = min(keys.MIN_SIZE_TEST * aspect, keys.MAX_SIZE_TEST) or float(np.median(sides[:, 1]))
    zooms = np.minimum(np.array(keys.MIN_SIZE_TRAIN) * aspect, keys.MAX_SIZE_TRAIN) / longer
    augment.SCALE = augment.SCALE or np.clip([zooms.min(), zooms.max()], 0.1, 4).round(3).tolist()
    if not cfg.DETECTRON2_RECIPE:
        return
    size = max(32 * round(longer / 32), 64)
    if not keys.SIZE and keys.TILING.MODE != "on" and keys.TILING.SCALE in (0, 1):
        keys.SIZE = size
    if keys.RANDOM_FLIP != "horizontal":
        augment.HORIZONTAL_FLIP = 0.0
    if keys.RANDOM_FLIP == "vertical" and not augment.VERTICAL_FLIP:
        augment.VERTICAL_FLIP = 0.5
    if keys.CROP.ENABLED and not augment.CROP:
        augment.CROP, augment.CROP_MIN_SIDE = 1.0, float(min(*keys.CROP.SIZE, 1))
    overridden = "" if size == keys.SIZE else ", which your INPUT.SIZE or INPUT.TILING overrides"
    logger.info(
        f"This is a config for Detectron2, so it has that library's defaults. On these images its sizes mean "
        f"a longer side of {size} px{overridden}. INPUT.AUGMENT.SCALE is {augment.SCALE}."
    )
    unused = {
        "TEST.AUG": cfg.TEST.AUG.ENABLED,
        "TEST.EXPECTED_RESULTS": cfg.TEST.EXPECTED_RESULTS,
        "VIS_PERIOD": cfg.VIS_PERIOD,
        "SOLVER.EPOCHS, unless SOLVER.MAX_ITER is 0": cfg.SOLVER.MAX_ITER
        and _defaults()[1]["SOLVER.EPOCHS"] != cfg.SOLVER.EPOCHS,
    }
    if names := [name for name, given in unused.items() if given]:
        logger.warning(f"These keys have no effect here: {'; '.join(names)}.")


def refuse_unmarked_recipe(cfg: CfgNode) -> None:
    """Steps without their scheduler betray a recipe that was merged over our defaults."""
    solver = cfg.SOLVER
    if solver.STEPS and solver.LR_SCHEDULER_NAME != "WarmupMultiStepLR" and not cfg.DETECTRON2_RECIPE:
        raise UserError(
            "SOLVER.STEPS needs SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR. If this is a config for "
            "Detectron2, put `DETECTRON2_RECIPE: true` into its file and read it with load_config, or it "
            "would not get its own solver"
        )
