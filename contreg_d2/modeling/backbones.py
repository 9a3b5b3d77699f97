"""Any timm network as a Detectron2 backbone, alone or under Detectron2's feature pyramids."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import at_revision, downloading, note_download
from contreg_d2.schema.keys import IMAGENET_MEAN, IMAGENET_STD

_ON_HUB = ("hf-hub:", "hf_hub:")


class TimmBackbone(Backbone):
    """A timm network whose maps are named by stride as in Detectron2: res2 at stride 4 to res5 at stride 32.

    Args:
        out_features: the maps to return. Stages after the last of them are not built.
        freeze_at: as in Detectron2, 1 freezes the stem, and n everything up to res<n>.
        freeze_norm: keeps all batch norms as they were pretrained.
        size: the input's side in pixels, for networks that are built for one size.
        drop_path: the chance that training skips the last residual block. Earlier ones have less.
        source: where on the hub the pretrained weights are, as `name@revision`, if not where timm says.
        version: 1 builds all stages, and freezes no stem that lacks a map of its own.
    """

    def __init__(
        self,
        *,
        name: str,
        pretrained: bool,
        out_features: Sequence[str],
        freeze_at: int,
        freeze_norm: bool,
        size: int = 0,
        version: int = 2,
        drop_path: float = 0.0,
        source: str = "",
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"img_size": size} if size and _has_fixed_size(name) else {}
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            stages = _create(name, pretrained=False, **options).feature_info
        offered = {f"res{stride.bit_length() - 1}": i for i, stride in enumerate(stages.reduction())}
        if not out_features or not all(str(feature) in offered for feature in out_features):
            raise UserError(
                f"MODEL.TIMM.OUT_FEATURES: {name} offers {', '.join(offered)}, not {list(out_features)}"
            )
        self._indices = {feature: offered[feature] for feature in out_features}
        count = max(self._indices.values()) + 1 if version > 1 else len(stages.reduction())
        skips = {"drop_path_rate": drop_path} if drop_path and _can_skip_blocks(name) else {}
        self.network = _create(
            name,
            source if pretrained else "",
            pretrained=pretrained,
            out_indices=stages.out_indices[:count],
            **options,
            **skips,
        )
        self._drop_blocks_after(stages.module_name()[count - 1])
        self._shapes = {
            feature: ShapeSpec(channels=stages.channels()[i], stride=stages.reduction()[i])
            for feature, i in self._indices.items()
        }
        self._fixed_norms: list[nn.BatchNorm2d] = []
        self._check_maps(
            name, (size, size) if options else (96, 128), freeze_unused=count < len(stages.reduction())
        )

        frozen = [
            m for m, s in zip(stages.module_name(), stages.reduction(), strict=True) if s <= 2**freeze_at
        ]
        if frozen:
            self._freeze(name, frozen[:count][-1], through=True)
        elif freeze_at and version > 1:
            self._freeze(name, stages.module_name()[0], through=False)
        if freeze_norm:
            self._fixed_norms = [m for m in self.network.modules() if isinstance(m, nn.BatchNorm2d)]
        for norm in self._fixed_norms:
            norm.requires_grad_(False)
        self.train()

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.network(images)
        # Transformers such as Swin put the channels last.
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return {
            n: maps[i].permute(0, 3, 1, 2) if channels_last else maps[i] for n, i in self._indices.items()
        }

    def _drop_blocks_after(self, last: str) -> None:
        """timm does this itself for most networks, but not for EfficientNets and MobileNets."""
        blocks, (parent, _, index) = getattr(self.network, "blocks", None), last.partition(".")
        if isinstance(blocks, nn.Sequential) and parent == "blocks" and index.isdecimal():
            del blocks[int(index) + 1 :]

    def _check_maps(self, name: str, size: tuple[int, int], freeze_unused: bool) -> None:
        advice = "choose a network that halves its maps exactly, such as a ResNet or a ConvNeXt"
        with torch.enable_grad():
            try:
                maps = self.eval()(torch.zeros(1, 3, *size))
            except (AssertionError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise UserError(
                    f"MODEL.TIMM.NAME {name} cannot take this input ({cause}); {advice}"
                ) from error
            for feature, shape in self._shapes.items():
                if maps[feature].shape[1:] != (shape.channels, *(side // shape.stride for side in size)):
                    raise UserError(
                        f"MODEL.TIMM.NAME {name}: {feature} is not 1/{shape.stride} of the image; {advice}"
                    )
            if freeze_unused:  # DistributedDataParallel stops at a weight that gets no gradient
                weights, total = list(self.parameters()), [level.sum() for level in maps.values()]
                for weight, gradient in zip(
                    weights, torch.autograd.grad(total, weights, allow_unused=True), strict=True
                ):
                    weight.requires_grad_(gradient is not None)

    def _freeze(self, network: str, stage: str, through: bool) -> None:
        """Freeze every layer before `stage` and, with `through`, that stage too."""
        # timm's feature wrappers flatten "stages.0" to "stages_0", and some put the network under "model".
        layers = [
            (f"{name.replace('.', '_')}_".removeprefix("model_"), m)
            for name, m in self.network.named_modules()
        ]
        inside = [i for i, (name, _) in enumerate(layers) if name.startswith(f"{stage.replace('.', '_')}_")]
        if not inside:
            raise UserError(f"the stages of {network} cannot be frozen; set MODEL.BACKBONE.FREEZE_AT 0")
        for _, layer in layers[: inside[-1] + 1 if through else inside[0]]:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
            if isinstance(layer, nn.BatchNorm2d):
                self._fixed_norms.append(layer)


def _create(name: str, source: str = "", **options: Any) -> Any:
    import timm  # takes seconds, and most detectors do without

    if source:
        options["pretrained_cfg_overlay"] = {"hf_hub_id": source}
    try:
        with downloading(source or name) if source or name.startswith(_ON_HUB) else nullcontext():
            return timm.create_model(name, features_only=True, **options)
    except (AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"MODEL.TIMM.NAME {name}: {str(error).partition(chr(10))[0]}") from error


def _hub_name(name: str) -> str:
    """The name of the network's weights on the hub, or "" if they are not there."""
    if name.startswith(_ON_HUB):
        return name.partition(":")[2]
    return getattr(_published_config(name), "hf_hub_id", None) or ""


