"""Starts Detectron2's own detectors from Detectron2's own weight files."""

import logging
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from contreg_d2.errors import UserError

from .foreign import PICKLE_ERRORS, existing_file, read_torch_file, state_of_parts

logger = logging.getLogger(__name__)

ZOO_PREFIXES = ("detectron2://", "catalog://")
_ARRAY_PARTS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
}


def load_detectron2_weights(detector: nn.Module, source: str, parts: Sequence[str] = ()) -> None:
    """Load a .pth checkpoint or a model-zoo .pkl. The backbone must fit; other misfits start fresh."""
    ours = state_of_parts(detector, parts)
    theirs = _read(_local_file(source), detector.state_dict())
    fitting = {
        name: value for name, value in theirs.items() if name in ours and ours[name].shape == value.shape
    }
    fresh = [name for name, _ in detector.named_parameters() if name in ours and name not in fitting]
    backbone = "backbone.bottom_up." if hasattr(detector.backbone, "bottom_up") else "backbone."
    if not fitting or any(name.startswith(backbone) for name in fresh):
        raise UserError(
            f"MODEL.WEIGHTS {source}: its weights do not fit this detector's backbone. Detectron2's files "
            "need Detectron2's own ResNet in MODEL.BACKBONE.NAME; see docs/detectors.md"
        )
    if fresh:
        layers = ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in fresh))
        logger.warning(
            "%s: these layers are missing or have another shape, and start fresh: %s", source, layers
        )
    detector.load_state_dict(fitting, strict=False)


def _local_file(source: str) -> Path:
    """A file of the model zoo is downloaded into Detectron2's own cache."""
    if not source.startswith(ZOO_PREFIXES) or ".." in source:
        return existing_file(source)
    try:
        return Path(PathManager.get_local_path(source))
    except (OSError, LookupError, RuntimeError, ValueError) as error:
        raise UserError(
            f"MODEL.WEIGHTS {source} cannot be downloaded from Detectron2's model zoo ({error}). "
            "Get the file on a machine with access, and give its path as MODEL.WEIGHTS"
        ) from error


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy._core", "numpy.core"), name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _read(path: Path, ours: dict[str, Tensor]) -> dict[str, Tensor]:
    """The file's weights, under this detector's names."""
    if path.suffix != ".pkl":
        return _tensors(read_torch_file(path), path)
    try:
        with path.open("rb") as stream:
            content = _ArrayUnpickler(stream, encoding="latin1").load()
    except PICKLE_ERRORS as error:
        raise UserError(f"MODEL.WEIGHTS {path}: damaged, or not a file of plain arrays: {error}") from error
    weights = _tensors(content, path)
    # The zoo's ImageNet backbones name their layers without a prefix, and the oldest as Caffe2 did.
    caffe2 = content.get("__author__", "Caffe2") == "Caffe2"
    if caffe2 or content.get("matching_heuristics"):
        return align_and_update_state_dicts(ours, weights, c2_conversion=caffe2)
    return weights


def _tensors(content: Any, path: Path) -> dict[str, Tensor]:
    entries = content.get("model", content.get("blobs", content)) if isinstance(content, dict) else None
    weights = {
        str(name): torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
        if not str(name).endswith("_momentum")
    }
    if not weights:
        raise UserError(f"MODEL.WEIGHTS {path}: holds no Detectron2 weights")
    return weights
