"""A plug-in that adds a regulariser and a detector, each with a config key of its own."""

from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn

from contreg_d2.continuity import ContinuityMethod, Term, register_method
from contreg_d2.modeling import DenseHead, Detector, FeatureMap, InputSpec, Suppression, dense_losses


@register_method("uniformity")
class Uniformity(ContinuityMethod):
    """Pulls each cell towards the mean of its image's normal surface."""

    @dataclass(frozen=True)
    class Options:
        tolerance: float = 0.0  # the key MODEL.CONTINUITY.TOLERANCE

    def forward(self, z: Tensor, weights: Tensor, valid: Tensor) -> dict[str, Term]:
        shares = weights[:, None] / weights.sum((1, 2))[:, None, None, None].clamp(min=1e-6)
        distance = (z - (z * shares).sum((2, 3), keepdim=True)).abs().mean(1)
        return {"uniformity": Term((distance - self.settings.tolerance).relu(), weights)}


@META_ARCH_REGISTRY.register()
class OneLevelDetector(Detector):
    """Three convolutions down to stride 8, under the dense head."""

    suppression = Suppression(iou=0.6)
    sums_over_batch = True  # as `dense_losses` does

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        cfg.MODEL.ONE_LEVEL = CfgNode({"WIDTH": 32})

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(InputSpec.from_config(cfg))
        self.width = width = cfg.MODEL.ONE_LEVEL.WIDTH
        stages = [(nn.Conv2d(c, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()) for c in (3, width, width)]
        self.backbone = nn.Sequential(*(layer for stage in stages for layer in stage))
        self.head = DenseHead([width], [8], cfg.MODEL.NUM_CLASSES, assignment="overlap")

    def feature_maps(self) -> dict[str, FeatureMap]:
        return {"p3": FeatureMap(self.backbone, channels=self.width, stride=8)}

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Any]) -> dict[str, Tensor]:
        return dense_losses(self.head([self.backbone(images)]), targets)

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        output = self.head([self.backbone(images)])
        return output.boxes, output.logits.sigmoid()
