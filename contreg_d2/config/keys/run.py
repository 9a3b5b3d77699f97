"""The run as a whole: its folder, loader, optimiser and schedule."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Rule,
    are_numbers,
    one_of,
    require,
)


def add_keys(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place. docs/training.md describes them."""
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
    solver.CHECKPOINT_PERIOD = 200
    solver.KEEP_CHECKPOINTS = 2


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "", "SEED", Rule("below 2**32, and -1 for a random one", lambda v: -1 <= v < 2**32))
    require(cfg, "DATALOADER", "NUM_WORKERS", Rule("-1 or more", lambda v: v >= -1))
    require(cfg, "SOLVER", "BASE_LR IMS_PER_BATCH EPOCHS CHECKPOINT_PERIOD KEEP_CHECKPOINTS GAMMA", POSITIVE)
    require(cfg, "SOLVER", "MAX_ITER MIN_ITER WARMUP_ITERS WARMUP_EPOCHS PATIENCE_EPOCHS", NOT_NEGATIVE)
    require(cfg, "SOLVER", "MAX_MINUTES NOMINAL_BATCH", NOT_NEGATIVE)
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
