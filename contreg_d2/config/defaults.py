"""The keys that this project adds to Detectron2's config, and the defaults that it changes."""

from dataclasses import asdict, fields

from detectron2.config import CfgNode, get_cfg

from contreg_d2.continuity import ContinuitySettings

from .detector_keys import add_detector_keys

CONFIG_VERSION = 1


def add_contreg_config(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config. docs/config.md describes each."""
    cfg.CONTREG_VERSION = CONFIG_VERSION
    cfg.SEED = 0
    cfg.OUTPUT_DIR = ""  # output/<config's folder>/<config's name>
    _add_model_keys(cfg.MODEL)
    _add_detr_keys(cfg.MODEL)
    add_detector_keys(cfg.MODEL)
    _add_data_keys(cfg)
    _add_solver_keys(cfg)


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_contreg_config(cfg)
    return cfg


def continuity_settings(cfg: CfgNode) -> ContinuitySettings | None:
    keys = cfg.MODEL.CONTINUITY
    values = {field.name: keys[field.name.upper()] for field in fields(ContinuitySettings)}
    return None if keys.METHOD == "none" else ContinuitySettings(**values)


def _add_model_keys(model: CfgNode) -> None:
    model.DEVICE = "auto"
    model.META_ARCHITECTURE = "ContinuityDetector"
    model.NUM_CLASSES = 0  # set from the data
    model.PIXEL_MEAN = [123.675, 116.28, 103.53]
    model.PIXEL_STD = [58.395, 57.12, 57.375]

    model.CONTINUITY = CfgNode({name.upper(): value for name, value in asdict(ContinuitySettings()).items()})
    model.CONTINUITY.METHOD = "none"
    model.CONTINUITY.DETECTOR = "Detr"
    model.CONTINUITY.SOURCES = []

    model.TIMM = CfgNode()
    model.TIMM.NAME = "resnet18.a1_in1k"
    model.TIMM.PRETRAINED = True
    model.TIMM.OUT_FEATURES = ["res3", "res4", "res5"]
    model.TIMM.FREEZE_NORM = False

    model.DENSE = CfgNode()
    model.DENSE.WIDTH = 64
    model.DENSE.NMS_IOU = 0.7
    model.DENSE.NMS_SIGMA = 0.25


def _add_detr_keys(model: CfgNode) -> None:
    """The defaults are the original DETR."""
    detr = model.DETR = CfgNode()
    detr.IN_FEATURES = ["res5"]
    detr.NUM_QUERIES = 100  # 0: from the data
    detr.HIDDEN_DIM = 256
    detr.NUM_HEADS = 8
    detr.FEEDFORWARD_DIM = 2048
    detr.ENCODER_LAYERS = 6
    detr.DECODER_LAYERS = 6
    detr.DROPOUT = 0.1
    detr.AUXILIARY_LOSSES = True
    detr.CLASS_WEIGHT = 1.0
    detr.L1_WEIGHT = 5.0
    detr.GIOU_WEIGHT = 2.0
    detr.NO_OBJECT_WEIGHT = 0.1
    detr.CLASS_LOSS = "softmax"
    detr.QUERIES = "learned"
    detr.SAMPLING_POINTS = 4
    detr.DENSE_WEIGHT = 1.0


def _add_data_keys(cfg: CfgNode) -> None:
    cfg.DATASETS.PATH = ""
    cfg.DATASETS.FORMAT = "auto"
    cfg.DATASETS.GROUP_PATTERN = ""
    cfg.DATASETS.TRAIN_FRACTION = 1.0
    cfg.DATASETS.MAX_PIXELS = 0  # the reader's own limit

    cfg.DATALOADER.NUM_WORKERS = -1  # none on a CPU, 4 beside a GPU
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    cfg.DATALOADER.CACHE_DIR = ""  # OUTPUT_DIR

    cfg.INPUT.FORMAT = "RGB"
    cfg.INPUT.SIZE = 0  # from the data
    cfg.INPUT.INTENSITY_RANGE = []  # from the data

    tiling = cfg.INPUT.TILING = CfgNode()
    tiling.MODE = "auto"
    tiling.OVERLAP = 0.2
    tiling.EMPTY_SHARE = 0.3
    tiling.MIN_VISIBLE = 0.3

    augment = cfg.INPUT.AUGMENT = CfgNode()
    augment.HORIZONTAL_FLIP = 0.5
    augment.VERTICAL_FLIP = 0.0
    augment.QUARTER_TURN = 0.0
    augment.SCALE = [1.0, 1.0]
    augment.CROP = 0.0
    augment.CROP_MIN_SIDE = 0.6
    augment.BRIGHTNESS = 0.0
    augment.CONTRAST = 0.0
    augment.MOSAIC = 0.0
    augment.MIXUP = 0.0
    augment.COPY_PASTE = 0.0
    augment.CLOSE_MOSAIC = 0.0  # the last share of the run goes without mosaic, mixup and copy-paste


def _add_solver_keys(cfg: CfgNode) -> None:
    solver = cfg.SOLVER
    solver.OPTIMIZER = "adamw"
    solver.BASE_LR = 1e-4
    solver.BACKBONE_LR_FACTOR = 1.0
    solver.MAX_ITER = 0  # from EPOCHS and MIN_ITER
    solver.EPOCHS = 50.0
    solver.MIN_ITER = 0
    solver.LR_SCHEDULER_NAME = "WarmupCosineLR"
    solver.FINAL_LR_FACTOR = 0.01
    solver.STEPS = ()
    solver.STEP_EPOCHS = []
    solver.WARMUP_ITERS = 50
    solver.WARMUP_EPOCHS = 0.0
    solver.CLIP_GRADIENTS.CLIP_TYPE = "norm"
    solver.AMP.ENABLED = None  # by the processor
    solver.EMA_DECAY = 0.0
    solver.PATIENCE_EPOCHS = 0.0
    solver.CHECKPOINT_PERIOD = 200
    solver.KEEP_CHECKPOINTS = 2

    cfg.TEST.AMP = False
    cfg.TEST.EVAL_EPOCHS = 0.0
    cfg.TEST.IMS_PER_BATCH = 8
    cfg.TEST.TARGET_RECALL = 0.95
