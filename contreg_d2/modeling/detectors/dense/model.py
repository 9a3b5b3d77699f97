"""The dense detector."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Instances
from torch import Tensor

from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, named_outputs
from contreg_d2.modeling.heads.dense import DenseHead, DenseOutput
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.heads.pyramid import Pyramid
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.modeling.weights.hub import load_detr_backbone

from . import config


@META_ARCH_REGISTRY.register()
class DenseDetector(Detector):
    """A backbone, a light pyramid on each of its maps, and YOLOv8's head."""

    sums_over_batch = True
    convolutional = True

    add_config = staticmethod(config.add_config)
    check_config = staticmethod(config.check_config)
    inherit_config = staticmethod(config.inherit_config)
    adapt_config = staticmethod(config.adapt_config)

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
    ) -> None:
        super().__init__(input_spec)
        self.backbone, self.pyramid, self.head = backbone, pyramid, head
        self.suppression, self.flip_averaging = suppression, flip_averaging

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone = build_backbone(cfg)
        shapes, width = list(backbone.output_shape().values()), cfg.MODEL.DENSE.WIDTH
        return {
            "backbone": backbone,
            "pyramid": Pyramid(shapes, width),
            "head": DenseHead(
                [width] * len(shapes),
                [shape.stride for shape in shapes],
                cfg.MODEL.NUM_CLASSES,
                cfg.MODEL.DENSE_HEAD.ASSIGNMENT,
            ),
            "suppression": Suppression(cfg.MODEL.DENSE.NMS_IOU, cfg.MODEL.DENSE.NMS_SIGMA),
            "flip_averaging": cfg.MODEL.DENSE.FLIP_AVERAGING == "on",
            "input_spec": InputSpec.from_config(cfg),
        }

    def load_pretrained(self, source: str) -> None:
        load_detr_backbone(getattr(self.backbone, "network", self.backbone), source)

    def feature_maps(self) -> dict[str, FeatureMap]:
        return named_outputs(self.backbone) | named_outputs(self.pyramid)

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        return dense_losses(self._predict(images), targets)

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        output = self._predict(images)
        boxes, scores = output.boxes, output.logits.sigmoid()
        if not self.flip_averaging:
            return boxes, scores
        mirrored = self._predict(images.flip(3))
        partners = self._mirrored_cells(images)
        x0, y0, x1, y1 = mirrored.boxes[:, partners].unbind(2)
        width = images.shape[3]
        other_boxes = torch.stack([width - x1, y0, width - x0, y1], 2)
        other_scores = mirrored.logits[:, partners].sigmoid()
        # A view that sees nothing in a cell has no box worth counting there.
        share = (scores.amax(2) / (scores.amax(2) + other_scores.amax(2) + 1e-12))[..., None]
        return share * boxes + (1 - share) * other_boxes, (scores + other_scores) / 2

    def _mirrored_cells(self, images: Tensor) -> Tensor:
        """For each of the head's K cells, the one that covers the same pixels in the mirror image."""
        cells, start = [], 0
        for stride in self.head.strides:
            rows, columns = images.shape[2] // stride, images.shape[3] // stride
            cells.append(
                start
                + torch.arange(rows * columns, device=images.device).view(rows, columns).flip(1).flatten()
            )
            start = start + rows * columns
        return torch.cat(cells)

    def _predict(self, images: Tensor) -> DenseOutput:
        return self.head(list(self.pyramid(list(self.backbone(images).values())).values()))
