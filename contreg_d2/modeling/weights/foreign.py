"""Reading other projects' weight files, and fitting them to a network."""

import json
import logging
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from contreg_d2.errors import UserError

logger = logging.getLogger(__name__)

# What a damaged pickle can raise.
PICKLE_ERRORS = (
    pickle.UnpicklingError,
    struct.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class StandIn:
    """Takes the place of each class and function that a file names. It does nothing but keep attributes."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.attributes = state if isinstance(state, dict) else {}


def existing_file(source: str) -> Path:
    """A value of MODEL.WEIGHTS as a path, if there is such a file."""
    if not Path(source).is_file():
        raise UserError(f"MODEL.WEIGHTS {source}: no such file")
    return Path(source)


def read_torch_file(path: Path) -> Any:
    """The tensors and plain data of a `torch.save` file, with a `StandIn` for every other object."""
    try:
        # PyTorch cannot list the objects in a file from before its version 1.6, as DETR's first ones are.
        listed = zipfile.is_zipfile(path)
        names = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if listed else ["argparse.Namespace"]
        )
        with torch.serialization.safe_globals([(StandIn, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PICKLE_ERRORS as error:
        raise UserError(f"MODEL.WEIGHTS {path}: damaged, or not a PyTorch file of weights") from error


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file or of one of transformers' folders, and the settings that they were trained with.

    Those are the `args` in a checkpoint of DETR's own training script, or else any config.json beside them.
    """
    files = [path]
    if path.is_dir():
        names = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin")
        files = next(filter(None, (sorted(path.glob(name)) for name in names)), [])
    tensors: dict[str, Tensor] = {}
    settings = None
    for file in files:
        try:
            content: Any = load_file(file) if file.suffix == ".safetensors" else read_torch_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"MODEL.WEIGHTS {file}: damaged, or not in safetensors: {error}") from error
        if isinstance(content, dict) and isinstance(content.get("model"), dict):
            content, settings = content["model"], getattr(content.get("args"), "attributes", None)
        if isinstance(content, dict):
            tensors |= {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        wanted = "model.safetensors or pytorch_model.bin" if path.is_dir() else "weights"
        raise UserError(f"MODEL.WEIGHTS {path}: holds no {wanted}")
    config = files[0].with_name("config.json")
    if settings is None and files[0].suffix in (".safetensors", ".bin") and config.is_file():
        try:
            settings = json.loads(config.read_bytes())
        except ValueError as error:
            raise UserError(f"{config}: damaged: {error}") from error
    return tensors, settings if isinstance(settings, dict) else {}


def state_of_parts(detector: nn.Module, parts: Sequence[str]) -> dict[str, Tensor]:
    """The entries of the detector's state dict that MODEL.WEIGHTS_PARTS asks for. With no parts, all."""
    state = detector.state_dict()
    chosen = {} if parts else state
    for part in parts:
        if not (own := {name: state[name] for name in state if f"{name}.".startswith(f"{part}.")}):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in state))
            raise UserError(f"MODEL.WEIGHTS_PARTS: this detector has no part {part}, only {known}")
        chosen |= own
    return chosen


def load_same_architecture(
    network: nn.Module,
    weights: Mapping[str, Tensor],
    source: str,
    *,
    in_class_head: Callable[[str], bool],
    advice: str,
) -> None:
    """Load every weight, or all but a class head of another shape. Any other difference is refused."""
    ours, theirs = (
        {name: value.shape for name, value in state.items() if not name.endswith("num_batches_tracked")}
        for state in (network.state_dict(), weights)
    )
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if misfits := [name for name in differing if not in_class_head(name)]:
        raise UserError(
            f"MODEL.WEIGHTS {source}: another architecture; {len(misfits)} weights do not fit, "
            f"such as {misfits[0]}. {advice}"
        )
    if differing:
        logger.warning("%s: its class head has another shape or class count, so ours starts fresh", source)
    kept = {name: weights[name] for name in ours if not (differing and in_class_head(name))}
    network.load_state_dict(kept, strict=False)
