"""Weights in the layout of `facebook/detr-resnet-50`, from the Hugging Face hub or from disk."""

import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from contreg_d2.errors import UserError

_BACKBONE = re.compile(r"^(model\.)?backbone\.(conv_encoder\.)?model\.")


def read_detr_weights(source: str) -> dict[str, Tensor]:
    """The tensors of `source`: a name on the hub, a folder with model.safetensors, or such a file."""
    from huggingface_hub import hf_hub_download  # slow to import

    path = Path(source)
    if not path.exists() and path.suffix in (".pth", ".pt", ".safetensors"):
        raise UserError(f"MODEL.WEIGHTS {source}: no such file")
    try:
        if not path.exists():
            path = Path(hf_hub_download(source, "model.safetensors"))
        return load_file(path / "model.safetensors" if path.is_dir() else path)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"MODEL.WEIGHTS {source}: neither a contreg_d2 checkpoint nor DETR weights in safetensors "
            f"({cause})"
        ) from error


def load_detr_backbone(network: nn.Module, source: str) -> None:
    """Fill a timm ResNet with the backbone of the DETR in `source`. It may lack the later stages."""
    given = {_BACKBONE.sub("", name): tensor for name, tensor in read_detr_weights(source).items()}
    state = network.state_dict()
    for name, own in state.items():
        if name.endswith("num_batches_tracked"):  # DETR's batch norms are frozen, and count nothing
            continue
        if name not in given or given[name].shape != own.shape:
            raise UserError(
                f"MODEL.WEIGHTS {source} does not fit this backbone: it has no {name} of shape "
                f"{list(own.shape)}. For another network, start from dense/r18_baseline.yaml"
            )
        state[name] = given[name]
    network.load_state_dict(state)
