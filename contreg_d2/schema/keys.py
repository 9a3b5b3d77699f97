"""The keys that all detectors share, with their defaults and checks. Each detector adds its own."""

from dataclasses import asdict, fields
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, GeneralizedRCNN

from contreg_d2.continuity import ContinuitySettings
from contreg_d2.continuity.registry import default_settings
from contreg_d2.data.dataset.splits import Fold
from contreg_d2.data.formats import format_names
from contreg_d2.data.options import ReadOptions
from contreg_d2.errors import UserError
from contreg_d2.files import require_version
from contreg_d2.plugins import require_plugins

from .values import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_SHARE,
    SHARE,
    Rule,
    are_numbers,
    one_of,
    require,
    value_of,
)

CONFIG_VERSION = 2
WRAPPER, NO_DETECTOR = "ContinuityDetector", "NoDetector"
IMAGENET_MEAN, IMAGENET_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_REVISIONS = Rule(
    "a list of models on the hub with their commits, such as [[timm/resnet18.a1_in1k, 491b427b...]]",
    lambda pairs: all(isinstance(pair, list | tuple) and [*map(type, pair)] == [str, str] for pair in pairs),
)
_NORMS = ("BN", "SyncBN", "FrozenBN", "GN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N", "LN")
DATA_FOLDERS = ("DATASETS.PATH", "DATASETS.GOOD", "DATASETS.UNLABELLED")
_SIDE = Rule(
    "a multiple of 32 from 64 up, or 0 to follow the data", lambda v: v % 32 == 0 and (v >= 64 or not v)
)
_ZOOMS = Rule(
    "[smallest, largest], from 0.1 to 4",  # or empty, to follow INPUT.MIN_SIZE_TRAIN
    lambda v: not v or (len(v) == 2 and are_numbers(v) and 0.1 <= v[0] <= v[1] <= 4),
)
_BLOCKS = Rule(
    "a list of blocks, counted from 1", lambda v: bool(v) and all(type(n) is int and n > 0 for n in v)
)
_INTENSITIES = Rule(
    "[low, high], or [] to follow the data",
    lambda v: not v or (len(v) == 2 and are_numbers(v) and v[0] < v[1]),
)
_BY_CLASS = Rule(
    "a list of classes with thresholds from 0 to 1, such as [[pit, 0.3], [scratch, 0.5]]",
    lambda pairs: all(
        isinstance(pair, list | tuple)
        and len(pair) == 2
        and type(pair[1]) in (int, float)
        and 0 <= pair[1] <= 1
        for pair in pairs
    ),
)
_SURVEYS = Rule(
    "a rising list of shares of the run, from 0 to below 1",
    lambda v: are_numbers(v) and list(v) == sorted(set(v)) and all(0 <= share < 1 for share in v),
)
# Detectron2 keys that this trainer does not read. Setting one in vain would go unnoticed.
_REPLACED = [
    ("INPUT", "MIN_SIZE_TRAIN MAX_SIZE_TRAIN MIN_SIZE_TEST MAX_SIZE_TEST", "use INPUT.SIZE"),
    ("INPUT", "RANDOM_FLIP CROP MIN_SIZE_TRAIN_SAMPLING", "use INPUT.AUGMENT"),
    ("SOLVER", "BIAS_LR_FACTOR WEIGHT_DECAY_BIAS WARMUP_METHOD REFERENCE_WORLD_SIZE", "leave it out"),
    ("DATALOADER", "FILTER_EMPTY_ANNOTATIONS SAMPLER_TRAIN REPEAT_THRESHOLD", "leave it out"),
    ("TEST", "AUG PRECISE_BN EXPECTED_RESULTS", "leave it out"),
    ("MODEL", "KEYPOINT_ON LOAD_PROPOSALS", "leave it out"),
]


