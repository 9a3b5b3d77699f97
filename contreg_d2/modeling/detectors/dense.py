"""A one-stage detector of a backbone, a light pyramid and YOLOv8's head. Its keys are under MODEL.DENSE."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, named_outputs
from contreg_d2.modeling.heads.dense import (
    DenseHead,
    DenseOutput,
    Pyramid,
    adapt_head,
    assignment_of,
    inherit_head,
)
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.heads.masks import MaskHead, build_backbone_for_masks, build_mask_head, mask_losses
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.modeling.weights.hub import load_detr_backbone, note_download
from contreg_d2.schema.values import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, SHARE, one_of, require

_LARGEST_FLIPPED = 256  # pixels; up to here each further view costs only milliseconds
# Each view is the axes that it flips, where 0 is y and 1 is x.
MIRRORED, EVERY_FLIP = ((1,),), ((1,), (0,), (0, 1))


@META_ARCH_REGISTRY.register()
class DenseDetector(Detector):
    """A backbone, a light pyramid on each of its maps, and YOLOv8's head."""

    sums_over_batch = True
    convolutional = True
    weighs_certainty = True
    learns_masks = True

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        keys = cfg.MODEL.DENSE = CfgNode()
        keys.WIDTH = 64
        keys.FLIP_AVERAGING = "auto"
        keys.NMS_IOU = 0.7
        keys.NMS_SIGMA = 0.25
        keys.VOTE_IOU = 0.6

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        require(cfg, "MODEL.DENSE", "WIDTH", POSITIVE)
        require(cfg, "MODEL.DENSE", "FLIP_AVERAGING", one_of(["auto", "on", "off"]))
        require(cfg, "MODEL.DENSE", "NMS_IOU", POSITIVE_SHARE)
        require(cfg, "MODEL.DENSE", "NMS_SIGMA", NOT_NEGATIVE)
        require(cfg, "MODEL.DENSE", "VOTE_IOU", SHARE)

    @staticmethod
    def inherit_config(cfg: CfgNode, earlier: CfgNode) -> None:
        inherit_head(cfg, earlier)
        if cfg.MODEL.DENSE.FLIP_AVERAGING == "auto":
            cfg.MODEL.DENSE.FLIP_AVERAGING = earlier.MODEL.DENSE.FLIP_AVERAGING

    @staticmethod
    def adapt_config(cfg: CfgNode, advice: Advice) -> None:
        adapt_head(cfg, advice)
        note_download(cfg, cfg.MODEL.WEIGHTS)
        if cfg.MODEL.DENSE.FLIP_AVERAGING == "auto":
            cheap = not advice.tiled and advice.size <= _LARGEST_FLIPPED
            cfg.MODEL.DENSE.FLIP_AVERAGING = "on" if cheap and cfg.INPUT.AUGMENT.HORIZONTAL_FLIP else "off"

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        pyramid: Pyramid,
        head: DenseHead,
        suppression: Suppression,
        input_spec: InputSpec,
        flip_averaging: bool = False,
        vertical_flips: bool = False,
        mask_head: MaskHead | None = None,
    ) -> None:
        super().__init__(input_spec)
        self.backbone, self.pyramid, self.head, self.mask_head = backbone, pyramid, head, mask_head
        self.suppression, self.flip_averaging = suppression, flip_averaging
        self._views = EVERY_FLIP if vertical_flips else MIRRORED

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        (backbone, shapes), keys = build_backbone_for_masks(cfg), cfg.MODEL.DENSE
        pyramid = Pyramid(shapes, keys.WIDTH)
        return {
            "backbone": backbone,
            "pyramid": pyramid,
            "head": DenseHead(
                [keys.WIDTH] * len(shapes),
                [shape.stride for shape in shapes],
                cfg.MODEL.NUM_CLASSES,
                assignment_of(cfg),
            ),
            "mask_head": build_mask_head(cfg, backbone, pyramid),
            "suppression": Suppression(keys.NMS_IOU, keys.NMS_SIGMA, keys.VOTE_IOU),
            "flip_averaging": keys.FLIP_AVERAGING == "on",
            "vertical_flips": cfg.INPUT.AUGMENT.VERTICAL_FLIP > 0,
            "input_spec": InputSpec.from_config(cfg),
        }

    def load_pretrained(self, source: str) -> None:
        load_detr_backbone(getattr(self.backbone, "network", self.backbone), source)

    def feature_maps(self) -> dict[str, FeatureMap]:
        return named_outputs(self.backbone) | named_outputs(self.pyramid)

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        levels = self._levels(maps := self.backbone(images))
        losses = dense_losses(self.head(levels), targets)
        if self.mask_head is not None:
            for name, loss in mask_losses(self.mask_head(maps, levels), images.shape[2:], targets).items():
                losses[name] = loss * len(targets) * comm.get_world_size()
        return losses

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        views, strides = self._views if self.flip_averaging else (), self.head.strides
        # Only the cells that hold the image are flipped: training shows padding below and to the right alone.
        spans = (sizes + max(strides) - 1) // max(strides) * max(strides)
        flipped = [
            _flipped(images, spans, axes).contiguous(memory_format=torch.channels_last) for axes in views
        ]
        # An ONNX graph that uses its weights in several passes is four times as slow in INT8.
        at_once = views and torch.onnx.is_in_onnx_export()
        first, *later = [torch.cat([images, *flipped])] if at_once else [images, *flipped]
        levels = self._levels(maps := self.backbone(first))
        outputs = [self.head(levels), *(self.head(self._levels(self.backbone(own))) for own in later)]
        if at_once:
            count = images.shape[0]
            maps, levels = {name: own[:count] for name, own in maps.items()}, [own[:count] for own in levels]
        if views:
            found = average_flips(outputs, images, spans, strides, views)
        else:
            found = outputs[0].boxes, outputs[0].logits.sigmoid()
        return found if self.mask_head is None else (*found, self.mask_head(maps, levels))

    def _levels(self, maps: dict[str, Tensor]) -> list[Tensor]:
        return list(self.pyramid(list(maps.values())[-len(self.head.strides) :]).values())


