"""The model of normal surface: frozen DINOv2 features, and components that score each patch."""

from .components import SURFACE_REGISTRY, Memory, Probe
from .patches import Patches

__all__ = ["SURFACE_REGISTRY", "Memory", "Patches", "Probe"]
