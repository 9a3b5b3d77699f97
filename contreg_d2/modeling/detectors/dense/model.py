"""The dense detector."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Instances
from torch import Tensor

from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, named_outputs
from contreg_d2.modeling.heads.config import assignment_of
from contreg_d2.modeling.heads.dense import DenseHead, DenseOutput
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.heads.pyramid import Pyramid
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.modeling.weights.hub import load_detr_backbone

from . import config
from .flips import EVERY_FLIP, MIRRORED, average_flips


@META_ARCH_REGISTRY.register()
class DenseDetector(Detector):
    """A backbone, a light pyramid on each of its maps, and YOLOv8's head."""

    sums_over_batch = True
    convolutional = True
    weighs_certainty = True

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
        vertical_flips: bool = False,
    ) -> None:
        super().__init__(input_spec)
        self.backbone, self.pyramid, self.head = backbone, pyramid, head
        self.suppression, self.flip_averaging = suppression, flip_averaging
        self._views = EVERY_FLIP if vertical_flips else MIRRORED

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone, keys = build_backbone(cfg), cfg.MODEL.DENSE
        shapes, width = list(backbone.output_shape().values()), keys.WIDTH
        return {
            "backbone": backbone,
            "pyramid": Pyramid(shapes, width),
            "head": DenseHead(
                [width] * len(shapes),
                [shape.stride for shape in shapes],
                cfg.MODEL.NUM_CLASSES,
                assignment_of(cfg),
            ),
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
        return dense_losses(self._predict(images), targets)

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        if self.flip_averaging:
            return average_flips(self._predict, images, sizes, self.head.strides, self._views)
        output = self._predict(images)
        return output.boxes, output.logits.sigmoid()

    def _predict(self, images: Tensor) -> DenseOutput:
        return self.head(list(self.pyramid(list(self.backbone(images).values())).values()))
