"""The checkpoint file: plain tensors and text, enough to run a model without its data or the network."""

import copy
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from contreg_d2.config.loading import config_from_text
from contreg_d2.config.stored import dump_config
from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.files import replacing, require_version
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.imaging.frames import FrameSummary
from contreg_d2.runtime.model_file import read_judging
from contreg_d2.runtime.surface import Tails, read_tails

from .upgrade import upgraded_checkpoint

FORMAT_VERSION = 2
_ENTRIES: dict[str, Any] = {
    "config": str,
    "categories": list,
    "model": dict,
    "threshold": float | int | None,
    "recall_threshold": float | int | None,
    "regularizer": dict,
    "training": dict,
}


class ForeignWeights(UserError):
    """The file was not written by this project."""


@dataclass
class Checkpoint:
    """A trained model and all that is stored with it.

    Attributes:
        cfg: the run's config, with input size, tiling and intensity range resolved.
        categories: the classes, in the order of the model's labels.
        detector: the detector's state dict.
        threshold: the confidence of the best mean F1 on validation. None if validation gave none.
        recall_threshold: the highest confidence that gives TEST.TARGET_RECALL on validation.
        regularizer: the regulariser's state dict.
        training: what `--resume` needs.
        rule: an acceptance rule that takes the place of `threshold`.
        frames: a summary of the training images, for the frame check.
        seen: the signatures of the defective images that trained it, under "train", and that chose it, under
            "val". Empty if they are not known.
        surface: the state dict of its surface model. Empty if it has none.
        tails: how good parts score, for joining that model's scores and the detector's.
    """

    cfg: CfgNode
    categories: list[Category]
    detector: dict[str, Tensor]
    threshold: float | None = None
    recall_threshold: float | None = None
    regularizer: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    rule: AcceptanceRule | None = None
    frames: FrameSummary | None = None
    seen: dict[str, np.ndarray] = field(default_factory=dict)
    surface: dict[str, Tensor] = field(default_factory=dict)
    tails: Tails = field(default_factory=dict)

    @property
    def default_rule(self) -> AcceptanceRule | None:
        """The rule that `predict` applies by default: `rule`, or else `threshold` alone, or else none."""
        return self.rule or (None if self.threshold is None else AcceptanceRule(self.threshold))


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path`, whole or not at all, with every tensor on the CPU."""
    content = {
        "contreg_format_version": FORMAT_VERSION,
        "config": dump_config(checkpoint.cfg),
        "categories": [asdict(category) for category in checkpoint.categories],
        "model": checkpoint.detector,
        "threshold": checkpoint.threshold,
        "recall_threshold": checkpoint.recall_threshold,
        "regularizer": checkpoint.regularizer,
        "training": checkpoint.training,
        "rule": checkpoint.rule and checkpoint.rule.to_json(),
        "frames": checkpoint.frames and checkpoint.frames.to_json(),
        "seen": {role: torch.from_numpy(signatures) for role, signatures in checkpoint.seen.items()},
    }
    if checkpoint.surface:
        content["surface"] = {"model": checkpoint.surface, "tails": checkpoint.tails}
    content["chosen_for"] = _digest(content)
    # torch.save would report a full disk as an obscure RuntimeError.
    buffer = BytesIO()
    torch.save(_on_cpu(content), buffer)
    with replacing(path) as stream:
        stream.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, without running any code from it.

    Raises:
        ForeignWeights: the file is not one of this project's, or too damaged to tell.
        UserError: it is one, but damaged or of a newer format.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes raises errors of almost any type
        raise ForeignWeights(f"{path}: damaged, or not a contreg_d2 checkpoint") from error
    if not isinstance(content, dict) or "contreg_format_version" not in content:
        raise ForeignWeights(f"{path}: not a contreg_d2 checkpoint")
    require_version(content["contreg_format_version"], FORMAT_VERSION, path)
    _verify_checksums(path)
    for key, kind in _ENTRIES.items():
        if key not in content or not isinstance(content[key], kind):
            raise UserError(f"{path}: damaged: its entry {key!r} is missing or of the wrong type")
    try:
        categories = [Category(**category) for category in content["categories"]]
        content = upgraded_checkpoint(content)
        judging, chosen_for = read_judging(content), content["chosen_for"]
        seen = {role: signatures.numpy() for role, signatures in content["seen"].items()}
        surface = content.get("surface", {"model": {}, "tails": {}})
        weights, tails = dict(surface["model"]), read_tails(surface["tails"])
        if judging["rule"] and chosen_for is not None and chosen_for != _digest(content):
            judging["rule"] = judging["rule"].without_claim("the checkpoint was changed after it was chosen")
    except (TypeError, KeyError, AttributeError, UserError) as error:
        raise UserError(f"{path}: damaged: {error}") from error
    return Checkpoint(
        cfg=config_from_text(content["config"], path),
        categories=categories,
        detector=content["model"],
        regularizer=content["regularizer"],
        training=content["training"],
        seen=seen,
        surface=weights,
        tails=tails,
        **judging,
    )


def _digest(content: dict[str, Any]) -> int:
    """Of all that a rule's claim rests on, so that editing any of it with another program shows."""
    digest = zlib.crc32(json.dumps([content["config"], content["rule"]], sort_keys=True).encode())
    tensors = sorted(content["model"].items())
    if surface := content.get("surface"):
        digest = zlib.crc32(json.dumps(surface["tails"], sort_keys=True).encode(), digest)
        tensors += sorted(surface["model"].items())
    for _, tensor in tensors:
        digest = zlib.crc32(
            tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, digest
        )
    return digest


def _verify_checksums(path: Path) -> None:
    """torch.load ignores them, and a network with overwritten weights quietly finds nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
    except zipfile.BadZipFile:
        intact = False
    if not intact:
        raise UserError(f"{path}: damaged: its content does not match its checksums; copy it again")


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu()
    if isinstance(value, dict):
        moved = copy.copy(value)  # a state dict keeps its modules' versions in an attribute
        moved.update((key, _on_cpu(item)) for key, item in value.items())
        return moved
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value
