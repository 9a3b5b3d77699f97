"""Building the model that a run starts from."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode
from torch import nn

from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector, Detector, build_model
from contreg_d2.modeling.weights.classes import keep_classes
from contreg_d2.modeling.weights.detectron2_files import load_detectron2_weights
from contreg_d2.runs.checkpoint import Checkpoint, ForeignWeights, load_checkpoint
from contreg_d2.schema.values import with_values

logger = logging.getLogger(__name__)


def starting_config(cfg: CfgNode) -> CfgNode | None:
    """The config of MODEL.WEIGHTS, if that is one of this project's checkpoints."""
    own = _own_checkpoint(cfg.MODEL.WEIGHTS)
    return own.cfg if own else None


def build_initial_model(cfg: CfgNode, categories: list[Category]) -> ContinuityDetector:
    """The model of a resolved config, with MODEL.WEIGHTS loaded as far as they fit `categories`."""
    source, own = cfg.MODEL.WEIGHTS, _own_checkpoint(cfg.MODEL.WEIGHTS)
    model = build_model(cfg, pretrained=own is None)
    if own is not None:
        _fine_tune_from(own, model.detector, cfg, categories)
    elif source and isinstance(model.detector, Detector):
        model.detector.load_pretrained(source)
    elif source:
        load_detectron2_weights(model.detector, source)
    return model


def _own_checkpoint(source: str) -> Checkpoint | None:
    if Path(source).is_file():
        with suppress(ForeignWeights):
            return load_checkpoint(Path(source))
    return None


def _fine_tune_from(own: Checkpoint, detector: nn.Module, cfg: CfgNode, categories: list[Category]) -> None:
    state, source = detector.state_dict(), cfg.MODEL.WEIGHTS
    old, new = ([category.name for category in each] for each in (own.categories, categories))

    def shapes_for(count: int) -> dict[str, torch.Size]:
        other = with_values(cfg, {"MODEL.NUM_CLASSES": count, "MODEL.DEVICE": "cpu"})
        return {
            name: t.shape for name, t in build_model(other, pretrained=False).detector.state_dict().items()
        }

    # The class head is whatever changes shape with the class count.
    as_stored = one_more = {name: tensor.shape for name, tensor in state.items()}
    if old != new:
        as_stored, one_more = shapes_for(len(old)), shapes_for(len(new) + 1)
        fresh = ", ".join(name for name in new if name not in old)
        logger.info(
            f"{source} has other classes. They are kept by name{f'; new are {fresh}' if fresh else ''}."
        )
    for name, tensor in state.items():
        given = own.detector.get(name)
        if (
            given is not None
            and name in getattr(detector, "resizable", ())
            and given.shape[1:] == tensor.shape[1:]
        ):
            tensor[: len(given)] = given[: len(tensor)]
        elif given is None or given.shape != as_stored[name]:
            raise UserError(
                f"MODEL.WEIGHTS {source} is of another architecture: "
                f"it has no {name} of shape {list(as_stored[name])}"
            )
        else:
            keep_classes(name, tensor, given.to(tensor.device), one_more[name], old, new)
    detector.load_state_dict(state)
