"""How images meet the network: size, tiling and augmentation."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import BELOW_ONE, POSITIVE_SHARE, SHARE, Rule, are_numbers, one_of, require

_SIDE = Rule(
    "a multiple of 32 from 64 up, or 0 to follow the data", lambda v: v % 32 == 0 and (v >= 64 or not v)
)
_ZOOMS = Rule(
    "[smallest, largest], from 0.1 to 4",
    lambda v: len(v) == 2 and are_numbers(v) and 0.1 <= v[0] <= v[1] <= 4,
)
_INTENSITIES = Rule(
    "[low, high], or [] to follow the data",
    lambda v: not v or (len(v) == 2 and are_numbers(v) and v[0] < v[1]),
)


def add_keys(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place."""
    cfg.INPUT.FORMAT = "RGB"
    cfg.INPUT.SIZE = 0  # from the data
    cfg.INPUT.INTENSITY_RANGE = []  # from the data

    tiling = cfg.INPUT.TILING = CfgNode()
    tiling.MODE = "auto"
    tiling.SCALE = 1.0  # an image is resized by this before it is cut; 0: from the data
    tiling.WINDOW = 0  # the side of the tiles to predict on; 0: INPUT.SIZE, -1: from the data
    tiling.OVERLAP = 0.2
    tiling.EMPTY_SHARE = 0.3
    tiling.MIN_VISIBLE = 0.3

    augment = cfg.INPUT.AUGMENT = CfgNode()
    augment.HORIZONTAL_FLIP = 0.5
    augment.VERTICAL_FLIP = 0.0
    augment.QUARTER_TURN = 0.0
    augment.SCALE = [1.0, 1.0]
    augment.STRETCH = 0.0  # one side is shrunk by up to this share
    augment.CROP = 0.0
    augment.CROP_MIN_SIDE = 0.6
    augment.BRIGHTNESS = 0.0
    augment.CONTRAST = 0.0
    augment.MOSAIC = 0.0
    augment.MIXUP = 0.0
    augment.COPY_PASTE = 0.0
    augment.CLOSE_MOSAIC = 0.0  # the last share of the run goes without mosaic, mixup and copy-paste


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "INPUT", "FORMAT", one_of(["RGB", "BGR"]))
    require(cfg, "INPUT", "SIZE", _SIDE)
    window = Rule(
        "-1, 0, or a multiple of 32 from INPUT.SIZE up",
        lambda v: v in (-1, 0) or (v % 32 == 0 and v >= max(64, cfg.INPUT.SIZE)),
    )
    require(cfg, "INPUT.TILING", "WINDOW", window)
    require(
        cfg,
        "INPUT.TILING",
        "SCALE",
        Rule("from 0.01 to 2, or 0 to follow the data", lambda v: not v or 0.01 <= v <= 2),
    )
    require(cfg, "INPUT", "INTENSITY_RANGE", _INTENSITIES)
    require(cfg, "INPUT.TILING", "MODE", one_of(["auto", "on", "off"]))
    require(cfg, "INPUT.TILING", "OVERLAP EMPTY_SHARE", BELOW_ONE)
    require(cfg, "INPUT", "TILING.MIN_VISIBLE AUGMENT.CROP_MIN_SIDE", POSITIVE_SHARE)
    require(cfg, "INPUT.AUGMENT", "HORIZONTAL_FLIP VERTICAL_FLIP CROP BRIGHTNESS CONTRAST", SHARE)
    require(cfg, "INPUT.AUGMENT", "MOSAIC MIXUP COPY_PASTE CLOSE_MOSAIC", SHARE)
    require(cfg, "INPUT.AUGMENT", "STRETCH", BELOW_ONE)
    require(cfg, "INPUT.AUGMENT", "SCALE", _ZOOMS)
    turn = Rule("from 0 to 1, or -1 to follow the data", lambda v: v == -1 or 0 <= v <= 1)
    require(cfg, "INPUT.AUGMENT", "QUARTER_TURN", turn)
