"""A one-stage detector of a backbone, a light pyramid and YOLOv8's head. Its keys are under MODEL.DENSE."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor

from contreg_d2.data.dataset.advice import Advice
from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec, named_outputs
from contreg_d2.modeling.heads.dense import DenseHead, Pyramid, adapt_head, assignment_of, inherit_head
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.heads.flips import DensePass, FlippedBatch, Views, adapt_flips, views_of
from contreg_d2.modeling.heads.masks import MaskHead, build_backbone_for_masks, build_mask_head, mask_losses
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.modeling.weights.hub import load_detr_backbone, note_download
from contreg_d2.schema.values import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, SHARE, one_of, require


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
        adapt_flips(cfg.MODEL.DENSE, cfg, advice)

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        pyramid: Pyramid,
        head: DenseHead,
        suppression: Suppression,
        input_spec: InputSpec,
        views: Views = (),
        mask_head: MaskHead | None = None,
    ) -> None:
        super().__init__(input_spec)
        self.backbone, self.pyramid, self.head, self.mask_head = backbone, pyramid, head, mask_head
        self.suppression, self.views = suppression, views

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
            "views": views_of(keys, cfg),
            "input_spec": InputSpec.from_config(cfg),
        }

    def load_pretrained(self, source: str) -> None:
        load_detr_backbone(getattr(self.backbone, "network", self.backbone), source)

    def feature_maps(self) -> dict[str, FeatureMap]:
        return named_outputs(self.backbone) | named_outputs(self.pyramid)

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        maps, levels, output = self._run(images, sizes)
        losses = dense_losses(output, targets)
        if self.mask_head is not None:
            for name, loss in mask_losses(self.mask_head(maps, levels), images.shape[2:], targets).items():
                losses[name] = loss * len(targets) * comm.get_world_size()
        return losses

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        flips = FlippedBatch(images, sizes, self.head.strides, self.views)
        maps, levels, output = flips.run(self._run)
        masks = [] if self.mask_head is None else [self.mask_head(maps, flips.plain(levels))]
        return *flips.mean(output), *masks

    def _run(self, images: Tensor, sizes: Tensor) -> DensePass:
        maps = self.backbone(images)
        levels = list(self.pyramid(list(maps.values())[-len(self.head.strides) :]).values())
        return DensePass(maps, levels, self.head(levels))
