"""Reading other projects' weight files, and fitting them to a network."""

import logging
import pickle
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from contreg_d2.errors import UserError

logger = logging.getLogger(__name__)

# What a damaged pickle can raise.
PICKLE_ERRORS = (
    pickle.UnpicklingError,
    struct.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class StandIn:
    """Takes the place of each class and function that a file names. It does nothing but keep attributes."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.attributes = state if isinstance(state, dict) else {}


def existing_file(source: str) -> Path:
    """A value of MODEL.WEIGHTS as a path, if there is such a file."""
    if not Path(source).is_file():
        raise UserError(f"MODEL.WEIGHTS {source}: no such file")
    return Path(source)


def read_torch_file(path: Path) -> Any:
    """The tensors and plain data of a `torch.save` file, with a `StandIn` for every other object."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(StandIn, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PICKLE_ERRORS as error:
        raise UserError(f"MODEL.WEIGHTS {path}: damaged, or not a PyTorch file of weights") from error


def load_same_architecture(
    network: nn.Module,
    weights: Mapping[str, Tensor],
    source: str,
    *,
    in_class_head: Callable[[str], bool],
    advice: str,
) -> None:
    """Load every weight, or all but a class head of another shape. Any other difference is refused."""
    ours, theirs = (
        {name: value.shape for name, value in state.items() if not name.endswith("num_batches_tracked")}
        for state in (network.state_dict(), weights)
    )
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if misfits := [name for name in differing if not in_class_head(name)]:
        raise UserError(
            f"MODEL.WEIGHTS {source}: another architecture; {len(misfits)} weights do not fit, "
            f"such as {misfits[0]}. {advice}"
        )
    if differing:
        logger.warning("%s: its class head has another shape or class count, so ours starts fresh", source)
    kept = {name: weights[name] for name in ours if not (differing and in_class_head(name))}
    network.load_state_dict(kept, strict=False)
