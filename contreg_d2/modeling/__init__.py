"""Importing this package registers its detectors and backbones with Detectron2."""

from . import backbones, detectors  # noqa: F401
from .detector import Detector, FeatureMap, InputSpec
from .detectors.detr.criterion import CRITERION_REGISTRY, MATCHER_REGISTRY, HungarianMatcher, SetCriterion
from .heads.dense import DenseHead
from .heads.dense_loss import dense_losses
from .ops.selection import Suppression
from .wrapper import ContinuityDetector, build_model

__all__ = [
    "CRITERION_REGISTRY",
    "MATCHER_REGISTRY",
    "ContinuityDetector",
    "DenseHead",
    "Detector",
    "FeatureMap",
    "HungarianMatcher",
    "InputSpec",
    "SetCriterion",
    "Suppression",
    "build_model",
    "dense_losses",
]
