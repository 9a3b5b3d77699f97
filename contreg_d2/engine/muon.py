"""Muon (Jordan et al., 2024) for hidden convolutions, beside AdamW for all other weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .adamw import FusedAdamW

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_WIDEST = 256  # channels; on a CPU a wider layer's update would cost as much as the whole backward pass
_ADAMW_RMS = 0.2  # the usual size of AdamW's update, as a share of the rate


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
    """Groups whose `muon` is true step along their orthogonalised Nesterov momentum.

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
