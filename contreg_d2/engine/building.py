"""Puts a trainer and its model together from a resolved config, at a run's start or at a resume point."""

import copy
import logging
import math
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import update_bn_stats
from torch import nn

from contreg_d2.data.records import Category, Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.modeling import ContinuityDetector, Detector, build_model
from contreg_d2.modeling.weights.classes import keep_classes
from contreg_d2.modeling.weights.detectron2_files import load_detectron2_weights
from contreg_d2.modeling.weights.foreign import state_of_parts
from contreg_d2.modeling.weights.hub import at_revision
from contreg_d2.runs.checkpoint import Checkpoint, ForeignWeights, load_checkpoint
from contreg_d2.schema.values import with_values

from .forecast import count_pieces
from .loader import build_loader, subjects_of
from .schedule import Clock, Schedule
from .trainer import Trainer

logger = logging.getLogger(__name__)


def build_schedule(
    cfg: CfgNode, dataset: Dataset, records: list[ImageRecord], pipeline: Pipeline
) -> Schedule:
    """The schedule of a run that learns from `records`."""
    tests = (images for split, images in dataset.splits.items() if split.startswith("test"))
    scored_last = [*chain(*tests), *dataset.good.get("val", ()), *dataset.good.get("test", ())]
    pieces = (count_pieces(images, pipeline) for images in (dataset.splits["val"], scored_last))
    subjects = subjects_of(cfg, records, dataset.good.get("train", []))
    return Schedule.from_config(cfg, len(subjects), *pieces)


def build_trainer(
    cfg: CfgNode,
    dataset: Dataset,
    records: list[ImageRecord],
    pipeline: Pipeline,
    latest: Checkpoint | None,
    start: Checkpoint | None = None,
) -> Trainer:
    """A trainer without the run's hooks.

    Args:
        records: the images of the training split that the run learns from.
        latest: a resume point. The batches start after it, and the caller restores it.
        start: `own_checkpoint` of MODEL.WEIGHTS, if it has been read already.
    """
    records, good = _sampled(cfg, records), dataset.good.get("train", [])
    schedule = build_schedule(cfg, dataset, records, pipeline)
    done, clock = latest.training["done"] if latest else 0, Clock(schedule)
    torch.manual_seed(cfg.SEED)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    model = (
        build_model(cfg, pretrained=False) if latest else build_initial_model(cfg, dataset.categories, start)
    )
    device = next(model.parameters()).device
    loader = build_loader(cfg, records, pipeline, range(done, schedule.length), device, clock, good)
    trainer = Trainer(cfg, model, loader, schedule, dataset.categories, clock)
    trainer.register_hooks([_PreciseNorms() if cfg.TEST.PRECISE_BN.ENABLED else None])

    shown = "in tiles of" if pipeline.tiled else "resized to"
    length = f"{schedule.length} iterations ({schedule.length / schedule.epoch:.1f} epochs)"
    if schedule.seconds:
        length = f"{cfg.SOLVER.MAX_MINUTES:g} minutes" + (f" or {length}" if schedule.capped else "")
    precision = f" in {str(trainer.dtype).removeprefix('torch.')}" if cfg.SOLVER.AMP.ENABLED else ""
    logger.info(
        f"Training on {len(records)} images, {shown} {pipeline.size} px, for {length} on {device}"
        f"{precision}, {f'from iteration {done}, ' if done else ''}into {cfg.OUTPUT_DIR}."
    )
    return trainer


def _sampled(cfg: CfgNode, records: list[ImageRecord]) -> list[ImageRecord]:
    """The images of an epoch, after the keys under DATALOADER that only Detectron2's configs set."""
    keys = cfg.DATALOADER
    if keys.FILTER_EMPTY_ANNOTATIONS and (empty := sum(record.crowd.all() for record in records)):
        logger.warning(
            f"DATALOADER.FILTER_EMPTY_ANNOTATIONS leaves out {empty} training images without boxes."
        )
        records = [record for record in records if not record.crowd.all()]
    if keys.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        items = [{"annotations": [{"category_id": label} for label in record.classes]} for record in records]
        factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            items, keys.REPEAT_THRESHOLD
        )
        counts = (factors + torch.rand(len(records), generator=torch.Generator().manual_seed(cfg.SEED))).int()
        records = [
            record for record, count in zip(records, counts.tolist(), strict=True) for _ in range(count)
        ]
    return records


