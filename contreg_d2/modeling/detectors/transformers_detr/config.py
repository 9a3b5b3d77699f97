"""The keys under MODEL.TRANSFORMERS."""

import logging

from detectron2.config import CfgNode

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.backbones import timm_backbone
from contreg_d2.schema.values import BELOW_ONE, POSITIVE, Rule, one_of, require

logger = logging.getLogger(__name__)


def add_config(cfg: CfgNode) -> None:
    """The defaults are the published Deformable DETR."""
    keys = cfg.MODEL.TRANSFORMERS = CfgNode()
    keys.TYPE = "deformable_detr"
    keys.NUM_QUERIES = 300
    keys.HIDDEN_DIM = 256
    keys.NUM_HEADS = 8
    keys.FEEDFORWARD_DIM = 1024
    keys.ENCODER_LAYERS = 6
    keys.DECODER_LAYERS = 6
    keys.DROPOUT = 0.1
    keys.AUXILIARY_LOSSES = True


def check_config(cfg: CfgNode) -> None:
    """Raise a `UserError` for the first of these keys whose value cannot work."""
    group, keys = "MODEL.TRANSFORMERS", cfg.MODEL.TRANSFORMERS
    require(cfg, group, "TYPE", one_of(["deformable_detr", "conditional_detr", "rt_detr"]))
    require(cfg, group, "NUM_QUERIES NUM_HEADS FEEDFORWARD_DIM ENCODER_LAYERS DECODER_LAYERS", POSITIVE)
    if keys.TYPE != "rt_detr":  # the others cannot be built, or leave parameters unused, with one layer
        require(cfg, group, "DECODER_LAYERS", Rule("2 or more", lambda layers: layers > 1))
    require(cfg, group, "DROPOUT", BELOW_ONE)
    width = Rule(
        f"at least 64, and a multiple of 32 and of {group}.NUM_HEADS",
        lambda value: value >= 64 and value % 32 == 0 and value % keys.NUM_HEADS == 0,
    )
    require(cfg, group, "HIDDEN_DIM", width)


def adapt_config(cfg: CfgNode, advice: Advice) -> None:
    """Give the backbone its normalisation, and warn if the queries are too few."""
    timm_backbone.adapt_config(cfg)
    if advice.most_boxes > (queries := cfg.MODEL.TRANSFORMERS.NUM_QUERIES):
        logger.warning(
            f"An input has {advice.most_boxes} boxes, but MODEL.TRANSFORMERS.NUM_QUERIES is {queries}."
        )
