"""The regulariser as a module: on feature maps that the caller holds, or on named layers of any model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .registry import METHOD_REGISTRY, ContinuitySettings, TaughtMethod
from .terms import EPSILON, Term, border_share, box_coverage, edge_excess

_VARIANCE_FACTOR = 4.0  # enough to outweigh the pull of the Differencing Loss towards Z = 0


class SourceResult(NamedTuple):
    """What the regulariser sees in one feature map."""

    weights: Tensor  # B×h×w, 0 on padding
    terms: dict[str, Term]
    spread: Tensor  # B×D: each channel's standard deviation over its image
    embedding: Tensor  # B×D×h×w: Z, as the terms saw it
    valid: Tensor  # B×h×w, false on padding


class TeacherView(NamedTuple):
    """What a `TaughtMethod` learns from."""

    maps: Mapping[str, Tensor]  # the teacher's, of the images with nothing hidden
    hidden: Tensor  # B×H×W bool: the pixels that the student did not see


class ContinuityRegularizer(nn.Module):
    """The continuity losses of some feature maps. It holds a projection and a method for each source.

    Args:
        channels: the channel count of each source, by name.
        settings: which method, and how strongly.
        strides: pixels to a cell, by name. Without it, each map is taken to span the images exactly.

    Attributes:
        progress: the share of training done. Keep it up to date if `settings.schedule` is not constant.
        taught: whether the method needs a teacher.
        embedding_scales: each source's spatial spread in the last batch.
        embeddings: each source's Z in the last batch, with its cells that are not padding.
    """

    def __init__(
        self,
        channels: Mapping[str, int],
        settings: ContinuitySettings,
        *,
        strides: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.sources = list(channels)
        self.progress = 0.0
        self.embedding_scales: dict[str, Tensor] = {}
        self.embeddings: dict[str, tuple[Tensor, Tensor]] = {}
        self._strides = dict(strides or {})
        self.projections = nn.ModuleList()
        self.predictors: Any = nn.ModuleList()  # the methods, under the name that checkpoints know
        # Drawing from a side stream leaves the caller's random numbers as they are without a regulariser.
        with torch.random.fork_rng(devices=[]):
            for width in channels.values():
                self.projections.append(build_projection(settings.projection, width, settings.dim))
                dim = width if settings.projection == "none" else settings.dim
                self.predictors.append(METHOD_REGISTRY[settings.method](dim, settings))
            self.taught = isinstance(self.predictors[0], TaughtMethod) if channels else False
            # Nothing trains these, so the loss has no way to shrink its target.
            kind = "none" if settings.projection == "none" else "frozen"
            self.target_projections = nn.ModuleList(
                build_projection(kind, width, settings.dim) for width in channels.values() if self.taught
            )

    def forward(
        self,
        maps: Mapping[str, Tensor],
        images: Tensor,
        boxes: Sequence[Tensor],
        *,
        valid: Tensor | None = None,
        regions: Tensor | None = None,
        teacher: TeacherView | None = None,
    ) -> dict[str, Tensor]:
        """The `loss_continuity_*` terms, each summed over the sources and multiplied by λ.

        Args:
            maps: B×C×h×w for each source.
            images: the B×C×H×W batch that gave the maps, on any scale of values.
            boxes: for each image, N×4 pixel corners.
            valid: the B×H×W padding mask, false on padding.
            regions: B×H×W bool, true on defects. It takes the place of the boxes in the weight map.
            teacher: for a method that is `taught`.
        """
        settings = self.settings
        if self.taught and teacher is None:
            raise ValueError(
                f"the method {settings.method} needs a teacher, which ContinuityDetector provides"
            )
        losses: dict[str, Tensor] = {}
        results = self.analyse(maps, images, boxes, valid=valid, regions=regions, teacher=teacher)
        for method, (source, result) in zip(self.predictors, results.items(), strict=True):
            coefficients = method.coefficients
            parts = {name: coefficients.get(name, 1.0) * t.aggregate() for name, t in result.terms.items()}
            if settings.variance_floor:
                parts["variance"] = F.relu(settings.variance_floor - result.spread).mean()
            if settings.vicreg_weight:
                parts["vicreg"] = settings.vicreg_weight * vicreg_loss(result.embedding, result.valid)
            for name, part in parts.items():
                key = f"loss_continuity_{name}"
                losses[key] = losses.get(key, 0) + settings.weight_at(self.progress) * part
            self.embedding_scales[source] = result.spread.detach().mean()
            self.embeddings[source] = result.embedding.detach(), result.valid
        return losses

    def analyse(
        self,
        maps: Mapping[str, Tensor],
        images: Tensor,
        boxes: Sequence[Tensor],
        *,
        valid: Tensor | None = None,
        regions: Tensor | None = None,
        teacher: TeacherView | None = None,
    ) -> dict[str, SourceResult]:
        """Each source's weight and discrepancy maps, for the arguments of `forward`.

        Without a `teacher`, a taught method is scored at every cell against the maps themselves.
        """
        if valid is None:
            valid = torch.ones_like(images[:, 0], dtype=torch.bool)
        results = {}
        # Differences between neighbours are too small for half precision.
        with torch.autocast(images.device.type, enabled=False):
            for index, source in enumerate(self.sources):
                z = self.projections[index](maps[source].float())
                weights, valid_cells = self._weights(
                    source, (z.shape[2], z.shape[3]), images, boxes, valid, regions
                )
                mean, variance = spatial_moments(z, valid_cells)
                if self.settings.normalize:
                    z = _standardised(z, mean, variance)
                spread = (variance + EPSILON**2).sqrt().flatten(1)
                if self.taught:
                    target = self._target(index, (teacher.maps if teacher else maps)[source], valid_cells)
                    share = self._cell_shares(source, teacher.hidden, valid_cells.shape[1:]) if teacher else 1
                    terms = self.predictors[index].against(z, target, weights * share, valid_cells)
                else:
                    terms = self.predictors[index](z, weights, valid_cells)
                results[source] = SourceResult(weights, terms, spread, z, valid_cells)
        return results

    def _target(self, index: int, features: Tensor, valid: Tensor) -> Tensor:
        """With each channel's mean and spread taken out, so that no constant can match it."""
        target = self.target_projections[index](features.detach().float())
        return _standardised(target, *spatial_moments(target, valid))

    def _cell_shares(self, source: str, mask: Tensor, cells: Sequence[int]) -> Tensor:
        """B×h×w: how much of each cell a B×H×W mask covers."""
        return F.adaptive_avg_pool2d(self._on_grid(source, mask, cells).float(), (cells[0], cells[1]))

    def _on_grid(self, source: str, pixels: Tensor, cells: Sequence[int]) -> Tensor:
        """Padded to the stride's own grid, where a cell covers the same pixels in a batch of any size."""
        if not (stride := self._strides.get(source)):
            return pixels
        height, width = pixels.shape[-2:]
        return F.pad(pixels, (0, cells[1] * stride - width, 0, cells[0] * stride - height))

    def _weights(
        self,
        source: str,
        cells: tuple[int, int],
        images: Tensor,
        boxes: Sequence[Tensor],
        valid: Tensor,
        regions: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """W and the cells that hold any pixel that is not padding, both B×h×w."""
        settings = self.settings
        valid_share, valid = self._cell_shares(source, valid, cells), self._on_grid(source, valid, cells)
        span = (valid.shape[1], valid.shape[2])
        valid_cells = valid_share > 0
        if not self.predictors[0].weighted:
            return valid_cells.float(), valid_cells
        if regions is None:
            inside = box_coverage(boxes, span, cells, mask_scale=settings.mask_scale)
        else:
            inside = self._cell_shares(source, regions, cells)
        weights = 1 - (1 - settings.gamma) * (inside / valid_share.clamp(min=EPSILON)).clamp(max=1)
        if settings.border_discount:
            weights *= 1 - settings.border_discount * border_share(boxes, span, cells, settings.mask_scale)
        if settings.edge_discount:
            edges = edge_excess(self._on_grid(source, images, cells), valid, cells)
            weights *= torch.exp(-settings.edge_discount * edges)
        return weights * valid_cells, valid_cells


def _standardised(z: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return (z - mean) * (variance + EPSILON).rsqrt()


def build_projection(kind: str, channels: int, dim: int) -> nn.Module:
    """φ, from `channels` to `dim`, for one of PROJECTIONS."""
    if kind == "none":
        return nn.Identity()
    projection = nn.Conv2d(channels, dim, 1, bias=kind == "learned")
    if kind == "frozen":
        nn.init.orthogonal_(projection.weight)
        projection.requires_grad_(False)
    return projection


def spatial_moments(z: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of each image's channels over its valid cells, both B×D×1×1."""
    valid = valid[:, None]
    count = valid.sum((2, 3), keepdim=True).clamp(min=1)
    mean = z.where(valid, 0).sum((2, 3), keepdim=True) / count
    return mean, (z - mean).where(valid, 0).square().sum((2, 3), keepdim=True) / count


def scatter_matrix(z: Tensor, valid: Tensor) -> Tensor:
    """D×D: the sum of x·xᵀ over the valid cells, where x is a cell less the mean of its image."""
    cells = (z - spatial_moments(z, valid)[0]).where(valid[:, None], 0).movedim(1, 3).flatten(0, 2)
    with torch.autocast(z.device.type, enabled=False):
        return cells.T @ cells


def vicreg_loss(z: Tensor, valid: Tensor) -> Tensor:
    """4·mean(max(0, 1 − √Cᵢᵢ)) + Σ Cᵢⱼ² / D over i ≠ j, after VICReg (Bardes et al., 2022).

    C is the covariance of the batch's cells within their images, so differences between images do not count.
    """
    covariance = scatter_matrix(z, valid) / (valid.sum() - len(valid)).clamp(min=1)
    variances = covariance.diagonal()
    shortfall = F.relu(1 - (variances + 1e-4).sqrt()).mean()
    return _VARIANCE_FACTOR * shortfall + (covariance - variances.diag()).square().sum() / len(variances)


class AttachedRegularizer(nn.Module):
    """Reads the outputs of some layers and gives their continuity loss. The model itself is not changed.

        continuity = AttachedRegularizer(model, {"layer2": 128}, ContinuitySettings())
        optimizer = torch.optim.AdamW([*model.parameters(), *continuity.parameters()])
        with continuity.recording():
            outputs = model(images)
        loss = own_loss(outputs) + continuity(images, boxes)

    Args:
        layers: the output channels of each layer, by its name in `model.named_modules()`.
            Each must return one B×C×h×w map that spans the whole image.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, int], settings: ContinuitySettings) -> None:
        super().__init__()
        if not layers:
            raise ValueError("name at least one layer")
        known = dict(model.named_modules(remove_duplicate=False))
        for name in layers:
            if name not in known:
                children = ", ".join(child for child, _ in model.named_children())
                raise ValueError(f"the model has no layer {name!r}; its names start with {children}")
        # In a plain dict, so that the model's parameters do not count as this module's.
        self._layers = {name: (known[name], channels) for name, channels in layers.items()}
        self._maps: dict[str, Tensor] = {}
        self.regularizer = ContinuityRegularizer(layers, settings)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Wrap one forward pass. No hook outlives the block, so the model saves and copies as before."""
        self._maps = {}
        with ExitStack() as hooks:
            for name, (layer, _) in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._record, name)))
            yield

    def forward(self, images: Tensor, boxes: Sequence[Tensor], *, valid: Tensor | None = None) -> Tensor:
        """λ·L_reg of the recorded pass, as a mean over its images.

        Args:
            images: the B×C×H×W batch.
            boxes: for each image, N×4 pixel corners. N may be 0.
            valid: B×H×W bool, false on padding.
        """
        maps, self._maps = self._maps, {}
        if missing := [name for name in self._layers if name not in maps]:
            raise ValueError(f"layer {missing[0]!r} gave no output; run the model inside `recording()` first")
        if len(boxes) != len(images):
            raise ValueError(f"expected a tensor of boxes for each of {len(images)} images, not {len(boxes)}")
        boxes = [corners.to(images.device) for corners in boxes]
        first, *others = self.regularizer(maps, images, boxes, valid=valid).values()
        return sum(others, first)

    def _record(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        channels = self._layers[name][1]
        if name in self._maps:
            raise ValueError(f"layer {name!r} ran twice in one recording, so its map is ambiguous")
        if not isinstance(output, Tensor) or output.ndim != 4 or output.shape[1] != channels:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"layer {name!r} must give a B×{channels}×h×w tensor, not {found}")
        self._maps[name] = output.clone()  # the next layer may work in place
