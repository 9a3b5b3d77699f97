"""From a config to a model on its device."""

import re

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from contreg_d2.errors import UserError

from .wrapper import ContinuityDetector, build_detector


def resolve_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"the device {name} was asked for, but PyTorch finds no CUDA device")
    return torch.device(name)


def build_model(cfg: CfgNode, *, pretrained: bool = True) -> ContinuityDetector:
    """The configured detector inside the wrapper. MODEL.NUM_CLASSES must be set; MODEL.WEIGHTS is not read.

    Without `pretrained`, nothing is downloaded: for a model that a checkpoint is about to fill.
    """
    device = resolve_device(cfg.MODEL.DEVICE)
    if cfg.MODEL.BACKBONE.NAME not in BACKBONE_REGISTRY:
        known = ", ".join(name for name, _ in BACKBONE_REGISTRY)
        raise UserError(f"MODEL.BACKBONE.NAME must be one of {known}, not {cfg.MODEL.BACKBONE.NAME!r}")
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.TIMM.PRETRAINED &= pretrained
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = cfg.MODEL.NUM_CLASSES
    if cfg.MODEL.META_ARCHITECTURE == "ContinuityDetector":
        model = ContinuityDetector(cfg)
    else:
        detector = build_detector(cfg, cfg.MODEL.META_ARCHITECTURE)
        model = ContinuityDetector(detector=detector, settings=None, sources=())
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
