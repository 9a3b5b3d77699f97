"""Reads a transformers model from a folder or the Hugging Face Hub: safetensors only, and no remote code."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from contreg_d2.errors import UserError


def read_transformers_weights(source: str, network: Any) -> dict[str, Tensor]:
    """The stored weights under the names that `network` gives them."""
    from safetensors import SafetensorError

    try:
        folder = _folder(source)
        _check_settings(json.loads((folder / "config.json").read_bytes()), network.config, source)
        # The package knows how its layers were named in earlier versions.
        stored, report = type(network).from_pretrained(
            folder,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"MODEL.WEIGHTS {source}: not a folder or hub name with config.json and safetensors: {error}"
        ) from error
    return {
        re.sub(r"^model\.backbone\.model\.(_backbone\.)?", "model.backbone.timm.network.", name): value
        for name, value in stored.state_dict().items()
        if name not in report["missing_keys"]
    }


def _folder(source: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(source).is_file():
        raise ValueError("it is a file")
    if Path(source).is_dir():
        return Path(source)
    return Path(snapshot_download(source, allow_patterns=["config.json", "model*.safetensors*"]))


def _check_settings(theirs: Any, ours: Any, source: str) -> None:
    """Refuse the differences that the shapes of the weights would not show."""
    keys = {"model_type": "TYPE", "decoder_attention_heads": "NUM_HEADS"}
    if ours.model_type == "conditional_detr":
        keys["auxiliary_loss"] = "AUXILIARY_LOSSES"  # there it adds a norm between the decoder layers
    if not isinstance(theirs, dict) or "model_type" not in theirs:
        raise ValueError("config.json names no model_type")
    for name, key in keys.items():
        if theirs.get(name, getattr(ours, name)) != getattr(ours, name):
            raise UserError(
                f"MODEL.WEIGHTS {source}: its {name} is {theirs[name]}, "
                f"but MODEL.TRANSFORMERS.{key} is {getattr(ours, name)}"
            )
    if theirs.get("dilation"):
        raise UserError(f"MODEL.WEIGHTS {source}: dilated (DC5) backbones are not supported")
