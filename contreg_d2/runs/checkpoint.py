"""The checkpoint file: plain tensors and text, enough to run a model without its data or the network."""

import pickle
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from contreg_d2.config.loading import config_from_text
from contreg_d2.config.stored import dump_config
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.files import replacing

FORMAT_VERSION = 1


class ForeignWeights(UserError):
    """The file was not written by this project."""


@dataclass
class Checkpoint:
    cfg: CfgNode  # with input size, tiling and intensity range settled
    categories: list[Category]
    detector: dict[str, Tensor]
    threshold: float | None = None  # the confidence of the best mean F1 on validation
    recall_threshold: float | None = None  # the highest that gives TEST.TARGET_RECALL on validation
    regularizer: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # what `--resume` needs


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    content = {
        "contreg_format_version": FORMAT_VERSION,
        "config": dump_config(checkpoint.cfg),
        "categories": [asdict(category) for category in checkpoint.categories],
        "model": checkpoint.detector,
        "threshold": checkpoint.threshold,
        "recall_threshold": checkpoint.recall_threshold,
        "regularizer": checkpoint.regularizer,
        "training": checkpoint.training,
    }
    # torch.save would report a full disk as an obscure RuntimeError.
    buffer = BytesIO()
    torch.save(content, buffer)
    with replacing(path) as stream:
        stream.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ForeignWeights(f"{path}: damaged, or not a contreg_d2 checkpoint") from error
    if not isinstance(content, dict) or "contreg_format_version" not in content:
        raise ForeignWeights(f"{path}: not a contreg_d2 checkpoint")
    if content["contreg_format_version"] != FORMAT_VERSION:
        raise UserError(f"{path}: format {content['contreg_format_version']} needs a newer contreg_d2")
    return Checkpoint(
        cfg=config_from_text(content["config"], path),
        categories=[Category(**category) for category in content["categories"]],
        detector=content["model"],
        threshold=content["threshold"],
        recall_threshold=content["recall_threshold"],
        regularizer=content["regularizer"],
        training=content["training"],
    )
