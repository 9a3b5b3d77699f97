"""The two figures that tell whether a continuity loss is alive, measured on a training step."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from contreg_d2.continuity.regularizer import scatter_matrix

from .wrapper import ContinuityDetector, offered_maps

_LOSS_SCALE = 256.0  # or small gradients would vanish in float16


def effective_rank(scatter: Tensor) -> Tensor:
    """How many directions hold the variance: exp of the entropy of their shares. It is 0 without any."""
    variances = torch.linalg.eigvalsh(scatter.double()).clamp(min=0)
    return torch.special.entr(variances / variances.sum()).sum().exp().nan_to_num(0)


class Measurement:
    """Watches the next forward pass of a regularised model, and changes none of its results or gradients."""

    def __init__(self, model: ContinuityDetector) -> None:
        assert model.regularizer is not None
        self._regularizer, self._hooks = model.regularizer, ExitStack()
        self._maps: list[tuple[int, _Tap]] = []  # as the detector goes on with them, by source number
        self._copies: list[tuple[int, _Tap]] = []  # as the regulariser gets them
        self._squares: list[Tensor] = []
        self._scatters: list[Tensor] = []
        offered, register = offered_maps(model.detector), self._hooks.enter_context
        for index, name in enumerate(model.regularizer.sources):
            source, projection = offered[name], model.regularizer.projections[index]
            register(source.module.register_forward_hook(partial(self._tap_map, index, source.select)))
            register(projection.register_forward_pre_hook(partial(self._tap_copy, index)))
        register(model.register_forward_hook(self._differentiate))

    def figures(self) -> dict[str, tuple[float, float]]:
        """Each source's effective rank and gradient ratio. All processes must call this together."""
        if comm.get_world_size() > 1:
            for tensor in (*self._scatters, *self._squares):
                dist.all_reduce(tensor)
        own, detectors = self._squares
        ranks, ratios = (
            (effective_rank(each).item() for each in self._scatters),
            (own / detectors).sqrt().tolist(),
        )
        return dict(zip(self._regularizer.sources, zip(ranks, ratios, strict=True), strict=True))

    def _tap_map(self, index: int, select: Any, module: nn.Module, inputs: Any, output: Any) -> None:
        if (found := select(output)).requires_grad:  # a teacher's pass has no gradient
            self._maps.append((index, _Tap(found)))

    def _tap_copy(self, index: int, module: nn.Module, inputs: Any) -> None:
        self._copies.append((index, _Tap(inputs[0])))

    def _differentiate(self, model: nn.Module, inputs: Any, losses: dict[str, Tensor]) -> None:
        self._hooks.close()
        own = [losses[name] for name in losses if name.startswith("loss_continuity_")]
        others = [losses[name] for name in losses if not name.startswith("loss_continuity_")]
        with torch.autocast(own[0].device.type, enabled=False):
            self._squares = [self._squared_norms(own, self._copies), self._squared_norms(others, self._maps)]
        self._scatters = [scatter_matrix(*pair) for pair in self._regularizer.embeddings.values()]
        self._maps, self._copies = [], []

    def _squared_norms(self, losses: list[Tensor], taps: list[tuple[int, "_Tap"]]) -> Tensor:
        """For each source, that of the gradient of the losses' sum, over all passes of the step."""
        total = _LOSS_SCALE * torch.stack([loss.float().sum() for loss in losses]).sum()
        gradients = torch.autograd.grad(
            total, [tap.edge for _, tap in taps], retain_graph=True, allow_unused=True
        )
        squares = total.new_zeros(len(self._regularizer.sources), dtype=torch.float64)
        for (index, tap), gradient in zip(taps, gradients, strict=True):
            if gradient is not None:
                squares[index] += tap.part_of(gradient).double().square().sum()
        return squares


class _Tap:
    """A map's place in the graph, which holds even if a later layer works in place.

    A map may be only a view for the regulariser's sake, as of an encoder's tokens. The detector's gradient
    then passes it by, so the place is that of the tensor behind the view.
    """

    def __init__(self, found: Tensor) -> None:
        base = found if found._base is None else found._base
        self.edge, self._strides = get_gradient_edge(base), base.stride()
        self._view = found.shape, found.stride(), found.storage_offset() - base.storage_offset()

    def part_of(self, gradient: Tensor) -> Tensor:
        """The map's own part of the gradient at `edge`."""
        return (
            gradient.new_empty_strided(gradient.shape, self._strides).copy_(gradient).as_strided(*self._view)
        )
