"""Refuses impossible values before any work starts."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from detectron2.config import CfgNode

from contreg_d2.errors import UserError

from .defaults import continuity_settings, default_config

_AUGMENT_SHARES = (
    "HORIZONTAL_FLIP VERTICAL_FLIP QUARTER_TURN CROP BRIGHTNESS CONTRAST MOSAIC MIXUP COPY_PASTE CLOSE_MOSAIC"
)


def _numbers(values: Any) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


_RULES: list[tuple[str, Callable[[Any], bool], list[str]]] = [
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        _under("SOLVER", "BASE_LR IMS_PER_BATCH EPOCHS CHECKPOINT_PERIOD KEEP_CHECKPOINTS GAMMA")
        + _under("SOLVER.CLIP_GRADIENTS", "CLIP_VALUE")
        + _under("TEST", "IMS_PER_BATCH DETECTIONS_PER_IMAGE")
        + _under("MODEL.DETR", "HIDDEN_DIM NUM_HEADS FEEDFORWARD_DIM DECODER_LAYERS SAMPLING_POINTS")
        + ["MODEL.DETR.NO_OBJECT_WEIGHT", "MODEL.DENSE.WIDTH"],
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        _under("SOLVER", "MAX_ITER MIN_ITER WARMUP_ITERS WARMUP_EPOCHS PATIENCE_EPOCHS BACKBONE_LR_FACTOR")
        + _under("SOLVER", "WEIGHT_DECAY WEIGHT_DECAY_NORM")
        + _under("TEST", "EVAL_PERIOD EVAL_EPOCHS")
        + _under("MODEL.DETR", "NUM_QUERIES ENCODER_LAYERS CLASS_WEIGHT L1_WEIGHT GIOU_WEIGHT DENSE_WEIGHT")
        + ["DATASETS.MAX_PIXELS", "MODEL.BACKBONE.FREEZE_AT", "MODEL.DENSE.NMS_SIGMA"],
    ),
    (
        "between 0 and 1",
        lambda value: 0 <= value <= 1,
        _under("INPUT.AUGMENT", _AUGMENT_SHARES) + _under("SOLVER", "FINAL_LR_FACTOR WARMUP_FACTOR"),
    ),
    (
        "above 0 and at most 1",
        lambda value: 0 < value <= 1,
        [
            "DATASETS.TRAIN_FRACTION",
            "INPUT.TILING.MIN_VISIBLE",
            "INPUT.AUGMENT.CROP_MIN_SIDE",
            "TEST.TARGET_RECALL",
            "MODEL.DENSE.NMS_IOU",
        ],
    ),
    (
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        _under("INPUT.TILING", "OVERLAP EMPTY_SHARE")
        + _under("SOLVER", "EMA_DECAY MOMENTUM")
        + ["MODEL.DETR.DROPOUT"],
    ),
    (
        "a multiple of 32 from 64 up, or 0 to follow the data",
        lambda v: v % 32 == 0 and (v >= 64 or not v),
        ["INPUT.SIZE"],
    ),
    ("below 2**32, and -1 for a random one", lambda value: -1 <= value < 2**32, ["SEED"]),
    ("True or False", lambda value: type(value) is bool or value is None, ["SOLVER.AMP.ENABLED"]),
    ("-1 or more", lambda value: value >= -1, ["DATALOADER.NUM_WORKERS"]),
    ("a list of numbers", _numbers, ["SOLVER.STEPS", "SOLVER.STEP_EPOCHS"]),
    ("three numbers", lambda v: len(v) == 3 and _numbers(v), ["MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"]),
    (
        "[smallest, largest], from 0.1 to 4",
        lambda v: len(v) == 2 and _numbers(v) and 0.1 <= v[0] <= v[1] <= 4,
        ["INPUT.AUGMENT.SCALE"],
    ),
    (
        "[low, high], or [] to follow the data",
        lambda v: not v or (len(v) == 2 and _numbers(v) and v[0] < v[1]),
        ["INPUT.INTENSITY_RANGE"],
    ),
]
_CHOICES = {
    "DATASETS.FORMAT": ("auto", "coco", "voc", "yolo", "labelme"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.TILING.MODE": ("auto", "on", "off"),
    "MODEL.DETR.CLASS_LOSS": ("softmax", "iou_aware"),
    "MODEL.DETR.QUERIES": ("learned", "proposed"),
    "SOLVER.OPTIMIZER": ("adamw", "sgd"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupCosineLR", "WarmupLinearLR", "WarmupMultiStepLR"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("norm", "value"),
}
# Detectron2 keys that this trainer does not read. Setting one in vain would go unnoticed.
_REPLACED = {
    **dict.fromkeys(
        _under("INPUT", "MIN_SIZE_TRAIN MAX_SIZE_TRAIN MIN_SIZE_TEST MAX_SIZE_TEST"), "use INPUT.SIZE"
    ),
    **dict.fromkeys(_under("INPUT", "RANDOM_FLIP CROP MIN_SIZE_TRAIN_SAMPLING"), "use INPUT.AUGMENT"),
    **dict.fromkeys(
        _under("SOLVER", "BIAS_LR_FACTOR WEIGHT_DECAY_BIAS WARMUP_METHOD REFERENCE_WORLD_SIZE")
        + _under("DATALOADER", "FILTER_EMPTY_ANNOTATIONS SAMPLER_TRAIN REPEAT_THRESHOLD")
        + _under("TEST", "AUG PRECISE_BN EXPECTED_RESULTS")
        + _under("MODEL", "MASK_ON KEYPOINT_ON LOAD_PROPOSALS"),
        "leave it out",
    ),
}


def validate(cfg: CfgNode) -> None:
    for expected, holds, keys in _RULES:
        for key in keys:
            if not holds(_value(cfg, key)):
                raise UserError(f"{key} must be {expected}, not {_value(cfg, key)!r}")
    for key, choices in _CHOICES.items():
        if _value(cfg, key) not in choices:
            raise UserError(f"{key} must be one of {', '.join(choices)}, not {_value(cfg, key)!r}")
    defaults = default_config()
    for key, advice in _REPLACED.items():
        if _value(cfg, key) != _value(defaults, key):
            raise UserError(f"{key} has no effect in contreg_d2; {advice}")
    try:
        regularised = continuity_settings(cfg) is not None
    except ValueError as error:
        name, complaint = str(error).split(" ", 1)
        raise UserError(f"MODEL.CONTINUITY.{name.upper()} {complaint}") from None
    if regularised and cfg.MODEL.META_ARCHITECTURE != "ContinuityDetector":
        raise UserError(
            "MODEL.CONTINUITY.METHOD needs MODEL.META_ARCHITECTURE ContinuityDetector; "
            "name the detector in MODEL.CONTINUITY.DETECTOR"
        )
    detr = cfg.MODEL.DETR
    if detr.HIDDEN_DIM % 8 or detr.HIDDEN_DIM % detr.NUM_HEADS:
        raise UserError("MODEL.DETR.HIDDEN_DIM must be a multiple of 8 and of MODEL.DETR.NUM_HEADS")


def _value(cfg: CfgNode, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)
