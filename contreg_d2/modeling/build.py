"""From a config to a model on its device."""

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from contreg_d2.schema.values import one_of, require, with_values

from .devices import resolve_device
from .wrapper import ContinuityDetector, build_detector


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
