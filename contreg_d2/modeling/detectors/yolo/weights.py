"""Reads the weights out of an Ultralytics .pt file, which is a pickle of whole modules."""

from pathlib import Path
from typing import Any

from torch import Tensor

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.foreign import read_torch_file

MAX_MODULES = 10_000


def read_ultralytics_weights(path: Path) -> dict[str, Tensor]:
    """The state dict of the averaged model if the file has one, as Ultralytics itself chooses."""
    content = read_torch_file(path)
    model = content.get("ema") or content.get("model") if isinstance(content, dict) else None
    weights: dict[str, Tensor] = {}
    modules = [("", model)]
    for prefix, module in modules:
        members = _members(module, "_parameters") | _members(module, "_buffers")
        weights |= {
            f"{prefix}{name}": t.detach().float() for name, t in members.items() if isinstance(t, Tensor)
        }
        modules += [(f"{prefix}{name}.", child) for name, child in _members(module, "_modules").items()]
        if len(modules) > MAX_MODULES:
            raise UserError(f"MODEL.WEIGHTS {path}: more than the limit of {MAX_MODULES:,} modules")
    if not weights:
        raise UserError(f"MODEL.WEIGHTS {path}: neither a contreg_d2 checkpoint nor an Ultralytics model")
    # Some versions put a bias before a batch norm, where it only shifts the mean.
    for name in [name for name in weights if name.endswith(".conv.bias")]:
        mean = name.replace(".conv.bias", ".bn.running_mean")
        if mean in weights and weights[mean].shape == weights[name].shape:
            weights[mean] = weights[mean] - weights.pop(name)
    return weights


def _members(module: Any, kind: str) -> dict[str, Any]:
    members = getattr(module, "attributes", {}).get(kind)
    return members if isinstance(members, dict) else {}
