"""The encoder and its components as one network: fitted to training images, stored and restored."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.modeling.devices import half_dtype, mixed_precision_pays
from contreg_d2.modeling.weights.hub import at_revision
from contreg_d2.runtime.pipeline import Pipeline, network_pixels
from contreg_d2.runtime.surface import Surface, Tails
from contreg_d2.schema.values import Rule, require

from .components import SURFACE_REGISTRY
from .encoder import Encoder, pretrained_encoder
from .patches import sample_patches


class SurfaceModel(nn.Module):
    """B×3×H×W uint8 in, and B×components×patches scores out, with the patches row by row."""

    def __init__(self, cfg: CfgNode, encoder: Encoder) -> None:
        super().__init__()
        known = [name for name, _ in SURFACE_REGISTRY]
        named = Rule(
            f"a list of some of {', '.join(known)}", lambda v: bool(v) and all(n in known for n in v)
        )
        require(cfg, "MODEL.SURFACE", "COMPONENTS", named)
        self.encoder, names = encoder, cfg.MODEL.SURFACE.COMPONENTS
        with torch.random.fork_rng([]):
            self.components = nn.ModuleDict({n: SURFACE_REGISTRY.get(n)(cfg, encoder.width) for n in names})
        self.eval()

    @classmethod
    def unfitted(cls, cfg: CfgNode) -> "SurfaceModel":
        """With the encoder of MODEL.SURFACE.WEIGHTS, which may be downloaded."""
        keys = cfg.MODEL.SURFACE
        return cls(cfg, pretrained_encoder(at_revision(cfg, keys.WEIGHTS), keys.BLOCKS))

    @classmethod
    def restored(cls, cfg: CfgNode, state: Mapping[str, Tensor], origin: Path) -> "SurfaceModel":
        """From `stored_state`. `origin` is the file to name in an error."""
        try:
            weights = {name.removeprefix("encoder."): tensor for name, tensor in state.items()}
            model = cls(cfg, Encoder(weights, cfg.MODEL.SURFACE.BLOCKS))
            model.load_state_dict(state)
        except (KeyError, RuntimeError) as error:
            cause = str(error).splitlines()[-1].strip()[:200]
            raise UserError(f"{origin}: the surface model does not fit MODEL.SURFACE: {cause}") from error
        return model

    def stored_state(self) -> dict[str, Tensor]:
        """The weights. Those of the encoder lose nothing in 16 bits."""
        state = self.state_dict()
        return {name: own.half() if name.startswith("encoder.") else own for name, own in state.items()}

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(images)
        return torch.stack([component(features) for component in self.components.values()], 1)

    def as_surface(self, cfg: CfgNode, tails: Tails) -> Surface:
        """For an `Inspector`."""
        return Surface(self._scores, list(self.components), cfg.MODEL.SURFACE.SCALE, tails)

    @torch.no_grad()
    def _scores(self, planes: np.ndarray) -> np.ndarray:
        """The components×patches scores of one 3×H×W tile, in 32 bits as its export computes them."""
        device = self.encoder.cls_token.device
        with torch.autocast(device.type, enabled=False):
            return self(torch.from_numpy(planes)[None].to(device))[0].cpu().numpy()

    @torch.no_grad()
    def fit(self, cfg: CfgNode, sources: Sequence[Sequence[ImageRecord]], pipeline: Pipeline) -> None:
        """Fit each component to a sample of `sources`, which are lists of training images."""
        device = self.encoder.cls_token.device
        dtype = half_dtype(device) if mixed_precision_pays(device) else torch.float32

        def encode(pixels: np.ndarray) -> Tensor:
            return self.encoder(torch.from_numpy(network_pixels(pixels, False))[None].to(device))[0].to(dtype)

        rng = np.random.default_rng(cfg.SEED)
        with torch.autocast(device.type, half_dtype(device), enabled=dtype != torch.float32):
            patches = sample_patches(encode, sources, pipeline, cfg.MODEL.SURFACE.SCALE, rng)
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            torch.manual_seed(cfg.SEED)
            for component in self.components.values():
                component.fit(patches)  # type: ignore[operator]
