"""Images from Detectron2's own predictor and test loader, prepared as this project's pipeline would."""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode

from contreg_d2.data.sampling.resizing import rescale
from contreg_d2.errors import UserError


@dataclass(frozen=True)
class StockInputs:
    """Resizes whole images exactly as training did, and refuses those that need more than resizing."""

    size: int
    tiled: bool
    scale: float
    deep: bool

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "StockInputs | None":
        """None unless Detectron2's own resizing is off, as it is in a run's config.yaml."""
        keys = cfg.INPUT
        if keys.MIN_SIZE_TEST or not keys.SIZE:
            return None
        return cls(keys.SIZE, keys.TILING.MODE == "on", keys.TILING.SCALE, bool(keys.INTENSITY_RANGE))

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        height, width = item["image"].shape[1:]
        advice = "which Detectron2's own tools cannot prepare; use contreg_d2.inference.Predictor"
        if self.deep:
            raise UserError(f"this model was trained on images deeper than 8 bits, {advice}")
        scale = self.scale if self.tiled else self.size / max(height, width)
        if self.tiled and round(scale * max(height, width)) > self.size:
            raise UserError(f"this model sees a {width} × {height} image in tiles, {advice}")
        if scale == 1:
            return item
        pixels = item["image"].permute(1, 2, 0).round().clamp(0, 255).byte().contiguous().cpu().numpy()
        image = torch.from_numpy(rescale(pixels, scale)).permute(2, 0, 1)
        return {"height": height, "width": width, **item, "image": image}
