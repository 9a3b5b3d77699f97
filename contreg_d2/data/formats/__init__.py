"""Label formats. Each module here that calls `register_format` is found when the package is imported."""

import importlib
import pkgutil

from contreg_d2.data.findings import Findings, Malformed

from .registry import Entry, Labels, categories_by_name, format_names, read_labels, register_format
from .shapes import Box
from .tree import Tree

__all__ = [
    "Box",
    "Entry",
    "Findings",
    "Labels",
    "Malformed",
    "Tree",
    "categories_by_name",
    "format_names",
    "read_labels",
    "register_format",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
