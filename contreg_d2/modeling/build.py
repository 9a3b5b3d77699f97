"""From a config to a model on its device."""

import re

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from contreg_d2.config.checks import one_of, require
from contreg_d2.config.values import with_values
from contreg_d2.errors import UserError

from .wrapper import ContinuityDetector, build_detector


def resolve_device(name: str) -> torch.device:
    """The device for a value of MODEL.DEVICE: `auto` is a GPU if there is one."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"the device {name} was asked for, but PyTorch finds no CUDA device")
    return torch.device(name)


def build_model(cfg: CfgNode, *, pretrained: bool = True) -> ContinuityDetector:
    """The configured detector inside the wrapper, on MODEL.DEVICE. MODEL.WEIGHTS is not read.

    Args:
        cfg: with MODEL.NUM_CLASSES set, as in a run's config.
        pretrained: if false, nothing is downloaded: for a model that a checkpoint is about to fill.
    """
    device = resolve_device(cfg.MODEL.DEVICE)
    require(cfg, "MODEL.BACKBONE", "NAME", one_of([name for name, _ in BACKBONE_REGISTRY]))
    cfg = with_values(cfg, {"MODEL.TIMM.PRETRAINED": cfg.MODEL.TIMM.PRETRAINED and pretrained})
    if cfg.MODEL.META_ARCHITECTURE == "ContinuityDetector":
        model = ContinuityDetector(cfg)
    else:
        detector = build_detector(cfg, cfg.MODEL.META_ARCHITECTURE)
        model = ContinuityDetector(detector=detector, settings=None, sources=())
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