def _published_config(name: str) -> Any:
    """timm's record of how a network was pretrained, or None if it has none without a download."""
    import timm

    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError:  # building the network will say what is wrong with the name
        return None


def _can_skip_blocks(name: str) -> bool:
    """timm tells only by refusing to build the network."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            _create(name, pretrained=False, drop_path_rate=0.1)
    except UserError:
        return False
    return True


def _has_fixed_size(name: str) -> bool:
    return bool(getattr(_published_config(name), "fixed_input_size", False))


def adapt_to_timm(cfg: CfgNode) -> None:
    """Give the network its own mean and spread, unless the user has set others, and a window that fits."""
    model, published = cfg.MODEL, _published_config(cfg.MODEL.TIMM.NAME)
    if model.TIMM.PRETRAINED:
        note_download(cfg, _hub_name(model.TIMM.NAME))
    if _has_fixed_size(model.TIMM.NAME):
        cfg.INPUT.TILING.WINDOW = 0
    untouched = (list(model.PIXEL_MEAN), list(model.PIXEL_STD)) == (IMAGENET_MEAN, IMAGENET_STD)
    if published and untouched and model.TIMM.VERSION > 1 and len(published.mean) == 3:
        model.PIXEL_MEAN, model.PIXEL_STD = (
            [round(255.0 * v, 4) for v in part] for part in (published.mean, published.std)
        )


def timm_builder(build: Any) -> Any:
    """Registers a function that builds a backbone on MODEL.TIMM."""
    build.adapt_config = adapt_to_timm
    return BACKBONE_REGISTRY.register()(build)


@timm_builder
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    """The network that MODEL.TIMM describes."""
    keys = cfg.MODEL.TIMM
    return TimmBackbone(
        name=keys.NAME,
        pretrained=keys.PRETRAINED,
        out_features=keys.OUT_FEATURES,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        freeze_norm=keys.FREEZE_NORM,
        size=cfg.INPUT.SIZE,
        version=keys.VERSION,
        drop_path=keys.DROP_PATH,
        source=at_revision(cfg, _hub_name(keys.NAME)),
    )


@timm_builder
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Adds p6 by subsampling p5."""
    return _pyramid(cfg, _bottom_up(cfg, input_shape), LastLevelMaxPool())


@timm_builder
def build_retinanet_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Adds p6 and p7 by convolutions on res5."""
    bottom_up = _bottom_up(cfg, input_shape)
    top = LastLevelP6P7(bottom_up.output_shape()["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    return _pyramid(cfg, bottom_up, top)


def _bottom_up(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    levels, offered = list(cfg.MODEL.FPN.IN_FEATURES), cfg.MODEL.TIMM.OUT_FEATURES
    consecutive = [f"res{level}" for level in range(6 - len(levels), 6)]
    if not levels or levels != consecutive or not set(levels) <= set(offered):
        raise UserError(
            "MODEL.FPN.IN_FEATURES must be consecutive maps of MODEL.TIMM.OUT_FEATURES "
            f"that end in res5, not {levels}"
        )
    return build_timm_backbone(cfg, input_shape)


def _pyramid(cfg: CfgNode, bottom_up: TimmBackbone, top: nn.Module) -> FPN:
    keys = cfg.MODEL.FPN
    return FPN(bottom_up, keys.IN_FEATURES, keys.OUT_CHANNELS, keys.NORM, top, keys.FUSE_TYPE)
