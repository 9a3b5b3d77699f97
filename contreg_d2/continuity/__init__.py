"""Continuity regularisation (arXiv 2608.17362). Needs torch and nothing else."""

from .attach import AttachedRegularizer
from .differencing import differencing_loss
from .regularizer import ContinuityRegularizer
from .settings import ContinuitySettings
from .weights import region_weights

__all__ = [
    "AttachedRegularizer",
    "ContinuityRegularizer",
    "ContinuitySettings",
    "differencing_loss",
    "region_weights",
]
