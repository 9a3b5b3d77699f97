"""Small surfaces, and a small encoder for them."""

import numpy as np
import torch
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.engine import train
from tests.tiny import pairs

SIDE = 84


def small_dinov2():
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=64, num_hidden_layers=2, num_attention_heads=1, image_size=70)
    return Dinov2Model(config).eval()


def part(seed, spot=None, tint=(0, 0, 0), side=SIDE):
    """A grainy RGB surface, with a dark square whose corner is at `spot`."""
    pixels = np.random.default_rng(seed).normal(170, 8, (side, side, 1)) + tint
    if spot:
        pixels[spot[1] : spot[1] + 18, spot[0] : spot[0] + 18] -= 140
    return pixels.clip(0, 255).astype(np.uint8)


def write_parts(folder, count, seed, spot=False, **look):
    folder.mkdir(parents=True, exist_ok=True)
    corners = np.random.default_rng(seed).integers(0, SIDE - 18, (count, 2)).tolist()
    for index, corner in enumerate(corners):
        image = Image.fromarray(part([seed, index], corner * spot, **look))
        image.save(folder / f"{'abcdefghijklmnopqrstuvwxyz'[index]}{seed}x.png")


def surface_keys(dinov2):
    keys = {"ENABLED": True, "WEIGHTS": dinov2, "BLOCKS": [1, 2], "SCALE": 1.0, "MEMORY_SIZE": 256}
    return {f"MODEL.SURFACE.{name}": value for name, value in keys.items()}


def fit(data, folder, dinov2, changes=None):
    settings = {"DATASETS.PATH": data, "OUTPUT_DIR": folder, **surface_keys(dinov2), **(changes or {})}
    return train(load_config("surface/baseline.yaml", pairs(settings)))
