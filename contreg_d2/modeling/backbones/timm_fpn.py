"""Detectron2's feature pyramids over a timm network, for Faster R-CNN and RetinaNet."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import nn

from contreg_d2.errors import UserError

from .timm_backbone import TimmBackbone, build_timm_backbone, timm_builder


@timm_builder
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Adds p6 by subsampling p5."""
    return _pyramid(cfg, _bottom_up(cfg, input_shape), LastLevelMaxPool())


@timm_builder
def build_retinanet_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Adds p6 and p7 by convolutions on res5."""
    bottom_up = _bottom_up(cfg, input_shape)
    top = LastLevelP6P7(bottom_up.output_shape()["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    return _pyramid(cfg, bottom_up, top)


def _bottom_up(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    levels, offered = list(cfg.MODEL.FPN.IN_FEATURES), cfg.MODEL.TIMM.OUT_FEATURES
    consecutive = [f"res{level}" for level in range(6 - len(levels), 6)]
    if not levels or levels != consecutive or not set(levels) <= set(offered):
        raise UserError(
            "MODEL.FPN.IN_FEATURES must be consecutive maps of MODEL.TIMM.OUT_FEATURES "
            f"that end in res5, not {levels}"
        )
    return build_timm_backbone(cfg, input_shape)


def _pyramid(cfg: CfgNode, bottom_up: TimmBackbone, top: nn.Module) -> FPN:
    keys = cfg.MODEL.FPN
    return FPN(bottom_up, keys.IN_FEATURES, keys.OUT_CHANNELS, keys.NORM, top, keys.FUSE_TYPE)
