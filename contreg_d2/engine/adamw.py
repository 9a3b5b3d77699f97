"""AdamW at full speed on channels-last weights."""

from typing import Any

import torch
from torch import Tensor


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
