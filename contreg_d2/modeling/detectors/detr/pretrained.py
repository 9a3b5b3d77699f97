"""Loads DETR weights in the layout of `facebook/detr-resnet-50`."""

import logging
import re

from torch import nn

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import read_detr_weights

logger = logging.getLogger(__name__)

# Applied in order, from transformers' names to ours.
_RENAMES = [
    (r"^model\.", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone."),
    (r"^backbone\.(conv1|bn1)", r"backbone.stem.\1"),
    (r"\.layer(\d)\.", lambda match: f".res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    (r"^input_projection", "encoder.projection"),
    (r"^query_position_embeddings\.weight", "decoder.queries"),
    (r"^class_labels_classifier", "decoder.classifier"),
    (r"^bbox_predictor\.layers\.(\d)", lambda match: f"decoder.regressor.{2 * int(match[1])}"),
    (r"\.layernorm\.", ".norm."),
    (r"\.self_attn", ".self_attention"),
    (r"\.encoder_attn", ".cross_attention"),
    (r"\.final_layer_norm", ".feedforward.norm"),
    (r"_layer_norm", ".norm"),
    (r"\.q_proj", ".block.query"),
    (r"\.k_proj", ".block.key"),
    (r"\.v_proj", ".block.value"),
    (r"\.o(ut)?_proj", ".block.output"),
    (r"\.(mlp\.)?fc1", ".feedforward.block.0"),
    (r"\.(mlp\.)?fc2", ".feedforward.block.3"),
]


def load_transformers_weights(model: nn.Module, source: str) -> None:
    """`source` is a name on the Hugging Face hub, a folder with model.safetensors, or such a file."""
    loaded = {_rename(name): tensor for name, tensor in read_detr_weights(source).items()}
    state = model.state_dict()
    for name, own in state.items():
        given = loaded.get(name)
        if given is not None and given.shape == own.shape:
            state[name] = given
        elif given is not None and name == "decoder.queries" and given.shape[1:] == own.shape[1:]:
            own[: len(given)] = given[: len(own)]
        elif given is not None and name.startswith("decoder.classifier."):
            if name.endswith("weight"):
                logger.info(f"{source} was trained on other classes: the class head starts fresh.")
        else:
            raise UserError(
                f"MODEL.WEIGHTS {source} does not fit this model: it has no {name} of shape {list(own.shape)}"
            )
    model.load_state_dict(state)


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name