class _PreciseNorms(HookBase):
    """TEST.PRECISE_BN: measures the batch norms' statistics anew before each validation."""

    def after_step(self) -> None:
        trainer, ranks = self.trainer, comm.get_world_size()
        if not trainer.validation_due:
            return
        size, count = trainer.cfg.SOLVER.IMS_PER_BATCH, trainer.cfg.TEST.PRECISE_BN.NUM_ITER
        shares = (range(i * size + comm.get_rank(), (i + 1) * size, ranks) for i in range(count))
        batches = (trainer.data_loader.dataset[share, math.inf] for share in shares)
        detector = trainer.final_detector
        was_training = detector.training
        with EventStorage():  # what the detector logs meanwhile is of no step
            update_bn_stats(detector.train(), batches, count)
        detector.train(was_training)


def build_initial_model(
    cfg: CfgNode, categories: list[Category], start: Checkpoint | None = None
) -> ContinuityDetector:
    """The model of a resolved config, with MODEL.WEIGHTS loaded as far as they fit `categories`.

    Args:
        start: as for `build_trainer`.
    """
    source, parts = at_revision(cfg, cfg.MODEL.WEIGHTS), cfg.MODEL.WEIGHTS_PARTS
    if parts and not source:
        raise UserError("MODEL.WEIGHTS_PARTS needs MODEL.WEIGHTS, the file to take them from")
    own = start or own_checkpoint(source)
    model = build_model(cfg, pretrained=own is None or "backbone" not in (parts or ["backbone"]))
    detector: Any = model.detector
    if own is not None:
        _fine_tune_from(own, detector, cfg, categories)
    elif source and not isinstance(detector, Detector):
        load_detectron2_weights(detector, source, parts)
    elif parts and hasattr(detector, "load_parts"):  # the other parts need not fit
        detector.load_parts(source, parts)
    elif source:
        filled = copy.deepcopy(detector) if parts else detector
        filled.load_pretrained(source)
        detector.load_state_dict(state_of_parts(filled, parts), strict=False)
    if parts:
        logger.info(f"From {cfg.MODEL.WEIGHTS} come only these parts: {', '.join(map(str, parts))}.")
    return model


def own_checkpoint(source: str) -> Checkpoint | None:
    """The checkpoint that MODEL.WEIGHTS names, if it is one of this project's."""
    if Path(source).is_file():
        with suppress(ForeignWeights):
            return load_checkpoint(Path(source))
    return None


def _fine_tune_from(own: Checkpoint, detector: nn.Module, cfg: CfgNode, categories: list[Category]) -> None:
    state, source = state_of_parts(detector, cfg.MODEL.WEIGHTS_PARTS), cfg.MODEL.WEIGHTS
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
        if given is None and "mask_head." in name and not own.cfg.MODEL.MASK_ON:
            continue
        if (
            given is not None
            and name in getattr(detector, "resizable", ())
            and given.shape[1:] == tensor.shape[1:]
        ):
            tensor[: len(given)] = given[: len(tensor)]
        elif given is None or given.shape != as_stored[name]:
            raise UserError(
                f"MODEL.WEIGHTS {source} is of another architecture: "
                f"it has no {name} of shape {list(as_stored[name])}. "
                "To load only a part, set MODEL.WEIGHTS_PARTS, such as [backbone]"
            )
        else:
            keep_classes(name, tensor, given.to(tensor.device), one_more[name], old, new)
    detector.load_state_dict(state, strict=False)
