"""Networks from an image to feature maps, registered with Detectron2."""

from . import timm_backbone, timm_fpn  # noqa: F401
