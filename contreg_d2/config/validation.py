"""Refuses impossible values before any work starts."""

from detectron2.config import CfgNode

from contreg_d2.errors import UserError
from contreg_d2.plugins import require_plugins

from .checks import value_of
from .defaults import default_config
from .keys import GROUPS
from .keys.model import detector_class

# Detectron2 keys that this trainer does not read. Setting one in vain would go unnoticed.
_REPLACED = [
    ("INPUT", "MIN_SIZE_TRAIN MAX_SIZE_TRAIN MIN_SIZE_TEST MAX_SIZE_TEST", "use INPUT.SIZE"),
    ("INPUT", "RANDOM_FLIP CROP MIN_SIZE_TRAIN_SAMPLING", "use INPUT.AUGMENT"),
    ("SOLVER", "BIAS_LR_FACTOR WEIGHT_DECAY_BIAS WARMUP_METHOD REFERENCE_WORLD_SIZE", "leave it out"),
    ("DATALOADER", "FILTER_EMPTY_ANNOTATIONS SAMPLER_TRAIN REPEAT_THRESHOLD", "leave it out"),
    ("TEST", "AUG PRECISE_BN EXPECTED_RESULTS", "leave it out"),
    ("MODEL", "MASK_ON KEYPOINT_ON LOAD_PROPOSALS", "leave it out"),
]


def validate(cfg: CfgNode) -> None:
    """Raise a `UserError` that names the first key whose value cannot work."""
    defaults = default_config()
    require_plugins(map(str, cfg.PLUGINS))
    for group in GROUPS:
        group.check(cfg)
    for prefix, names, advice in _REPLACED:
        for key in (f"{prefix}.{name}" for name in names.split()):
            if value_of(cfg, key) != value_of(defaults, key):
                raise UserError(f"{key} has no effect in contreg_d2; {advice}")
    if check := getattr(detector_class(cfg), "check_config", None):
        check(cfg)
