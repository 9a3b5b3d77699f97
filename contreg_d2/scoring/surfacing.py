"""Giving a model its surface model: fitted on training images, and joined to the detector on validation."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

from detectron2.utils import comm
from torch import nn

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import RuleSettings, fit_rule, without_pass
from contreg_d2.evaluation.joining import NoNormalSurface, measure_tails, with_surface_limit
from contreg_d2.evaluation.parts import Prediction
from contreg_d2.inference.pipeline import description_of
from contreg_d2.modeling.devices import resolve_device
from contreg_d2.runs.checkpoint import Checkpoint
from contreg_d2.runtime.acceptance import Observation
from contreg_d2.runtime.inspector import Inspector
from contreg_d2.runtime.surface import Tails
from contreg_d2.schema.keys import needs_boxes
from contreg_d2.surface.model import SurfaceModel

from .labelled import Seen
from .scorer import Scorer

logger = logging.getLogger(__name__)


def with_surface(
    checkpoint: Checkpoint,
    detector: nn.Module,
    model: SurfaceModel,
    dataset: Dataset,
    records: Sequence[ImageRecord],
    trained: Seen,
    device: str = "",
) -> tuple[Checkpoint, list[Prediction]]:
    """`checkpoint` with `model` and a joined rule, and its predictions on val and on val's good parts.

    Args:
        checkpoint: with a rule for its `detector`, whose thresholds for failing stay.
        records: the images of the training split to learn from. Its good parts join them.
        trained: the parts that have no say in the rule.
        device: by default, the config's.
    """
    cfg, bare = checkpoint.cfg, replace(description_of(checkpoint), threshold=None, rule=None)
    logger.info(f"Fitting the surface model, at {cfg.MODEL.SURFACE.SCALE:g} times the images' size.")
    model.to(resolve_device(device or cfg.MODEL.DEVICE))
    state = None
    if comm.is_main_process():
        with suppress(NoNormalSurface):  # all ranks must raise it together
            model.fit(cfg, [records, dataset.good.get("train", [])], bare.pipeline)
            state = {name: tensor.cpu() for name, tensor in model.stored_state().items()}
    if (state := comm.all_gather(state)[0]) is None:
        raise NoNormalSurface("train")
    model.load_state_dict(state)

    held_out = [*dataset.splits["val"], *dataset.good.get("val", [])]
    predictions = Scorer(
        Inspector.around(detector, replace(bare, surface=model.as_surface(cfg, {})))
    ).predict(held_out)
    settings, unseen = (
        RuleSettings.from_config(cfg, [c.name for c in checkpoint.categories]),
        ~trained.among(held_out),
    )
    assert checkpoint.rule is not None
    rule = replace(checkpoint.rule, review_threshold=settings.review_threshold or None, basis="")
    tails = measure_tails(
        [p.under(rule.limits) for p in compress(predictions, unseen)], rule, "val", not needs_boxes(cfg)
    )
    predictions = [replace(each, seen=_with_tails(each.seen, tails)) for each in predictions]
    for_rule = [each.under(rule.limits) for each in compress(predictions, unseen)]
    try:
        rule = fit_rule(rule, settings, for_rule, "val", "chose the checkpoint and joined its scores")
    except UserError as error:
        rule = without_pass(with_surface_limit(rule, for_rule, settings.surface_stops, "val"), str(error))
    return replace(checkpoint, rule=rule, surface=state, tails=tails), predictions


def _with_tails(seen: Observation, tails: Tails) -> Observation:
    later = tuple(_with_tails(page, tails) for page in seen.later_pages)
    return replace(seen, surface=seen.surface and replace(seen.surface, tails=tails), later_pages=later)
