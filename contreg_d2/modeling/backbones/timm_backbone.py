"""Any timm network with feature maps, as a Detectron2 backbone."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from contreg_d2.errors import UserError
from contreg_d2.modeling.ops.cpu_tuning import speed_up_convolutions


class TimmBackbone(Backbone):
    """Names each map by its stride as Detectron2 does: res2 at stride 4 to res5 at stride 32.

    `freeze_at` also follows Detectron2: 1 freezes the stem, and n everything up to res<n>.
    """

    def __init__(
        self, *, name: str, pretrained: bool, out_features: Sequence[str], freeze_at: int, freeze_norm: bool
    ) -> None:
        import timm  # takes seconds, and most detectors do without

        super().__init__()
        try:
            self.network = timm.create_model(name, features_only=True, pretrained=pretrained)
        except (RuntimeError, OSError) as error:
            raise UserError(f"MODEL.TIMM.NAME {name}: {error}") from error
        speed_up_convolutions(self.network)
        info = self.network.feature_info
        self._names = [f"res{stride.bit_length() - 1}" for stride in info.reduction()]
        if not set(out_features) <= set(self._names):
            offered = ", ".join(dict.fromkeys(self._names))
            raise UserError(f"MODEL.TIMM.OUT_FEATURES: {name} offers {offered}, not {list(out_features)}")
        self._out_features = list(out_features)
        self._out_feature_channels = dict(zip(self._names, info.channels(), strict=True))
        self._out_feature_strides = dict(zip(self._names, info.reduction(), strict=True))

        frozen = [m for m, s in zip(info.module_name(), info.reduction(), strict=True) if s <= 2**freeze_at]
        self._fixed_norms = self._freeze_through(frozen[-1]) if frozen else []
        if freeze_norm:
            self._fixed_norms = [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d)]
        for norm in self._fixed_norms:
            norm.requires_grad_(False)
        self.train()

    def _freeze_through(self, last: str) -> list[nn.BatchNorm2d]:
        """Freeze every layer up to the end of the one named `last`, and return the batch norms there."""
        # timm's feature wrappers flatten "stages.0" to "stages_0".
        layers = [(f"{name.replace('.', '_')}_", layer) for name, layer in self.network.named_modules()]
        end = max(i for i, (name, _) in enumerate(layers) if name.startswith(f"{last.replace('.', '_')}_"))
        for _, layer in layers[: end + 1]:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        return [layer for _, layer in layers[: end + 1] if isinstance(layer, nn.BatchNorm2d)]

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = dict(zip(self._names, self.network(images), strict=True))
        # Transformers such as Swin put the channels last.
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return {n: maps[n].permute(0, 3, 1, 2) if channels_last else maps[n] for n in self._out_features}


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    keys = cfg.MODEL.TIMM
    return TimmBackbone(
        name=keys.NAME,
        pretrained=keys.PRETRAINED,
        out_features=keys.OUT_FEATURES,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        freeze_norm=keys.FREEZE_NORM,
    )
