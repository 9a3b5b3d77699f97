"""Repairs to Detectron2's own detectors, for what this trainer gives them and its own never does."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import DeformConv
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.ops import deform_conv2d


def repair(detector: nn.Module) -> None:
    """Let `detector` train on a CPU, in 16 bits, and on images without boxes."""
    for module in detector.modules():
        if type(module) is DeformConv:
            module.__class__ = _DeformConv
        elif isinstance(module, FCOS):
            module.head.register_forward_hook(_in_32_bits)
            module.register_forward_pre_hook(_with_a_box_each)
        elif isinstance(module, LastLevelP6P7):
            module.p7.register_forward_pre_hook(_with_two_cells)


class _DeformConv(DeformConv):
    """Detectron2's has no gradient on a CPU."""

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x, offset)
        y = deform_conv2d(x, offset, self.weight, None, self.stride, self.padding, self.dilation)
        for layer in filter(None, (self.norm, self.activation)):
            y = layer(y)
        return y


def _with_two_cells(convolution: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """In bfloat16 on a CPU, PyTorch gives a strided convolution of a single cell a gradient of stale memory.

    The zeros stand where its own padding would, so the output is the same.
    """
    [x] = inputs
    return F.pad(x, (0, int(x.shape[3] == 1), 0, int(x.shape[2] == 1))) if convolution.training else x


def _in_32_bits(head: nn.Module, inputs: Any, outputs: tuple[list[Tensor], ...]) -> tuple[list[Tensor], ...]:
    """FCOS decodes its boxes in the type of these, and its loss then mixes them with the true ones."""
    return tuple([level.float() for level in output] for output in outputs)


def _with_a_box_each(detector: nn.Module, inputs: tuple[list[dict[str, Any]]]) -> tuple[list[dict[str, Any]]]:
    """FCOS cannot match against no box. One outside the image matches nothing either."""

    def filled(item: dict[str, Any]) -> dict[str, Any]:
        if "instances" not in item or len(item["instances"]):
            return item
        box, label = Boxes(torch.tensor([[-2.0, -2.0, -1.0, -1.0]])), torch.tensor([0])
        return item | {"instances": Instances(item["instances"].image_size, gt_boxes=box, gt_classes=label)}

    return ([filled(item) for item in inputs[0]],)
