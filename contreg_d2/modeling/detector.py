"""What a detector offers to the wrapper, the trainer and the exporter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor, nn

from contreg_d2.errors import UserError

from .ops.selection import Suppression, cut_masks, select_batch


@dataclass(frozen=True)
class FeatureMap:
    """A B×C×h×w map that the regulariser can read: `select` takes it from the output of `module`.

    Args:
        channels: C.
        stride: the pixels of the input to a cell of the map, along one side.
    """

    module: nn.Module
    channels: int
    stride: int
    select: Callable[[Any], Tensor] = lambda output: output


def named_outputs(module: Any) -> dict[str, FeatureMap]:
    """The maps of a module that returns a dict and has `output_shape()`, as Detectron2's backbones do."""

    def entry(name: str) -> Callable[[Any], Tensor]:
        return lambda output: output[name]

    return {
        name: FeatureMap(module, shape.channels, shape.stride, entry(name))
        for name, shape in module.output_shape().items()
    }


def mean_over_ranks(normaliser: Tensor) -> Tensor:
    """Averaging a loss's denominator over the processes makes their gradient that of one large batch."""
    if comm.get_world_size() == 1:
        return normaliser
    total = normaliser.detach().clone()
    dist.all_reduce(total)
    return total / comm.get_world_size()


@dataclass(frozen=True)
class InputSpec:
    """How a detector takes its images: each channel's mean and spread on the 0-255 scale, and two limits."""

    pixel_mean: Sequence[float]
    pixel_std: Sequence[float]
    size: int  # batches are padded to at least this side, so that a result does not depend on its batch
    max_detections: int

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "InputSpec":
        return cls(cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD, cfg.INPUT.SIZE, cfg.TEST.DETECTIONS_PER_IMAGE)


class Detector(nn.Module):
    """Detectron2's model interface, built on three methods: `losses`, `candidates` and `feature_maps`.

    In the first two, `images` is B×3×H×W, normalised and padded with zeros at the right and bottom to
    multiples of 32, and `sizes` is B×2 int64, the height and width of each image before padding.
    The parameters under a child named `backbone` train at SOLVER.BACKBONE_LR_FACTOR.

    Register a subclass in Detectron2's META_ARCH_REGISTRY. It is built from the config alone. Like any class
    there, it may have these static methods:

    - `add_config(cfg)` adds its keys, with their defaults;
    - `check_config(cfg)` raises a `UserError` for a value that cannot work;
    - `inherit_config(cfg, earlier)` fills in what must match the checkpoint to fine-tune, from its config;
    - `adapt_config(cfg, advice)` fills in what it leaves to the data, from the data's `Advice`.

    Args:
        input_spec: usually `InputSpec.from_config(cfg)`.
    """

    suppression: Suppression | None = None  # None: the candidates hold no duplicates
    sums_over_batch = False  # whether the losses are multiplied by the batch size of all ranks together
    weighs_certainty = False  # whether `losses` heeds `gt_certainties`, and so can take soft labels
    learns_masks = False  # whether it heeds MODEL.MASK_ON
    exportable = True  # whether `candidates` traces to ONNX
    convolutional = False  # whether it can predict on inputs of another size than it was trained on
    resizable: tuple[str, ...] = ()  # weights of which fine-tuning may keep just the first rows, or add rows
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, input_spec: InputSpec) -> None:
        super().__init__()
        self.input_spec = input_spec
        for name in ("pixel_mean", "pixel_std"):
            values = torch.tensor(getattr(input_spec, name), dtype=torch.float32)
            self.register_buffer(name, values.view(3, 1, 1), persistent=False)

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        """Weighted `loss_*` terms. Targets have `gt_boxes` in pixels and `gt_classes`, and may be empty.

        With MODEL.MASK_ON they have `gt_masks` too. That of a box without a shape is empty.
        """
        raise NotImplementedError

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        """B×K×4 pixel corners and B×K×classes scores from 0 to 1, before any threshold or NMS.

        With MODEL.MASK_ON, also B×classes×h×w logits that cover `images`. A detection's mask is the part of
        its box where those of its class, resized bilinearly, are above 0.
        """
        raise NotImplementedError

    def feature_maps(self) -> dict[str, FeatureMap]:
        """The maps that MODEL.CONTINUITY.SOURCES may name."""
        raise NotImplementedError

    def load_pretrained(self, source: str) -> None:
        """Start from a MODEL.WEIGHTS value that is not one of this project's checkpoints."""
        raise UserError(f"MODEL.WEIGHTS {source}: not a contreg_d2 checkpoint")

    def normalise(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """From padded pixels on the 0-255 scale to the `images` of `losses` and `candidates`."""
        valid = padding_mask(sizes, pixels.shape[2], pixels.shape[3], stride=1)
        return (pixels.float() - self.pixel_mean) / self.pixel_std * valid[:, None]

    def forward(self, batched_inputs: list[dict[str, Any]]) -> dict[str, Tensor] | list[dict[str, Instances]]:
        device = self.pixel_mean.device
        sizes = torch.tensor([item["image"].shape[1:] for item in batched_inputs]).to(
            device, non_blocking=True
        )
        pixels = stack_padded([item["image"] for item in batched_inputs], self.input_spec.size)
        images = self.normalise(pixels.to(device, non_blocking=True), sizes)
        images = images.contiguous(memory_format=torch.channels_last)
        if self.training:
            return self.losses(images, sizes, [item["instances"].to(device) for item in batched_inputs])
        boxes, scores, *masks = self.candidates(images, sizes)
        limit = self.input_spec.max_detections
        results = select_batch(batched_inputs, boxes, scores, self.suppression, limit)
        if masks:
            for result, logits, shares in zip(
                results, masks[0], sizes / sizes.new_tensor(images.shape[2:]), strict=True
            ):
                result["instances"].pred_masks = cut_masks(logits, shares, result["instances"])
        return results


def stack_padded(images: Sequence[Tensor], least_side: int) -> Tensor:
    """Stack …×H×W tensors, padded with zeros to a common multiple of 32."""
    height, width = (
        -(-max(least_side, *(image.shape[axis] for image in images)) // 32) * 32 for axis in (-2, -1)
    )
    return torch.stack([F.pad(i, (0, width - i.shape[-1], 0, height - i.shape[-2])) for i in images])


def padding_mask(sizes: Tensor, height: int, width: int, stride: int) -> Tensor:
    """B×height×width bool: the cells of a map that hold any pixel of their image."""
    rows = torch.arange(height, device=sizes.device) * stride < sizes[:, :1]
    columns = torch.arange(width, device=sizes.device) * stride < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]
