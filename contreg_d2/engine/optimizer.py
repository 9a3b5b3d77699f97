"""The optimiser, gradient clipping and the running average of weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from contreg_d2.modeling import ContinuityDetector
from contreg_d2.modeling.devices import training_dtype

from .adamw import FusedAdamW
from .muon import Muon, hidden_convolutions


def build_optimizer(cfg: CfgNode, model: ContinuityDetector) -> torch.optim.Optimizer:
    """SOLVER.OPTIMIZER over `model`. The schedule multiplies each group's `base_lr`."""
    solver = cfg.SOLVER
    pretrained = {id(parameter) for parameter in _pretrained_parameters(model.detector)}
    # As in Ultralytics: the decay keeps its ratio to a gradient that sums more or fewer images than nominal.
    share = solver.IMS_PER_BATCH * batches_per_update(cfg) / (solver.NOMINAL_BATCH or solver.IMS_PER_BATCH)
    hidden = set(map(id, hidden_convolutions(model.detector))) if solver.OPTIMIZER == "muon" else set()
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = solver.BASE_LR * (solver.BACKBONE_LR_FACTOR if id(parameter) in pretrained else 1)
            decays = parameter.dim() > 1 and not name.endswith("bias")
            decay = share * (solver.WEIGHT_DECAY if decays else solver.WEIGHT_DECAY_NORM)
            members[rate, decay, id(parameter) in hidden].append(parameter)
    groups = [
        {
            "params": group,
            "base_lr": rate * (solver.MUON_LR_FACTOR if muon else 1),
            "weight_decay": decay,
            "muon": muon,
        }
        for (rate, decay, muon), group in members.items()
    ]
    if solver.OPTIMIZER == "sgd":
        # Not fused: that kernel leaves the momentum unset when float16 overflows in the first step.
        return torch.optim.SGD(
            groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True
        )
    settings = {"lr": solver.BASE_LR, "betas": (solver.MOMENTUM, 0.999)}
    if solver.OPTIMIZER == "adamw":
        return FusedAdamW(groups, **settings)
    halved = solver.AMP.ENABLED and training_dtype(next(model.parameters()).device) == torch.bfloat16
    return Muon(groups, torch.bfloat16 if halved else torch.float32, **settings)


def batches_per_update(cfg: CfgNode) -> int:
    """How many batches add up their gradients, to come nearest to SOLVER.NOMINAL_BATCH images."""
    return max(round(cfg.SOLVER.NOMINAL_BATCH / cfg.SOLVER.IMS_PER_BATCH), 1)


def _pretrained_parameters(detector: nn.Module) -> Iterable[nn.Parameter]:
    backbone: Any = getattr(detector, "backbone", nn.Identity())
    if not hasattr(backbone, "pretrained_parameters"):
        # A pyramid that Detectron2 counts as backbone starts untrained, like the head.
        backbone = getattr(backbone, "bottom_up", backbone)
    return getattr(backbone, "pretrained_parameters", backbone.parameters)()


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
        """Move the average towards the detector, which had been updated `iteration` times before."""
        # Early on it forgets faster, or the initial weights would linger through a short run.
        decay = min(self._decay, (1 + iteration) / (10 + iteration))
        averages, latest = (
            [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
            for module in (self.detector, self._source)
        )
        get_ema_multi_avg_fn(decay)(averages, latest, iteration)
