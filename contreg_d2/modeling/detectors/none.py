"""What stands in the detector's place in a model that has only a surface model."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor

from contreg_d2.errors import UserError
from contreg_d2.modeling.detector import Detector, FeatureMap, InputSpec


@META_ARCH_REGISTRY.register()
class NoDetector(Detector):
    """Finds nothing, in its one class."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(InputSpec.from_config(cfg))

    @staticmethod
    def check_config(cfg: CfgNode) -> None:
        if not cfg.MODEL.SURFACE.ENABLED:
            raise UserError("a model without a detector needs MODEL.SURFACE.ENABLED True")
        if cfg.MODEL.CONTINUITY.METHOD != "none" or cfg.TEACHER.SURVEYS or cfg.MODEL.WEIGHTS:
            raise UserError("MODEL.CONTINUITY.METHOD, TEACHER and MODEL.WEIGHTS are for a detector")

    def candidates(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        nothing = images[:, :1, :1, 0] * sizes[:, None, :1] * 0  # so that an ONNX graph keeps both inputs
        return nothing.expand(-1, -1, 4), nothing

    def feature_maps(self) -> dict[str, FeatureMap]:
        return {}
