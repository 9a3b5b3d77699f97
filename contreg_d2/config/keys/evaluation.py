"""When to validate, and how to score."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, require


def add_keys(cfg: CfgNode) -> None:
    cfg.TEST.AMP = False
    cfg.TEST.EVAL_EPOCHS = 0.0
    cfg.TEST.IMS_PER_BATCH = 8
    cfg.TEST.TARGET_RECALL = 0.95


def check(cfg: CfgNode) -> None:
    require(cfg, "TEST", "IMS_PER_BATCH DETECTIONS_PER_IMAGE", POSITIVE)
    require(cfg, "TEST", "EVAL_PERIOD EVAL_EPOCHS", NOT_NEGATIVE)
    require(cfg, "TEST", "TARGET_RECALL", POSITIVE_SHARE)
