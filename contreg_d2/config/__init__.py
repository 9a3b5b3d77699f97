"""Config keys, and loading and checking a config file."""

from .defaults import add_contreg_config
from .loading import load_config

__all__ = ["add_contreg_config", "load_config"]
