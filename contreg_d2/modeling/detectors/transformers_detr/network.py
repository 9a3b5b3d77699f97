"""Builds one of transformers' DETR relatives around a timm backbone, and reads its pretrained weights."""

import importlib.util
import math
import re
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn

from contreg_d2.errors import UserError
from contreg_d2.modeling.backbones import TimmBackbone
from contreg_d2.modeling.weights.foreign import read_weights
from contreg_d2.modeling.weights.hub import download, is_hub_name, local_weights

_CLASS_PRIOR = 0.01


class MaskedBackbone(nn.Module):
    """The interface of transformers' backbones: each map with its padding mask."""

    def __init__(self, timm: TimmBackbone) -> None:
        super().__init__()
        self.timm = timm

    def forward(self, images: Tensor, valid: Tensor) -> list[tuple[Tensor, Tensor]]:
        shapes = self.timm.output_shape()
        return [
            (level, valid[:, :: shapes[name].stride, :: shapes[name].stride])
            for name, level in self.timm(images).items()
        ]


def require_transformers() -> None:
    """Raise a `UserError` unless the optional package is installed."""
    if importlib.util.find_spec("transformers") is None:
        raise UserError(
            'this detector needs transformers. Install it with: pip install "contreg_d2[transformers]"'
        )


def build_network(keys: CfgNode, backbone: TimmBackbone, num_classes: int) -> Any:
    """A `...ForObjectDetection` model for the keys under MODEL.TRANSFORMERS."""
    import transformers

    shapes = backbone.output_shape()
    channels, strides = [s.channels for s in shapes.values()], [s.stride for s in shapes.values()]
    if not strides or strides != [strides[0] * 2**level for level in range(len(strides))]:
        raise UserError(
            f"MODEL.TIMM.OUT_FEATURES must be consecutive maps, fine to coarse, not {list(shapes)}"
        )
    particular = {
        "deformable_detr": {"num_feature_levels": len(shapes) + 1},
        "conditional_detr": {},
        "rt_detr": {
            "num_feature_levels": len(shapes),
            "feat_strides": strides,
            "encoder_in_channels": channels,
            "encode_proj_layers": [len(shapes) - 1],
            "encoder_hidden_dim": keys.HIDDEN_DIM,
            "decoder_in_channels": [keys.HIDDEN_DIM] * len(shapes),
        },
    }
    # The model takes its input widths from a backbone that it builds itself. That one is then replaced.
    placeholder = transformers.ResNetConfig(
        hidden_sizes=channels, depths=[1] * len(shapes), out_indices=list(range(1, len(shapes) + 1))
    )
    config = transformers.AutoConfig.for_model(
        keys.TYPE,
        backbone_config=placeholder,
        num_labels=num_classes,
        num_queries=keys.NUM_QUERIES,
        d_model=keys.HIDDEN_DIM,
        encoder_attention_heads=keys.NUM_HEADS,
        decoder_attention_heads=keys.NUM_HEADS,
        encoder_ffn_dim=keys.FEEDFORWARD_DIM,
        decoder_ffn_dim=keys.FEEDFORWARD_DIM,
        encoder_layers=keys.ENCODER_LAYERS,
        decoder_layers=keys.DECODER_LAYERS,
        dropout=keys.DROPOUT,
        auxiliary_loss=keys.AUXILIARY_LOSSES,
        **particular[keys.TYPE],
    )
    network = transformers.AutoModelForObjectDetection.from_config(config)
    network.model.backbone = MaskedBackbone(backbone)
    # Their papers start the scores low. At transformers' 0.5, the background swamps the focal loss.
    for name, parameter in network.named_parameters():
        if in_class_head(name) and name.endswith("bias"):
            nn.init.constant_(parameter, math.log(_CLASS_PRIOR / (1 - _CLASS_PRIOR)))
    return network


def in_class_head(name: str) -> bool:
    """Whether the shape of this parameter depends on the number of classes."""
    return any(part in name for part in ("class_embed", "class_labels_classifier", "enc_score_head"))


def read_transformers_weights(source: str, network: Any) -> dict[str, Tensor]:
    """The stored weights under the names that `network` gives them. No code is run from their files."""
    if is_hub_name(source):
        download(source, "config.json")
    tensors, settings = read_weights(local_weights(source))
    _check_settings(settings, network.config, source)
    try:
        # The package knows how its layers were named in earlier versions.
        stored, report = type(network).from_pretrained(
            None,
            config=type(network.config).from_dict(settings),
            state_dict=tensors,
            output_loading_info=True,
        )
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"MODEL.WEIGHTS {source}: its weights do not fit its config.json: {error}") from error
    return {
        re.sub(r"^model\.backbone\.model\.(_backbone\.)?", "model.backbone.timm.network.", name): value
        for name, value in stored.state_dict().items()
        if name not in report["missing_keys"]
    }


def _check_settings(theirs: dict[str, Any], ours: Any, source: str) -> None:
    """Refuse the differences that the shapes of the weights would not show."""
    keys = {"model_type": "TYPE", "decoder_attention_heads": "NUM_HEADS"}
    if ours.model_type == "conditional_detr":
        keys["auxiliary_loss"] = "AUXILIARY_LOSSES"  # there it adds a norm between the decoder layers
    if "model_type" not in theirs:
        raise UserError(f"MODEL.WEIGHTS {source}: it needs transformers' config.json, with a model_type")
    for name, key in keys.items():
        if theirs.get(name, getattr(ours, name)) != getattr(ours, name):
            raise UserError(
                f"MODEL.WEIGHTS {source}: its {name} is {theirs[name]}, "
                f"but MODEL.TRANSFORMERS.{key} is {getattr(ours, name)}"
            )
    if theirs.get("dilation"):
        raise UserError(f"MODEL.WEIGHTS {source}: dilated (DC5) backbones are not supported")
