"""The wrapper, the regulariser and the backbone. Each detector adds its own keys."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

from contreg_d2.config.checks import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Rule, are_numbers, one_of, require
from contreg_d2.continuity import ContinuitySettings
from contreg_d2.continuity.settings import default_settings
from contreg_d2.errors import UserError

WRAPPER = "ContinuityDetector"
IMAGENET_MEAN, IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_NORMS = ("BN", "SyncBN", "FrozenBN", "GN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N", "LN")


def add_keys(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    model = cfg.MODEL
    model.DEVICE = "auto"
    model.META_ARCHITECTURE = WRAPPER
    model.NUM_CLASSES = 0  # set from the data
    model.PIXEL_MEAN = list(IMAGENET_MEAN)
    model.PIXEL_STD = list(IMAGENET_STD)
    model.CPU_TUNING = True

    model.CONTINUITY = CfgNode({name.upper(): value for name, value in default_settings().items()})
    model.CONTINUITY.METHOD = "none"
    model.CONTINUITY.DETECTOR = "Detr"
    model.CONTINUITY.SOURCES = []
    model.CONTINUITY.REGIONS = "box"

    # Of the pyramid and head that several detectors share.
    model.DENSE_HEAD = CfgNode()
    model.DENSE_HEAD.ASSIGNMENT = "centre"
    model.DENSE_HEAD.LEVELS = "given"

    model.TIMM = CfgNode()
    model.TIMM.NAME = "resnet18.a1_in1k"
    model.TIMM.PRETRAINED = True
    model.TIMM.OUT_FEATURES = ["res3", "res4", "res5"]
    model.TIMM.FREEZE_NORM = False
    model.TIMM.DROP_PATH = 0.0
    model.TIMM.VERSION = 2


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(
        cfg, "MODEL", "PIXEL_MEAN PIXEL_STD", Rule("three numbers", lambda v: len(v) == 3 and are_numbers(v))
    )
    require(cfg, "MODEL.BACKBONE", "NAME", one_of([name for name, _ in BACKBONE_REGISTRY]))
    require(cfg, "MODEL.BACKBONE", "FREEZE_AT", NOT_NEGATIVE)
    require(cfg, "MODEL.DENSE_HEAD", "ASSIGNMENT", one_of(["auto", "centre", "overlap"]))
    require(cfg, "MODEL.DENSE_HEAD", "LEVELS", one_of(["auto", "given"]))
    require(cfg, "MODEL.TIMM", "DROP_PATH", BELOW_ONE)
    require(cfg, "MODEL.TIMM", "VERSION", one_of([1, 2]))
    require(cfg, "MODEL.RESNETS", "DEPTH", one_of([18, 34, 50, 101, 152]))
    require(cfg, "MODEL.RESNETS", "NUM_GROUPS WIDTH_PER_GROUP STEM_OUT_CHANNELS RES2_OUT_CHANNELS", POSITIVE)
    norm = Rule(f"one of {', '.join(_NORMS)}, or empty", lambda value: value in ("", *_NORMS))
    require(cfg, "MODEL", "RESNETS.NORM FPN.NORM RETINANET.NORM ROI_BOX_HEAD.NORM", norm)
    require(cfg, "MODEL.CONTINUITY", "REGIONS", one_of(["box", "outline"]))
    if cfg.MODEL.CONTINUITY.REGIONS == "outline":
        require(cfg, "MODEL.CONTINUITY", "MASK_SCALE", Rule("1 with REGIONS outline", lambda v: v == 1))
        require(cfg, "MODEL.CONTINUITY", "BORDER_DISCOUNT", Rule("0 with REGIONS outline", lambda v: not v))
    if continuity_settings(cfg) is not None and cfg.MODEL.META_ARCHITECTURE != WRAPPER:
        raise UserError(
            f"MODEL.CONTINUITY.METHOD needs MODEL.META_ARCHITECTURE {WRAPPER}; "
            "name the detector in MODEL.CONTINUITY.DETECTOR"
        )


def continuity_settings(cfg: CfgNode) -> ContinuitySettings | None:
    """The keys under MODEL.CONTINUITY as settings, or None if the regulariser is off."""
    keys = cfg.MODEL.CONTINUITY
    if keys.METHOD == "none":
        return None
    try:
        return ContinuitySettings(**{n: keys[n.upper()] for n in default_settings() if n.upper() in keys})
    except ValueError as error:
        name, _, complaint = str(error).partition(" ")
        key = (
            f"MODEL.CONTINUITY.{name.upper()} {complaint}"
            if name.upper() in keys
            else f"MODEL.CONTINUITY: {error}"
        )
        raise UserError(key) from None


def detector_class(cfg: CfgNode) -> Any:
    """The registered class of the config's detector, whether or not it is wrapped."""
    wrapped = cfg.MODEL.META_ARCHITECTURE == WRAPPER
    return registered_detector(cfg.MODEL.CONTINUITY.DETECTOR if wrapped else cfg.MODEL.META_ARCHITECTURE)


def registered_detector(name: str) -> Any:
    """The class in Detectron2's META_ARCH_REGISTRY that has this name."""
    detectors = sorted(known for known, _ in META_ARCH_REGISTRY if known != WRAPPER)
    if name not in detectors:
        raise UserError(
            f"unknown detector {name}; the registered ones are {', '.join(detectors)}. "
            "For one from a plug-in, pass --plugin MODULE"
        )
    return META_ARCH_REGISTRY.get(name)
