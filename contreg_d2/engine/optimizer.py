"""From losses to new weights: accumulation, loss scaling, clipping, the optimiser and the running average."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from contreg_d2.modeling import ContinuityDetector
from contreg_d2.modeling.devices import training_dtype

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_WIDEST = 256  # channels; on a CPU a wider layer's update would cost as much as the whole backward pass
_ADAMW_RMS = 0.2  # the usual size of AdamW's update, as a share of the rate


class Updates:
    """Updates the weights after each batch or, with SOLVER.NOMINAL_BATCH, after several.

    Args:
        dtype: that of mixed precision. float16 needs its losses scaled, or small gradients would vanish.
        length: the run's steps, which the accumulation may not exceed.
    """

    def __init__(self, cfg: CfgNode, model: ContinuityDetector, dtype: torch.dtype, length: int) -> None:
        self._model, self._clipping = model, cfg.SOLVER.CLIP_GRADIENTS
        self._clips_each = cfg.DETECTRON2_RECIPE
        self.optimizer = build_optimizer(cfg, model)
        self.average = WeightAverage(model.detector, cfg.SOLVER.EMA_DECAY) if cfg.SOLVER.EMA_DECAY else None
        device = next(model.parameters()).device
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._batches = min(batches_per_update(cfg), length)
        self._count = self._pending = 0  # updates made, and batches since the last

    def learn(self, losses: Iterable[Tensor], rate_factor: float, warmup_share: float) -> None:
        """Add one batch's gradients, and update the weights if enough batches have been added."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate_factor
        if not self._pending:
            self.optimizer.zero_grad()
        torch.autograd.backward(self._scaler.scale([*losses]))
        self._pending += 1
        # As in Ultralytics, the count rises from 1 during the warm-up.
        if self._pending >= round(1 + (self._batches - 1) * warmup_share):
            self._update()

    def state_dict(self) -> dict[str, Any]:
        """The optimiser's state, and the gradients that wait for the next update."""
        scale = self._scaler.get_scale()
        waiting = {name: grad / scale for name, grad in self._gradients().items()} if self._pending else {}
        own = {"count": self._count, "pending": self._pending, "gradients": waiting}
        return {
            "optimizer": self.optimizer.state_dict(),
            "updates": own | {"scaler": self._scaler.state_dict()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a run's state, which may come from a device with another 16-bit type."""
        self.optimizer.load_state_dict(state["optimizer"])
        own = state["updates"]
        self._count, self._pending = own["count"], own["pending"]
        if own["scaler"]:
            self._scaler.load_state_dict(own["scaler"])
        for name, gradient in own["gradients"].items():
            parameter = self._model.get_parameter(name)
            parameter.grad = torch.empty_like(parameter).copy_(gradient * self._scaler.get_scale())

    def _update(self) -> None:
        if self._pending > 1 and not getattr(self._model.detector, "sums_over_batch", False):
            for gradient in self._gradients().values():
                gradient /= self._pending
        if self._scaler.is_enabled():
            if isinstance(self.optimizer, FusedAdamW):
                self.optimizer.view_gradients()
            self._scaler.unscale_(self.optimizer)
        clip_gradients(self._model, self._clipping, self._clips_each)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.average:
            self.average.update(self._count)
        self._count, self._pending = self._count + 1, 0

    def _gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._model.named_parameters() if p.grad is not None}


def build_optimizer(cfg: CfgNode, model: ContinuityDetector) -> torch.optim.Optimizer:
    """SOLVER.OPTIMIZER over `model`. The schedule multiplies each group's `base_lr`."""
    solver = cfg.SOLVER
    pretrained = {id(parameter) for parameter in _pretrained_parameters(model.detector)}
    # As in Ultralytics: the decay keeps its ratio to a gradient that sums more or fewer images than nominal.
    share = solver.IMS_PER_BATCH * batches_per_update(cfg) / (solver.NOMINAL_BATCH or solver.IMS_PER_BATCH)
    hidden = set(map(id, hidden_convolutions(model.detector))) if solver.OPTIMIZER == "muon" else set()
    members, stock = defaultdict(list), _detectron2_settings(solver, model) if cfg.DETECTRON2_RECIPE else {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.dim() > 1 and not name.endswith("bias")
            usual = solver.BASE_LR, solver.WEIGHT_DECAY if decays else solver.WEIGHT_DECAY_NORM
            rate, decay = stock.get(id(parameter), usual)
            rate *= solver.BACKBONE_LR_FACTOR if id(parameter) in pretrained else 1
            members[rate, share * decay, id(parameter) in hidden].append(parameter)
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


def _detectron2_settings(solver: CfgNode, model: nn.Module) -> dict[int, tuple[float, float]]:
    """The rate and the decay that Detectron2 gives each parameter, by its id. It decays biases too."""
    keys = ("BASE_LR", "WEIGHT_DECAY", "WEIGHT_DECAY_NORM", "BIAS_LR_FACTOR", "WEIGHT_DECAY_BIAS")
    groups = get_default_optimizer_params(model, **{key.lower(): solver[key] for key in keys})
    return {id(each): (group["lr"], group["weight_decay"]) for group in groups for each in group["params"]}


def batches_per_update(cfg: CfgNode) -> int:
    """How many batches add up their gradients, to come nearest to SOLVER.NOMINAL_BATCH images."""
    return max(round(cfg.SOLVER.NOMINAL_BATCH / cfg.SOLVER.IMS_PER_BATCH), 1)


def _pretrained_parameters(detector: nn.Module) -> Iterable[nn.Parameter]:
    backbone: Any = getattr(detector, "backbone", nn.Identity())
    if not hasattr(backbone, "pretrained_parameters"):
        # A pyramid that Detectron2 counts as backbone starts untrained, like the head.
        backbone = getattr(backbone, "bottom_up", backbone)
    return getattr(backbone, "pretrained_parameters", backbone.parameters)()


def clip_gradients(model: ContinuityDetector, keys: CfgNode, each: bool = False) -> None:
    """Clip the detector and the regulariser apart, so that the latter's own gradients slow nothing else.

    Args:
        each: clip every parameter by itself, as Detectron2 does.
    """
    if not keys.ENABLED:
        return
    for part in model.parameters() if each else (child.parameters() for child in model.children()):
        if keys.CLIP_TYPE == "norm":
            nn.utils.clip_grad_norm_(part, keys.CLIP_VALUE, keys.NORM_TYPE, foreach=True)
        else:
            nn.utils.clip_grad_value_(part, keys.CLIP_VALUE, foreach=True)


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


class FusedAdamW(torch.optim.AdamW):
    """AdamW that steps contiguous views of the parameters.

    PyTorch's fused kernel for CPUs copies each channels-last gradient, which took a sixth of a step.
    """

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        self._views = {p: _channels_last_view(p.detach()) for group in groups for p in group["params"]}
        viewed = [group | {"params": [self._views[p] for p in group["params"]]} for group in groups]
        super().__init__(viewed, fused=True, **settings)

    def view_gradients(self) -> None:
        """Give the views their parameters' gradients, in the same memory."""
        for parameter, view in self._views.items():
            view.grad = None if parameter.grad is None else _channels_last_view(parameter.grad)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.view_gradients()
        self._before_adamw()
        super().step()

    def _before_adamw(self) -> None:
        """For a subclass to step some weights in its own way."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter, view in self._views.items():
            parameter.grad = view.grad = None


def _channels_last_view(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor


def hidden_convolutions(detector: nn.Module) -> list[Tensor]:
    """The weights that Muon trains. A convolution with a bias is taken for an output layer."""
    layers = (module for module in detector.modules() if isinstance(module, nn.Conv2d))
    return [m.weight for m in layers if m.bias is None and m.groups == 1 and m.out_channels <= _WIDEST]


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with each singular value brought near 1, by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(FusedAdamW):
    """Muon (Jordan et al., 2024): groups whose `muon` is true step along their orthogonalised momentum.

    PyTorch's own Muon takes no convolutions, and insists on bfloat16, which most CPUs only emulate.

    Args:
        dtype: that of the Newton-Schulz iterations.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._dtype = dtype
        self._step_supports_amp_scaling = False  # so that the scaler itself skips a step that overflowed

    @torch.no_grad()
    def _before_adamw(self) -> None:
        for group in (group for group in self.param_groups if group["muon"]):
            rate, momentum = group["lr"], group["betas"][0]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:  # AdamW looks for a step count when it loads a state
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)
                update = orthogonalised(ahead.flatten(1).to(self._dtype))
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(update.reshape_as(weight), alpha=-rate * _ADAMW_RMS * max(update.shape) ** 0.5)
                weight.grad = None  # which makes AdamW pass it over
