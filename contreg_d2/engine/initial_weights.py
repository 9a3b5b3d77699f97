"""Building the model that a run starts from."""

import logging
from contextlib import suppress
from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.modeling import ContinuityDetector, Detector, build_model
from contreg_d2.modeling.weights.detectron2_files import load_detectron2_weights
from contreg_d2.runs.checkpoint import Checkpoint, ForeignWeights, load_checkpoint

logger = logging.getLogger(__name__)


def build_initial_model(cfg: CfgNode, categories: list[Category]) -> ContinuityDetector:
    source, own = cfg.MODEL.WEIGHTS, None
    if Path(source).is_file():
        with suppress(ForeignWeights):
            own = load_checkpoint(Path(source))
    model = build_model(cfg, pretrained=own is None)
    if own is not None:
        _fine_tune_from(own, model.detector, cfg, categories)
    elif source and isinstance(model.detector, Detector):
        model.detector.load_pretrained(source)
    elif source:
        load_detectron2_weights(model.detector, source)
    return model


def _fine_tune_from(own: Checkpoint, detector: nn.Module, cfg: CfgNode, categories: list[Category]) -> None:
    state, fresh = detector.state_dict(), set()
    if [category.name for category in own.categories] != [category.name for category in categories]:
        logger.info(f"{cfg.MODEL.WEIGHTS} was trained on other classes: the class head starts fresh.")
        # The head is whatever changes shape with the class count, even where the two counts are equal.
        for count in {len(categories) + 1, len(own.categories)} - {len(categories)}:
            other = cfg.clone()
            other.MODEL.NUM_CLASSES, other.MODEL.DEVICE = count, "cpu"
            shapes = build_model(other, pretrained=False).detector.state_dict()
            fresh |= {name for name, tensor in state.items() if shapes[name].shape != tensor.shape}
    for name in [name for name in state if name not in fresh]:
        if name not in own.detector or own.detector[name].shape != state[name].shape:
            raise UserError(
                f"MODEL.WEIGHTS {cfg.MODEL.WEIGHTS} is of another architecture: "
                f"it has no {name} of shape {list(state[name].shape)}"
            )
        state[name] = own.detector[name]
    detector.load_state_dict(state)
