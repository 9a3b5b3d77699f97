"""Continuity-regularised surface defect detection on Detectron2."""

import sys

from .moved import OldPaths

sys.meta_path.insert(0, OldPaths())
