"""Where released modules and names have gone. Their old import paths keep working through these tables.

A path that starts with a dot is within this package.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# The modules inside a package move with it, unless they have a line of their own.
MODULES = {
    ".benchmark": "benchmarks",
    ".checkpoint": ".runs.checkpoint",
    ".commands.benchmark": "benchmarks.command",
    ".config.detector_keys": ".config.keys.model",
    ".continuity.differencing": ".continuity.methods.differencing",
    ".continuity.multi_continuity": ".continuity.methods.multi_continuity",
    ".continuity.smoothing": ".continuity.methods.smoothing",
    ".data.advice": ".data.dataset.advice",
    ".data.augment": ".data.sampling.augment",
    ".data.cache": ".data.sampling.cache",
    ".data.catalog": ".data.dataset.catalog",
    ".data.checks": ".data.dataset.checks",
    ".data.coco_export": ".data.dataset.coco_export",
    ".data.decoding": ".runtime.decoding",
    ".data.drawing": ".runtime.drawing",
    ".data.folder": ".data.dataset.folder",
    ".data.groups": ".data.dataset.groups",
    ".data.images": ".runtime.images",
    ".data.listing": ".runtime.listing",
    ".data.own_splits": ".data.dataset.own_splits",
    ".data.preview": ".data.dataset.preview",
    ".data.readers": ".data.formats",
    ".data.splits": ".data.dataset.splits",
    ".data.stream": ".data.sampling.stream",
    ".data.summary": ".data.dataset.summary",
    ".data.synthetic": ".data.dataset.synthetic",
    ".data.tiling": ".runtime.windows",
    ".engine.run_folder": ".runs.folder",
    ".inference.batch": ".runtime.batch",
    ".inference.detections": ".runtime.detections",
    ".inference.merging": ".runtime.merging",
    ".modeling.dense": ".modeling.detectors.dense",
    ".modeling.dense.head": ".modeling.heads.dense",
    ".modeling.dense.loss": ".modeling.heads.dense_loss",
    ".modeling.dense.pyramid": ".modeling.heads.pyramid",
    ".modeling.detr.dropout": ".modeling.ops.cpu_tuning",
    ".modeling.detectron2_weights": ".modeling.weights.detectron2_files",
    ".modeling.detr": ".modeling.detectors.detr",
    ".modeling.families": ".modeling.detectors",
    ".modeling.foreign_weights": ".modeling.weights.foreign",
    ".modeling.mamba_yolo": ".modeling.detectors.mamba_yolo",
    ".modeling.overlaps": ".modeling.ops.overlaps",
    ".modeling.resnet_layers": ".modeling.ops.cpu_tuning",
    ".modeling.selection": ".modeling.ops.selection",
    ".modeling.targets": ".modeling.ops.targets",
    ".modeling.timm_backbone": ".modeling.backbones.timm_backbone",
    ".modeling.timm_fpn": ".modeling.backbones.timm_fpn",
    ".modeling.transformers_detr": ".modeling.detectors.transformers_detr",
    ".modeling.yolo": ".modeling.detectors.yolo",
    ".report.bootstrap": ".evaluation.bootstrap",
    ".report.matching": ".evaluation.matching",
    ".report.runs": ".runs.finished",
    ".study.conduct": ".study.running",
    ".ultralytics_trainer": ".integrations.ultralytics",
}
# For each of today's modules, the names that have left it or were renamed.
NAMES = {
    ".config.defaults": {"continuity_settings": ".config.keys.model.continuity_settings"},
    ".config.keys.model": {
        "add_detector_keys": ".retired.add_detector_keys",
        "validate_detector_keys": ".retired.validate_detector_keys",
    },
    ".data.dataset.groups": {"find_likenesses": ".data.dataset.groups.find_duplicates"},
    ".data.formats": {"READERS": ".data.formats.registry.FORMAT_REGISTRY"},
    ".data.sampling.stream": {
        "Subject": ".data.sampling.stream.SampleSource",
        "epoch_subjects": ".data.sampling.stream.epoch_sources",
    },
    ".engine.data": {
        "allow_for_crowded_images": ".config.resolve.allow_for_crowded_images",
        "build_loader": ".engine.loader.build_loader",
        "settle_config": ".config.resolve.fill_from_data",
        "subjects_of": ".engine.sampling.subjects_of",
    },
    ".engine.hooks": {"Validation": ".engine.validation.Validation"},
    ".engine.scoring": {"score_split": ".retired.score_split"},
    ".evaluation.operating_point": {"match_detections": ".retired.match_detections"},
    ".modeling.detector": {"real_cells": ".modeling.detector.padding_mask"},
    ".report.statistics": {"percentile_interval": ".evaluation.bootstrap.percentile_interval"},
    ".runtime.images": {"measure_intensity_range": ".data.dataset.intensity.measure_intensity_range"},
    ".runtime.windows": {"rescale": ".data.sampling.resizing.rescale"},
    ".study.spec": {"is_placeholder": ".study.design.is_placeholder"},
}


def _successor(path: str) -> str | None:
    for old in sorted(MODULES, key=len, reverse=True):
        if f"{path}.".startswith(f"{old}."):
            return MODULES[old] + path.removeprefix(old)
    return None


class _Alias(Loader):
    """Gives the very module that took the old one's place, so that both paths share classes and state."""

    def __init__(self, successor: str) -> None:
        self._successor = successor

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._successor, __package__)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        names = NAMES[module.__name__.removeprefix("contreg_d2")]

        def old_name(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, new_name = names[name].rpartition(".")
            return getattr(importlib.import_module(home, __package__), new_name)

        vars(module)["__getattr__"] = old_name
        super().exec_module(module)


class OldPaths(MetaPathFinder):
    """The import hook that reads the tables."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith("contreg_d2."):
            return None
        inner = fullname.removeprefix("contreg_d2")
        if successor := _successor(inner):
            return ModuleSpec(fullname, _Alias(successor))
        if inner in NAMES and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _WithOldNames(fullname, spec.origin)
            return spec
        return None
