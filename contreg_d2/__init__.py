"""Continuity-regularised surface defect detection on Detectron2."""
