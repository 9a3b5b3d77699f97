"""The optimiser, gradient clipping and the running average of weights."""

import copy
from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from contreg_d2.modeling import ContinuityDetector


def build_optimizer(cfg: CfgNode, model: ContinuityDetector) -> torch.optim.Optimizer:
    """Each group has a `base_lr`, which the trainer multiplies by the schedule's factor."""
    solver = cfg.SOLVER
    backbone = getattr(model.detector, "backbone", nn.Identity())
    # A pyramid that Detectron2 counts as backbone starts untrained, like the head.
    pretrained = {id(parameter) for parameter in getattr(backbone, "bottom_up", backbone).parameters()}
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = solver.BASE_LR * (solver.BACKBONE_LR_FACTOR if id(parameter) in pretrained else 1)
            decays = parameter.dim() > 1 and not name.endswith("bias")
            members[rate, solver.WEIGHT_DECAY if decays else solver.WEIGHT_DECAY_NORM].append(parameter)
    groups = [
        {"params": group, "base_lr": rate, "weight_decay": decay} for (rate, decay), group in members.items()
    ]
    if solver.OPTIMIZER == "sgd":
        return torch.optim.SGD(
            groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True
        )
    return _FusedAdamW(groups, lr=solver.BASE_LR, betas=(solver.MOMENTUM, 0.999))


class _FusedAdamW(torch.optim.AdamW):
    """Steps contiguous views of the parameters.

    PyTorch's fused kernel for CPUs copies each channels-last gradient, which took a sixth of a step.
    """

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        self._views = {p: _channels_last_view(p.detach()) for group in groups for p in group["params"]}
        viewed = [group | {"params": [self._views[p] for p in group["params"]]} for group in groups]
        super().__init__(viewed, fused=True, **settings)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter, view in self._views.items():
            view.grad = None if parameter.grad is None else _channels_last_view(parameter.grad)
        super().step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter, view in self._views.items():
            parameter.grad = view.grad = None


def _channels_last_view(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor


def clip_gradients(model: ContinuityDetector, keys: CfgNode) -> None:
    """Clip the detector and the regulariser apart, so that the latter's own gradients slow nothing else."""
    if not keys.ENABLED:
        return
    for part in model.children():
        if keys.CLIP_TYPE == "norm":
            nn.utils.clip_grad_norm_(part.parameters(), keys.CLIP_VALUE, keys.NORM_TYPE, foreach=True)
        else:
            nn.utils.clip_grad_value_(part.parameters(), keys.CLIP_VALUE, foreach=True)


class WeightAverage:
    """An exponential moving average of a detector's weights and batch-norm statistics."""

    def __init__(self, detector: nn.Module, decay: float) -> None:
        self.detector = copy.deepcopy(detector).eval()
        self._source, self._decay = detector, decay

    @torch.no_grad()
    def update(self, iteration: int) -> None:
        # Early on it forgets faster, or the initial weights would linger through a short run.
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        averages, latest = (
            [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
            for module in (self.detector, self._source)
        )
        torch._foreach_lerp_(averages, latest, 1 - decay)
