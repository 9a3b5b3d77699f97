"""Pretrained weights from the Hugging Face hub, each at a fixed revision, and DETR's backbone."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn

from contreg_d2.errors import UserError

from .foreign import read_weights

# The weights of the shipped recipes, as they were measured.
PINNED = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# In order, from each way of naming the layers of DETR's ResNet to torchvision's.
_BACKBONE_RENAMES: list[tuple[str, Any]] = [
    (r"^(module\.)?(detr\.)?(model\.)?", ""),
    (r"^backbone\.(0\.body|(conv_encoder\.)?model)\.", "backbone."),
    (r"\.embedder\.embedder\.", ".layer.0."),
    (r"\.encoder\.stages\.(\d)\.layers\.", lambda match: f".layer{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.convolution\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.normalization\.", lambda match: f".bn{int(match[1]) + 1}."),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
]


def is_hub_name(source: str) -> bool:
    """Whether `source` is a model's name, with or without `@revision`, and no file or folder."""
    name = source.partition("@")[0]
    like_a_file = Path(source).exists() or name.endswith((".pth", ".pt", ".pkl", ".bin", ".safetensors"))
    return bool(_HUB_NAME.fullmatch(name)) and not like_a_file


def note_download(cfg: CfgNode, source: str) -> None:
    """Add `source` to MODEL.REVISIONS if the run will download it. `with_commits` fills in the revision."""
    if is_hub_name(source) and source not in dict(cfg.MODEL.REVISIONS):
        cfg.MODEL.REVISIONS = [*cfg.MODEL.REVISIONS, [source, ""]]


def with_commits(revisions: list[list[str]]) -> list[list[str]]:
    """MODEL.REVISIONS with a commit for each model: the one given, the pinned one, or the hub's latest."""
    return [
        [name, commit or PINNED.get(name) or download(name, "config.json").name] for name, commit in revisions
    ]


def at_revision(cfg: CfgNode, source: str) -> str:
    """`source` as `name@commit`, if it is a model on the hub whose commit is known."""
    commit = dict(cfg.MODEL.REVISIONS).get(source) or PINNED.get(source)
    return f"{source.partition('@')[0]}@{commit}" if commit and is_hub_name(source) else source


def download(source: str, *patterns: str) -> Path:
    """The cache's folder for `name` or `name@revision`, with the files that match `patterns`."""
    from huggingface_hub import snapshot_download  # slow to import

    name, _, revision = source.partition("@")
    with downloading(source):
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=list(patterns)))


@contextmanager
def downloading(source: str) -> Iterator[None]:
    """Turns the failure of a download inside the block into one line."""
    retries = logging.getLogger("huggingface_hub.utils._http")  # two lines for each of ten attempts
    disabled, retries.disabled = retries.disabled, True
    try:
        yield
    except Exception as error:  # the hub's client passes on those of its HTTP library, which share no base
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(". ")
        raise UserError(
            f"{source} cannot be downloaded from Hugging Face ({cause}). To work offline, start the run once "
            "on a machine with access, copy its ~/.cache/huggingface here, and set HF_HUB_OFFLINE=1"
        ) from error
    finally:
        retries.disabled = disabled


def local_weights(source: str) -> Path:
    """`source` if it is a file or a folder. For a name on the hub, its weights in the cache."""
    if not is_hub_name(source):
        if not Path(source).exists():
            raise UserError(f"MODEL.WEIGHTS {source}: no such file")
        return Path(source)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = source.partition("@")
    with downloading(source):
        try:
            return Path(hf_hub_download(name, "model.safetensors", revision=revision or None))
        except EntryNotFoundError:
            return Path(hf_hub_download(name, "pytorch_model.bin", revision=revision or None))


def read_detr_weights(source: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`read_weights` of a DETR, with torchvision's names for its ResNet, after `backbone.`."""
    tensors, settings = read_weights(local_weights(source))
    return renamed(tensors, _BACKBONE_RENAMES), settings


def renamed(tensors: dict[str, Tensor], renames: list[tuple[str, Any]]) -> dict[str, Tensor]:
    """The tensors, with each pair of a pattern and its replacement applied to their names in turn."""
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def load_detr_backbone(network: nn.Module, source: str) -> None:
    """Fill a timm ResNet with the backbone of the DETR in `source`. It may lack the later stages."""
    given = renamed(read_detr_weights(source)[0], [(r"^backbone\.", "")])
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
