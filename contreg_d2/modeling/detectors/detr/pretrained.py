"""Loads the weights of the original DETR, and those of transformers' port of it."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.foreign import state_of_parts
from contreg_d2.modeling.weights.hub import read_detr_weights, renamed

logger = logging.getLogger(__name__)

# Each list is applied in order. From torchvision's names to those of Detectron2's ResNet:
_RESNET: list[tuple[str, Any]] = [
    (r"^backbone\.(conv1|bn1)", r"backbone.stem.\1"),
    (r"\.layer(\d)\.", lambda match: f".res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
]
# From the original's names and transformers' to ours:
_TRANSFORMER: list[tuple[str, Any]] = [
    (r"^transformer\.", ""),
    (r"^input_proj(ection)?", "encoder.projection"),
    (r"^query_(embed|position_embeddings)\.weight", "decoder.queries"),
    (r"^class_(embed|labels_classifier)", "decoder.classifier"),
    (r"^bbox_(embed|predictor)\.layers\.(\d)", lambda match: f"decoder.regressor.{2 * int(match[2])}"),
    (r"\.layernorm\.", ".norm."),
    (r"^(encoder\..*)\.norm2", r"\1.norm3"),
    (r"\.(norm1|self_attn_layer_norm)", ".self_attention.norm"),
    (r"\.(norm2|encoder_attn_layer_norm)", ".cross_attention.norm"),
    (r"\.(norm3|final_layer_norm)", ".feedforward.norm"),
    (r"\.self_attn", ".self_attention.block"),
    (r"\.(multihead|encoder)_attn", ".cross_attention.block"),
    (r"\.q_proj", ".query"),
    (r"\.k_proj", ".key"),
    (r"\.v_proj", ".value"),
    (r"\.o(ut)?_proj", ".output"),
    (r"\.(linear|(mlp\.)?fc)1", ".feedforward.block.0"),
    (r"\.(linear|(mlp\.)?fc)2", ".feedforward.block.3"),
]


def load_transformers_weights(model: Any, source: str, parts: Sequence[str] = ()) -> None:
    """Fill a `Detr`, or `parts` of it, from a name on the Hugging Face hub, a folder or a file."""
    tensors, settings = read_detr_weights(source)
    of_timm = hasattr(model.backbone, "network")
    backbone = [(r"^backbone\.", "backbone.network.")] if of_timm else _RESNET
    loaded = _with_attention_split(renamed(tensors, [*backbone, *_TRANSFORMER]))
    state = state_of_parts(model, parts)
    for name, own in state.items():
        given = loaded.get(name)
        if given is not None and given.shape == own.shape:
            state[name] = given
        elif given is not None and name == "decoder.queries" and given.shape[1:] == own.shape[1:]:
            own[: len(given)] = given[: len(own)]
        elif given is not None and name.startswith("decoder.classifier."):
            if name.endswith("weight"):
                logger.info(f"{source} was trained on other classes: the class head starts fresh.")
        elif not name.endswith("num_batches_tracked"):  # DETR's batch norms are frozen, and count nothing
            raise UserError(
                f"MODEL.WEIGHTS {source} does not fit this model: it has no {name} of shape "
                f"{list(own.shape)}. To load only a part, set MODEL.WEIGHTS_PARTS, such as [backbone]"
            )
    model.load_state_dict(state, strict=False)
    if not parts:
        _warn_of_differences(model, source, loaded.keys() - state.keys(), settings)


def _with_attention_split(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The original's attention stacks its three input projections."""
    split: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        block, stacked, kind = name.partition(".in_proj_")
        names = [f"{block}.{role}.{kind}" for role in ("query", "key", "value")]
        split |= dict(zip(names, tensor.chunk(3), strict=False)) if stacked else {name: tensor}
    return split


def _warn_of_differences(model: Any, source: str, unused: set[str], settings: dict[str, Any]) -> None:
    """Those that let every weight fit, and yet make this another network."""
    ours = model.decoder.layers[0].self_attention.block.shape.heads
    heads = settings.get("nheads", settings.get("decoder_attention_heads", ours))
    extra = sorted(name for name in unused if not name.endswith("num_batches_tracked"))
    differences = [f"{len(extra)} weights that this one lacks, such as {extra[0]}"] if extra else []
    differences += [f"{heads} attention heads"] * (heads != ours)
    differences += ["a dilated backbone"] * bool(settings.get("dilation") and model.encoder.stride == 32)
    if differences:
        logger.warning(
            f"{source} will predict otherwise here, as its model had {', and '.join(differences)}."
        )
