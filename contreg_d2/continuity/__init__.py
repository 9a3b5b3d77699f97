"""Continuity regularisation (arXiv 2608.17362). Needs torch and nothing else."""

from .methods.differencing import differencing_loss
from .registry import ContinuityMethod, ContinuitySettings, register_method
from .regularizer import AttachedRegularizer, ContinuityRegularizer
from .terms import Term, region_weights

__all__ = [
    "AttachedRegularizer",
    "ContinuityMethod",
    "ContinuityRegularizer",
    "ContinuitySettings",
    "Term",
    "differencing_loss",
    "region_weights",
    "register_method",
]