def add_keys(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place. docs/config.md leads to the description of each."""
    cfg.CONTREG_VERSION = CONFIG_VERSION
    cfg.PLUGINS = []
    cfg.DERIVED = []
    cfg.DETECTRON2_RECIPE = False  # see config/zoo.py
    _add_run_keys(cfg)
    _add_model_keys(cfg)
    _add_data_keys(cfg)
    _add_input_keys(cfg)
    _add_test_keys(cfg)
    _add_teacher_keys(cfg)


def validate(cfg: CfgNode) -> None:
    """Raise a `UserError` that names the first key whose value cannot work."""
    require_version(cfg.CONTREG_VERSION, CONFIG_VERSION, "CONTREG_VERSION")
    require_plugins(map(str, cfg.PLUGINS))
    _check_run_keys(cfg)
    _check_model_keys(cfg)
    _check_data_keys(cfg)
    _check_input_keys(cfg)
    _check_test_keys(cfg)
    _check_teacher_keys(cfg)
    defaults = get_cfg()
    add_keys(defaults)
    for prefix, names, advice in () if cfg.DETECTRON2_RECIPE else _REPLACED:
        for key in (f"{prefix}.{name}" for name in names.split()):
            if value_of(cfg, key) != value_of(defaults, key):
                raise UserError(f"{key} has no effect in contreg_d2; {advice}")
    if check := getattr(detector_class(cfg), "check_config", None):
        check(cfg)


def _add_run_keys(cfg: CfgNode) -> None:
    cfg.SEED = 0
    cfg.OUTPUT_DIR = ""  # output/<config's folder>/<config's name>

    cfg.DATALOADER.NUM_WORKERS = -1  # none on a CPU, 4 beside a GPU
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    cfg.DATALOADER.CACHE_DIR = ""  # OUTPUT_DIR

    solver = cfg.SOLVER
    solver.OPTIMIZER = "adamw"
    solver.BASE_LR = 1e-4
    solver.BACKBONE_LR_FACTOR = 1.0
    solver.MUON_LR_FACTOR = 1.0
    solver.MAX_ITER = 0  # from EPOCHS and MIN_ITER
    solver.EPOCHS = 50.0
    solver.MIN_ITER = 0
    solver.MAX_MINUTES = 0.0  # no time budget
    solver.NOMINAL_BATCH = 0  # no accumulation
    solver.LR_SCHEDULER_NAME = "WarmupCosineLR"
    solver.FINAL_LR_FACTOR = 0.01
    solver.STEPS = ()
    solver.STEP_EPOCHS = []
    solver.WARMUP_ITERS = 50
    solver.WARMUP_EPOCHS = 0.0
    solver.CLIP_GRADIENTS.CLIP_TYPE = "norm"
    solver.AMP.ENABLED = None  # by the device
    solver.EMA_DECAY = 0.0
    solver.PATIENCE_EPOCHS = 0.0
    solver.PATIENCE_MIN_AP = 10.0
    solver.CHECKPOINT_PERIOD = 200
    solver.KEEP_CHECKPOINTS = 2


def _check_run_keys(cfg: CfgNode) -> None:
    require(cfg, "", "SEED", Rule("below 2**32, and -1 for a random one", lambda v: -1 <= v < 2**32))
    require(cfg, "DATALOADER", "NUM_WORKERS", Rule("-1 or more", lambda v: v >= -1))
    require(cfg, "SOLVER", "BASE_LR IMS_PER_BATCH EPOCHS CHECKPOINT_PERIOD KEEP_CHECKPOINTS GAMMA", POSITIVE)
    require(cfg, "SOLVER", "MAX_ITER MIN_ITER WARMUP_ITERS WARMUP_EPOCHS PATIENCE_EPOCHS", NOT_NEGATIVE)
    require(cfg, "SOLVER", "MAX_MINUTES NOMINAL_BATCH PATIENCE_MIN_AP", NOT_NEGATIVE)
    require(cfg, "SOLVER", "BACKBONE_LR_FACTOR MUON_LR_FACTOR WEIGHT_DECAY WEIGHT_DECAY_NORM", NOT_NEGATIVE)
    require(cfg, "SOLVER", "FINAL_LR_FACTOR WARMUP_FACTOR", SHARE)
    require(cfg, "SOLVER", "EMA_DECAY MOMENTUM", BELOW_ONE)
    require(cfg, "SOLVER", "STEPS STEP_EPOCHS", Rule("a list of numbers", are_numbers))
    require(cfg, "SOLVER", "OPTIMIZER", one_of(["adamw", "muon", "sgd"]))
    require(
        cfg, "SOLVER", "LR_SCHEDULER_NAME", one_of(["WarmupCosineLR", "WarmupLinearLR", "WarmupMultiStepLR"])
    )
    require(cfg, "SOLVER.AMP", "ENABLED", Rule("True or False", lambda v: type(v) is bool or v is None))
    require(cfg, "SOLVER.CLIP_GRADIENTS", "CLIP_TYPE", one_of(["norm", "value"]))
    require(cfg, "SOLVER.CLIP_GRADIENTS", "CLIP_VALUE", POSITIVE)


def _add_model_keys(cfg: CfgNode) -> None:
    model = cfg.MODEL
    model.DEVICE = "auto"
    model.META_ARCHITECTURE = WRAPPER
    model.NUM_CLASSES = 0  # set from the data
    model.PIXEL_MEAN = list(IMAGENET_MEAN)
    model.PIXEL_STD = list(IMAGENET_STD)
    model.CPU_TUNING = True
    model.WEIGHTS_PARTS = []  # all
    model.REVISIONS = []  # of the pretrained weights; filled in

    model.CONTINUITY = CfgNode({name.upper(): value for name, value in default_settings().items()})
    model.CONTINUITY.METHOD = "none"
    model.CONTINUITY.DETECTOR = "Detr"
    model.CONTINUITY.SOURCES = []
    model.CONTINUITY.REGIONS = "box"
    model.CONTINUITY.STOP_ITER = 0  # never

    model.SURFACE = CfgNode()
    model.SURFACE.ENABLED = False
    model.SURFACE.WEIGHTS = "facebook/dinov2-small"
    model.SURFACE.BLOCKS = [4, 8]
    model.SURFACE.SCALE = 0.0  # from the data
    model.SURFACE.COMPONENTS = ["Memory", "Probe"]
    model.SURFACE.MEMORY_SIZE = 4096

    # Of the pyramid and head that several detectors share.
    model.DENSE_HEAD = CfgNode()
    model.DENSE_HEAD.ASSIGNMENT = "auto"
    model.DENSE_HEAD.LEVELS = "auto"

    model.TIMM = CfgNode()
    model.TIMM.NAME = "resnet18.a1_in1k"
    model.TIMM.PRETRAINED = True
    model.TIMM.OUT_FEATURES = ["res3", "res4", "res5"]
    model.TIMM.FREEZE_NORM = False
    model.TIMM.DROP_PATH = 0.0
    model.TIMM.VERSION = 2


def _check_model_keys(cfg: CfgNode) -> None:
    require(
        cfg, "MODEL", "PIXEL_MEAN PIXEL_STD", Rule("three numbers", lambda v: len(v) == 3 and are_numbers(v))
    )
    require(cfg, "MODEL", "REVISIONS", _REVISIONS)
    require(cfg, "MODEL.BACKBONE", "NAME", one_of([name for name, _ in BACKBONE_REGISTRY]))
    require(cfg, "MODEL.BACKBONE", "FREEZE_AT", NOT_NEGATIVE)
    require(cfg, "MODEL.DENSE_HEAD", "ASSIGNMENT", one_of(["auto", "centre", "overlap"]))
    require(cfg, "MODEL.DENSE_HEAD", "LEVELS", one_of(["auto", "given"]))
    require(cfg, "MODEL.SURFACE", "BLOCKS", _BLOCKS)
    require(cfg, "MODEL.SURFACE", "SCALE", Rule("up to 8, or 0 to follow the data", lambda v: 0 <= v <= 8))
    require(cfg, "MODEL.SURFACE", "MEMORY_SIZE", Rule("from 16 to 60000", lambda v: 16 <= v <= 60_000))
    require(cfg, "MODEL.TIMM", "DROP_PATH", BELOW_ONE)
    require(cfg, "MODEL.TIMM", "VERSION", one_of([1, 2]))
    require(cfg, "MODEL.RESNETS", "DEPTH", one_of([18, 34, 50, 101, 152]))
    require(cfg, "MODEL.RESNETS", "NUM_GROUPS WIDTH_PER_GROUP STEM_OUT_CHANNELS RES2_OUT_CHANNELS", POSITIVE)
    norm = Rule(f"one of {', '.join(_NORMS)}, or empty", lambda value: value in ("", *_NORMS))
    require(cfg, "MODEL", "RESNETS.NORM FPN.NORM RETINANET.NORM ROI_BOX_HEAD.NORM", norm)
    require(cfg, "MODEL.CONTINUITY", "STOP_ITER", NOT_NEGATIVE)
    require(cfg, "MODEL.CONTINUITY", "REGIONS", one_of(["box", "outline"]))
    if cfg.MODEL.CONTINUITY.REGIONS == "outline":
        require(cfg, "MODEL.CONTINUITY", "MASK_SCALE", Rule("1 with REGIONS outline", lambda v: v == 1))
        require(cfg, "MODEL.CONTINUITY", "BORDER_DISCOUNT", Rule("0 with REGIONS outline", lambda v: not v))
    if continuity_settings(cfg) is not None and cfg.MODEL.META_ARCHITECTURE != WRAPPER:
        raise UserError(
            f"MODEL.CONTINUITY.METHOD needs MODEL.META_ARCHITECTURE {WRAPPER}; "
            "name the detector in MODEL.CONTINUITY.DETECTOR"
        )
    detector = detector_class(cfg)
    if cfg.MODEL.MASK_ON and not getattr(detector, "learns_masks", issubclass(detector, GeneralizedRCNN)):
        raise UserError(
            f"MODEL.MASK_ON: {detector.__name__} has no mask head; use a dense, fast_detr or mask_rcnn config"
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


def needs_boxes(cfg: CfgNode) -> bool:
    """Whether the config trains a detector, and not the surface model alone."""
    return NO_DETECTOR not in (cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.CONTINUITY.DETECTOR)


def class_counts(cfg: CfgNode) -> dict[str, int]:
    """The keys from which Detectron2's own detectors take MODEL.NUM_CLASSES."""
    return dict.fromkeys(
        ["MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES"], cfg.MODEL.NUM_CLASSES
    )


def registered_detector(name: str) -> Any:
    """The class in Detectron2's META_ARCH_REGISTRY that has this name."""
    detectors = sorted(known for known, _ in META_ARCH_REGISTRY if known != WRAPPER)
    if name not in detectors:
        raise UserError(
            f"unknown detector {name}; the registered ones are {', '.join(detectors)}. "
            "For one from a plug-in, pass --plugin MODULE"
        )
    return META_ARCH_REGISTRY.get(name)


def _add_data_keys(cfg: CfgNode) -> None:
    cfg.DATASETS.PATH = ""
    cfg.DATASETS.GOOD = ""
    cfg.DATASETS.UNLABELLED = ""
    cfg.DATASETS.REST_UNLABELLED = False  # whether the images that TRAIN_FRACTION drops join them
    cfg.DATASETS.FORMAT = "auto"
    cfg.DATASETS.PLUGINS = []  # those that only the data needs; filled in
    cfg.DATASETS.GROUP_PATTERN = ""
    cfg.DATASETS.FOLDS = 0  # no cross-validation
    cfg.DATASETS.FOLD = 0
    cfg.DATASETS.TRAIN_FRACTION = 1.0
    cfg.DATASETS.MAX_PIXELS = 0  # the reader's own limit
    for name, default in asdict(ReadOptions()).items():
        cfg.DATASETS[name.upper()] = default


def _check_data_keys(cfg: CfgNode) -> None:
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


def _add_input_keys(cfg: CfgNode) -> None:
    cfg.INPUT.FORMAT = "RGB"
    cfg.INPUT.SIZE = 0  # from the data
    cfg.INPUT.INTENSITY_RANGE = []  # from the data
    cfg.INPUT.MM_PER_PIXEL = 0.0  # of the image files; 0: not known

    tiling = cfg.INPUT.TILING = CfgNode()
    tiling.MODE = "auto"
    tiling.SCALE = 1.0  # an image is resized by this before it is cut; 0: from the data
    tiling.KEEP_DETAIL = True  # whether SCALE 0 heeds how sharp the small defects are
    tiling.WINDOW = -1  # the side of the tiles to predict on; 0: INPUT.SIZE, -1: from the data
    tiling.OVERLAP = 0.2
    tiling.EMPTY_SHARE = 0.3
    tiling.MIN_VISIBLE = 0.3

    augment = cfg.INPUT.AUGMENT = CfgNode()
    augment.HORIZONTAL_FLIP = 0.5
    augment.VERTICAL_FLIP = 0.0
    augment.QUARTER_TURN = 0.0
    augment.SCALE = [1.0, 1.0]
    augment.STRETCH = 0.0  # one side is shrunk by up to this share
    augment.WARP = 0.0
    augment.CROP = 0.0
    augment.CROP_MIN_SIDE = 0.6
    augment.BRIGHTNESS = 0.0
    augment.CONTRAST = 0.0
    augment.MOSAIC = 0.0
    augment.MIXUP = 0.0
    augment.COPY_PASTE = 0.0
    augment.CLOSE_MOSAIC = 0.0  # the last share of the run goes without mosaic, mixup and copy-paste
    augment.CLOSE_SCALE = 0.0  # likewise without SCALE and STRETCH; -1: from the data


def _check_input_keys(cfg: CfgNode) -> None:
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
    require(cfg, "INPUT", "MM_PER_PIXEL", NOT_NEGATIVE)
    require(cfg, "INPUT.TILING", "MODE", one_of(["auto", "on", "off"]))
    require(cfg, "INPUT.TILING", "OVERLAP EMPTY_SHARE", BELOW_ONE)
    require(cfg, "INPUT", "TILING.MIN_VISIBLE AUGMENT.CROP_MIN_SIDE", POSITIVE_SHARE)
    require(cfg, "INPUT.AUGMENT", "HORIZONTAL_FLIP VERTICAL_FLIP WARP CROP BRIGHTNESS CONTRAST", SHARE)
    require(cfg, "INPUT.AUGMENT", "MOSAIC MIXUP COPY_PASTE CLOSE_MOSAIC", SHARE)
    require(cfg, "INPUT.AUGMENT", "STRETCH", BELOW_ONE)
    require(cfg, "INPUT.AUGMENT", "SCALE", _ZOOMS)
    share = Rule("from 0 to 1, or -1 to follow the data", lambda v: v == -1 or 0 <= v <= 1)
    require(cfg, "INPUT.AUGMENT", "QUARTER_TURN CLOSE_SCALE", share)


def _add_test_keys(cfg: CfgNode) -> None:
    cfg.TEST.AMP = False
    cfg.TEST.EVAL_EPOCHS = 0.0
    cfg.TEST.IMS_PER_BATCH = 8
    cfg.TEST.TARGET_RECALL = 0.95
    cfg.TEST.PART_RATES = True

    rule = cfg.TEST.RULE = CfgNode()
    rule.THRESHOLD = 0.0
    rule.PER_CLASS = False
    rule.CLASS_THRESHOLDS = []
    rule.MIN_SIZE = 0.0
    rule.LIMITS = ""  # a JSON file of least sizes in millimetres, and zones
    rule.ONE_PER_PLACE = False
    rule.REVIEW_THRESHOLD = 0.0
    rule.ESCAPE_RATE = 0.0
    rule.REVIEW = False
    rule.SURFACE_STOPS = 0.05


def _check_test_keys(cfg: CfgNode) -> None:
    require(cfg, "TEST", "IMS_PER_BATCH DETECTIONS_PER_IMAGE", POSITIVE)
    require(cfg, "TEST", "EVAL_PERIOD EVAL_EPOCHS", NOT_NEGATIVE)
    require(cfg, "TEST", "TARGET_RECALL", POSITIVE_SHARE)
    require(cfg, "TEST.RULE", "THRESHOLD REVIEW_THRESHOLD", SHARE)
    require(cfg, "TEST.RULE", "CLASS_THRESHOLDS", _BY_CLASS)
    require(cfg, "TEST.RULE", "SURFACE_STOPS", Rule("a share, such as 0.05 for 5 %", BELOW_ONE.holds))
    require(cfg, "TEST.RULE", "MIN_SIZE", NOT_NEGATIVE)
    require(cfg, "TEST.RULE", "ESCAPE_RATE", Rule("a share, such as 0.05 for 5 %", BELOW_ONE.holds))
    if cfg.TEST.RULE.REVIEW and not cfg.TEST.RULE.ESCAPE_RATE:
        raise UserError(
            "TEST.RULE.REVIEW needs TEST.RULE.ESCAPE_RATE, which sets where the review band starts"
        )


def _add_teacher_keys(cfg: CfgNode) -> None:
    teacher = cfg.TEACHER = CfgNode()
    teacher.SURVEYS = []  # no teacher
    teacher.WEIGHTS = ""  # the model itself
    teacher.IMS_PER_BATCH = 0  # as SOLVER.IMS_PER_BATCH
    teacher.MINING = True


def _check_teacher_keys(cfg: CfgNode) -> None:
    require(cfg, "TEACHER", "SURVEYS", _SURVEYS)
    require(cfg, "TEACHER", "IMS_PER_BATCH", NOT_NEGATIVE)
    if cfg.TEACHER.WEIGHTS and not cfg.TEACHER.SURVEYS:
        raise UserError("TEACHER.WEIGHTS needs TEACHER.SURVEYS, such as [0]; or use a _teacher.yaml config")
