"""Frozen DINOv2, up to the last block that is needed: pixels in, a feature for each patch out."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import download, is_hub_name
from contreg_d2.runtime.surface import PATCH
from contreg_d2.schema.keys import IMAGENET_MEAN, IMAGENET_STD

_FILE = "model.safetensors"
_HEAD_WIDTH = 64
# From transformers' names to those here.
_RENAMED = {
    r"embeddings\.patch_embeddings\.projection": "patches",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


class Encoder(nn.Module):
    """B×3×H×W uint8 in, with sides that are multiples of 14, and B×patches×`width` unit vectors out.

    Args:
        weights: its state dict, which gives its size.
        taps: the blocks whose outputs are joined, counted from 1.
    """

    def __init__(self, weights: Mapping[str, Tensor], taps: Sequence[int]) -> None:
        super().__init__()
        _, places, channels = weights["position_embeddings"].shape
        self.taps, self.width, self._side = set(taps), channels * len(set(taps)), math.isqrt(places - 1)
        norm = partial(nn.LayerNorm, eps=1e-6)
        with torch.device("meta"):  # random weights would take longer to draw than the real ones to load
            self.patches = nn.Conv2d(3, channels, PATCH, PATCH)
            self.cls_token = nn.Parameter(torch.empty(1, 1, channels))
            self.position_embeddings = nn.Parameter(torch.empty(1, places, channels))
            self.blocks = nn.ModuleList(
                Block(channels, channels // _HEAD_WIDTH, qkv_bias=True, init_values=1.0, norm_layer=norm)
                for _ in range(max(taps))
            )
        # Rounded now as they will be in a checkpoint, so that the stored model is the one that was fitted.
        self.load_state_dict({name: weights[name].half().float() for name in self.state_dict()}, assign=True)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = (self.cls_token.new_tensor(own).view(3, 1, 1) for own in (IMAGENET_MEAN, IMAGENET_STD))
        grid = self.patches((images.float() - mean) / std)
        places = self.position_embeddings[:, 1:].transpose(1, 2).reshape(1, -1, self._side, self._side)
        # Bicubic resizing as two products: onnxruntime's own would take a fifth of the whole time.
        eye = torch.eye(self._side, device=grid.device)[None, None]
        down, across = (F.interpolate(eye, (n, self._side), mode="bicubic")[0, 0] for n in grid.shape[2:])
        grid = grid + down @ (places @ across.T)
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(grid.shape[0], -1, -1)
        tokens, tapped = torch.cat([first, grid.flatten(2).transpose(1, 2)], 1), []
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if number in self.taps:
                tapped.append(F.layer_norm(tokens[:, 1:], (self.patches.out_channels,)))
        return torch.cat(tapped, 2) / math.sqrt(self.width)


def pretrained_encoder(source: str, taps: Sequence[int]) -> Encoder:
    """From a DINOv2 in transformers' form: a name on the hub, or a folder with its model.safetensors."""
    try:
        folder = download(source, _FILE) if is_hub_name(source) else Path(source).expanduser()
    except UserError as error:
        raise UserError(f"{error}. MODEL.SURFACE.ENABLED False trains a detector without it") from error
    try:
        weights = load_file(folder / _FILE)
        for old, new in _RENAMED.items():
            weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
        for name in [name for name in weights if ".query." in name]:
            parts = [weights[name.replace("query", kind)] for kind in ("query", "key", "value")]
            weights[name.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
        return Encoder(weights, taps)
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise UserError(
            f"MODEL.SURFACE.WEIGHTS {source}: its {_FILE} is missing, or is no DINOv2 of {max(taps)} blocks "
            f"or more ({str(error).partition(chr(10))[0]})"
        ) from error
