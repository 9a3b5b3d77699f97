"""Learning from unlabelled images and from false alarms."""

from detectron2.config import CfgNode

from contreg_d2.config.checks import NOT_NEGATIVE, Rule, are_numbers, require
from contreg_d2.errors import UserError

_SURVEYS = Rule(
    "a rising list of shares of the run, from 0 to below 1",
    lambda v: are_numbers(v) and list(v) == sorted(set(v)) and all(0 <= share < 1 for share in v),
)


def add_keys(cfg: CfgNode) -> None:
    """Add the keys with their defaults, in place. docs/teacher.md describes them."""
    teacher = cfg.TEACHER = CfgNode()
    teacher.SURVEYS = []  # no teacher
    teacher.WEIGHTS = ""  # the model itself
    teacher.IMS_PER_BATCH = 0  # as SOLVER.IMS_PER_BATCH
    teacher.MINING = True


def check(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    require(cfg, "TEACHER", "SURVEYS", _SURVEYS)
    require(cfg, "TEACHER", "IMS_PER_BATCH", NOT_NEGATIVE)
    if cfg.TEACHER.WEIGHTS and not cfg.TEACHER.SURVEYS:
        raise UserError("TEACHER.WEIGHTS needs TEACHER.SURVEYS, such as [0]; or use a _teacher.yaml config")
