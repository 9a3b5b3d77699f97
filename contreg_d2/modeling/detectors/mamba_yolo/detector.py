"""Mamba YOLO as a detector, with YOLOv8's head and loss. Its key is under MODEL.MAMBA_YOLO."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor

from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec
from contreg_d2.modeling.heads.dense import DenseHead, DenseOutput
from contreg_d2.modeling.heads.dense_loss import dense_losses
from contreg_d2.modeling.ops.selection import Suppression
from contreg_d2.schema.values import one_of, require

from .network import SIZES, STRIDES, MambaBackbone, MambaNeck, Size


@META_ARCH_REGISTRY.register()
class MambaYolo(Detector):
    """A state-space backbone and neck under the dense head."""

    suppression = Suppression(0.7)
    sums_over_batch = True
    exportable = False  # the scan is a Python loop with its own backward pass

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        cfg.MODEL.MAMBA_YOLO = CfgNode({"SIZE": "t"})

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        require(cfg, "MODEL.MAMBA_YOLO", "SIZE", one_of(SIZES))

    @configurable
    def __init__(self, *, size: Size, num_classes: int, input_spec: InputSpec) -> None:
        super().__init__(input_spec)
        self._channels = size.widths[1:]
        self.backbone = MambaBackbone(size)
        self.neck = MambaNeck(size)
        self.head = DenseHead(self._channels, STRIDES, num_classes)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "size": SIZES[cfg.MODEL.MAMBA_YOLO.SIZE],
            "num_classes": cfg.MODEL.NUM_CLASSES,
            "input_spec": InputSpec.from_config(cfg),
        }

    def feature_maps(self) -> dict[str, FeatureMap]:
        return {
            name: FeatureMap(getattr(self.neck, name), channels, stride)
            for name, channels, stride in zip(("p3", "p4", "p5"), self._channels, STRIDES, strict=True)
        }

    def losses(self, images: Tensor, sizes: Tensor, targets: list[Instances]) -> dict[str, Tensor]:
        return dense_losses(self._predict(images), targets)

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        output = self._predict(images)
        return output.boxes, output.logits.sigmoid()

    def _predict(self, images: Tensor) -> DenseOutput:
        return self.head(self.neck(*self.backbone(images)))
