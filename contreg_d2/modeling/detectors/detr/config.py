"""The keys under MODEL.DETR. docs/detectors.md describes each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.config import CfgNode

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.heads import config as head_config
from contreg_d2.schema.values import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Rule, one_of, require

logger = logging.getLogger(__name__)


def add_config(cfg: CfgNode) -> None:
    """The defaults are the original DETR."""
    detr = cfg.MODEL.DETR = CfgNode()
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


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    group, heads = "MODEL.DETR", cfg.MODEL.DETR.NUM_HEADS
    require(cfg, group, "HIDDEN_DIM NUM_HEADS FEEDFORWARD_DIM DECODER_LAYERS", POSITIVE)
    require(cfg, group, "SAMPLING_POINTS NO_OBJECT_WEIGHT", POSITIVE)
    require(cfg, group, "NUM_QUERIES ENCODER_LAYERS", NOT_NEGATIVE)
    require(cfg, group, "CLASS_WEIGHT L1_WEIGHT GIOU_WEIGHT DENSE_WEIGHT", NOT_NEGATIVE)
    require(cfg, group, "DROPOUT", BELOW_ONE)
    require(cfg, group, "CLASS_LOSS", one_of(["softmax", "iou_aware"]))
    require(cfg, group, "QUERIES", one_of(["learned", "proposed"]))
    width = Rule(f"a multiple of 8 and of {group}.NUM_HEADS", lambda v: v % 8 == 0 and v % heads == 0)
    require(cfg, group, "HIDDEN_DIM", width)


def inherit_config(cfg: CfgNode, earlier: CfgNode) -> None:
    """Take the levels and the assignment of the checkpoint to start from."""
    with _reading_every_level(cfg):
        head_config.inherit_config(cfg, earlier)


def adapt_config(cfg: CfgNode, advice: Advice) -> None:
    """Fill in the levels and the number of queries, and warn if the queries are too few."""
    with _reading_every_level(cfg):
        head_config.adapt_config(cfg, advice)
    keys = cfg.MODEL.DETR
    keys.NUM_QUERIES = keys.NUM_QUERIES or advice.queries
    if advice.most_boxes > keys.NUM_QUERIES:
        logger.warning(
            f"An input has {advice.most_boxes} boxes, but MODEL.DETR.NUM_QUERIES is {keys.NUM_QUERIES}."
        )


@contextmanager
def _reading_every_level(cfg: CfgNode) -> Iterator[None]:
    """The levels may change in the block only if proposed queries read them all, and go on doing so."""
    keys, timm = cfg.MODEL.DETR, cfg.MODEL.TIMM
    follows = keys.QUERIES == "proposed" and list(keys.IN_FEATURES) == list(timm.OUT_FEATURES)
    if not follows:
        cfg.MODEL.DENSE_HEAD.LEVELS = "given"
    yield
    if follows:
        keys.IN_FEATURES = list(timm.OUT_FEATURES)