def average_flips(
    outputs: Sequence[DenseOutput],
    images: Tensor,
    spans: Tensor,
    strides: Sequence[int],
    views: Sequence[Sequence[int]],
) -> tuple[Tensor, Tensor]:
    """The corners and scores of `Detector.candidates`, averaged cell by cell.

    `outputs` are for the `images`, and then for each of their `views`, flipped within the B×2 `spans`.
    """
    all_boxes, all_logits = (
        torch.cat(own).reshape(1 + len(views), -1, own[0].shape[1], own[0].shape[2])
        for own in ([output.boxes for output in outputs], [output.logits for output in outputs])
    )
    boxes, logits = [all_boxes[0]], [all_logits[0]]
    for view, axes in enumerate(views, 1):
        corners = list(all_boxes[view].unbind(2))
        for axis in axes:
            span, start, end = spans[:, axis, None], 1 - axis, 3 - axis
            corners[start], corners[end] = span - corners[end], span - corners[start]
        cells = _flipped_cells(images, spans, strides, axes)
        for found, values in ((boxes, torch.stack(corners, 2)), (logits, all_logits[view])):
            found.append(values.gather(1, cells[..., None].expand_as(values)))
    # A view that sees nothing in a cell has no box worth counting there.
    # onnxruntime's own sigmoid is too coarse near 0 to weigh by, and a sure model would fail to export.
    weights = 1 / (1 + (-torch.stack(logits).amax(3, keepdim=True)).exp()) + 1e-12
    return (weights / weights.sum(0) * torch.stack(boxes)).sum(0), torch.stack(logits).sigmoid().mean(0)


def _flipped_cells(images: Tensor, spans: Tensor, strides: Sequence[int], axes: Sequence[int]) -> Tensor:
    """B×K: for each cell of the head, the one that covers the same pixels in the view."""
    cells, start = [], 0
    for stride in strides:
        rows, columns = images.shape[2] // stride, images.shape[3] // stride
        grid = start + torch.arange(rows * columns, device=images.device).view(1, 1, rows, columns)
        cells.append(_flipped(grid.expand(images.shape[0], -1, -1, -1), spans // stride, axes).flatten(1))
        start = start + rows * columns
    return torch.cat(cells, 1)


def _flipped(maps: Tensor, spans: Tensor, axes: Sequence[int]) -> Tensor:
    """B×C×H×W maps, each with as many of its first rows or columns reversed as the B×2 `spans` say."""
    for axis in axes:
        places, span = torch.arange(maps.shape[2 + axis], device=maps.device), spans[:, axis, None]
        order = torch.where(places < span, span - 1 - places, places)
        maps = maps.gather(2 + axis, order[:, None].unsqueeze(3 - axis).expand_as(maps))
    return maps
