"""When to validate, how to score, and how to choose the acceptance rule."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import BELOW_ONE, NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, SHARE, Rule, require
from contreg_d2.errors import UserError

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


def add_keys(cfg: CfgNode) -> None:
    """Add this project's keys under TEST."""
    cfg.TEST.AMP = False
    cfg.TEST.EVAL_EPOCHS = 0.0
    cfg.TEST.IMS_PER_BATCH = 8
    cfg.TEST.TARGET_RECALL = 0.95

    rule = cfg.TEST.RULE = CfgNode()
    rule.THRESHOLD = 0.0
    rule.PER_CLASS = False
    rule.CLASS_THRESHOLDS = []
    rule.MIN_SIZE = 0.0
    rule.ONE_PER_PLACE = False
    rule.REVIEW_THRESHOLD = 0.0
    rule.ESCAPE_RATE = 0.0
    rule.REVIEW = False


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for a value that cannot work."""
    require(cfg, "TEST", "IMS_PER_BATCH DETECTIONS_PER_IMAGE", POSITIVE)
    require(cfg, "TEST", "EVAL_PERIOD EVAL_EPOCHS", NOT_NEGATIVE)
    require(cfg, "TEST", "TARGET_RECALL", POSITIVE_SHARE)
    require(cfg, "TEST.RULE", "THRESHOLD REVIEW_THRESHOLD", SHARE)
    require(cfg, "TEST.RULE", "CLASS_THRESHOLDS", _BY_CLASS)
    require(cfg, "TEST.RULE", "MIN_SIZE", NOT_NEGATIVE)
    require(cfg, "TEST.RULE", "ESCAPE_RATE", Rule("a share, such as 0.05 for 5 %", BELOW_ONE.holds))
    if cfg.TEST.RULE.REVIEW and not cfg.TEST.RULE.ESCAPE_RATE:
        raise UserError(
            "TEST.RULE.REVIEW needs TEST.RULE.ESCAPE_RATE, which sets where the review band starts"
        )
