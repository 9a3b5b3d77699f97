"""Continuity regularisation (arXiv 2608.17362). Needs torch and nothing else."""

from .attach import AttachedRegularizer
from .methods.differencing import differencing_loss
from .registry import ContinuityMethod, register_method
from .regularizer import ContinuityRegularizer
from .settings import ContinuitySettings
from .terms import Term
from .weights import region_weights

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
