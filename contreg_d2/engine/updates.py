"""From losses to new weights: accumulation, loss scaling, clipping, the optimiser and the running average."""

from collections.abc import Iterable
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from contreg_d2.modeling import ContinuityDetector

from .adamw import FusedAdamW
from .optimizer import WeightAverage, batches_per_update, build_optimizer, clip_gradients


class Updates:
    """Updates the weights after each batch or, with SOLVER.NOMINAL_BATCH, after several.

    Args:
        dtype: that of mixed precision. float16 needs its losses scaled, or small gradients would vanish.
        length: the run's steps, which the accumulation may not exceed.
    """

    def __init__(self, cfg: CfgNode, model: ContinuityDetector, dtype: torch.dtype, length: int) -> None:
        self._model, self._clipping = model, cfg.SOLVER.CLIP_GRADIENTS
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
        clip_gradients(self._model, self._clipping)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if self.average:
            self.average.update(self._count)
        self._count, self._pending = self._count + 1, 0

    def _gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._model.named_parameters() if p.grad is not None}
