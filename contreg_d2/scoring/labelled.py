"""Labelled data for a model that is already trained: which images it has not seen, and its own classes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, count
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from contreg_d2.config.datasets import load_data
from contreg_d2.config.defaults import default_config
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.likeness import find_alike
from contreg_d2.data.dataset.splits import OWN
from contreg_d2.data.records import SPLITS, Category, Dataset, ImageRecord, role_of, with_unique_ids
from contreg_d2.errors import UserError
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.imaging.frames import FrameSummary, summarise_frames
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.runtime.surface import UNKNOWN
from contreg_d2.schema.keys import validate
from contreg_d2.schema.values import flatten, with_values

logger = logging.getLogger(__name__)

ALL = "all"


@dataclass(frozen=True)
class Seen:
    """The parts that a model has seen: those of the data set's `records`, and any that match `signatures`.

    Attributes:
        unsure: the model trained on this very folder, and nothing tells on which images.
    """

    records: Sequence[ImageRecord] = ()
    signatures: np.ndarray | None = None
    unsure: bool = False

    def among(self, records: Sequence[ImageRecord]) -> np.ndarray:
        """For each record, whether it shows such a part."""
        parts = {record.part or record.path for record in self.records}
        if self.signatures is not None:
            signed = [record for record in records if record.signature is not None]
            alike = find_alike([r.signature for r in signed if r.signature is not None], self.signatures) >= 0
            parts |= {record.part or record.path for record in compress(signed, alike)}
        return np.array([(record.part or record.path) in parts for record in records], bool)


def signatures_of(records: Iterable[ImageRecord], earlier: Iterable[np.ndarray] = ()) -> np.ndarray:
    """The signatures of `records` and the `earlier` ones, each once, as a checkpoint keeps them."""
    every = [*(record.signature for record in records if record.signature is not None), *earlier]
    return np.array([*{each.tobytes(): each for each in every}.values()], np.uint8)


def training_frames(dataset: Dataset, pipeline: Pipeline) -> FrameSummary | None:
    """The summary of the images that a model learns from, for the frame check."""
    paths = [record.path for record in (*dataset.splits["train"], *dataset.good.get("train", ()))]
    return summarise_frames(paths, pipeline.intensity_range, pipeline.max_pixels)


def seen_by(
    weights: Path,
    stored: CfgNode,
    signatures: Mapping[str, np.ndarray],
    dataset: Dataset,
    role: str = "train",
) -> Seen:
    """What the model `weights` may have seen of `dataset`, as its split `role`.

    Args:
        stored: the model's own config.
        signatures: `Checkpoint.seen`, or nothing.
    """
    saved = RunFolder(weights.parent).saved_splits()
    in_place = same_folder(dataset.root, stored.DATASETS.PATH)
    # A camera's counter gives new images the old names, so names count elsewhere only for want of better.
    if saved and (in_place or not signatures):
        names = set(saved.get(role, ()))
        return Seen([r for r in chain(*dataset.splits.values()) if r.name in names], signatures.get(role))
    if in_place and dataset.split_origin.startswith(OWN) and dataset.splits["train"]:
        return Seen(dataset.splits[role], signatures.get(role))
    return Seen((), signatures.get(role), unsure=in_place and not signatures)


def config_for(stored: CfgNode, data: Path | None, overrides: Sequence[Any]) -> CfgNode:
    """A model's config with `KEY VALUE` overrides. How its own data was read says nothing of other `data`."""
    if len(overrides) % 2:
        raise UserError(f"overrides come in KEY VALUE pairs, and {overrides[-1]} has no partner")
    values = {}
    if data is not None and not same_folder(data, stored.DATASETS.PATH):
        values = dict(flatten(default_config().DATASETS, "DATASETS."))
        values |= {"DATASETS.MAX_PIXELS": stored.DATASETS.MAX_PIXELS, "DATASETS.PATH": data}
    cfg = with_values(stored, values | dict(zip(overrides[::2], overrides[1::2], strict=True)))
    validate(cfg)
    return cfg


def load_splits(
    cfg: CfgNode, stored: CfgNode, weights: Path, pool: bool = False, quiet: bool = False
) -> Dataset:
    """The data that `cfg` names, split so that train holds what the model `weights` may have trained on.

    The model's own data, moved or not, gets the splits of its run. Other data keeps the splits that its
    folder states. If it states none, or with `pool`, all of it is test.

    Args:
        stored: the model's own config.
        quiet: log nothing of the data.
    """
    run, in_place = RunFolder(weights.parent), same_folder(cfg.DATASETS.PATH, stored.DATASETS.PATH)
    dataset = load_data(cfg, None, run.saved_fingerprint(), quiet=quiet)
    tell = logger.debug if quiet else logger.info
    records = {record.name: record for record in chain(*dataset.splits.values())}
    saved, splits = run.saved_splits() or {}, dataset.splits
    known = records | {record.name: record for record in dataset.doubted}
    as_in_run = {split: [known[n] for n in saved.get(split, []) if n in known] for split in splits}
    if not pool and saved and (in_place or _is_moved_copy(replace(dataset, splits=as_in_run), run)):
        if cfg.DATASETS.GOOD and splits != as_in_run:  # good shots follow the labelled ones of their part
            names = {split: [record.name for record in own] for split, own in as_in_run.items()}
            dataset = load_data(cfg, names, run.saved_fingerprint(), quiet=True)
            as_in_run = dataset.splits
        splits = as_in_run
        if not in_place:
            tell("These seem to be the images of the model's run, so its splits are used.")
        if new := len(records.keys() - chain(*saved.values())):
            tell(f"{new} images that the model's run did not have are left out; --split {ALL} takes all.")
    elif pool or (dataset.split_origin.startswith("made") and not in_place):
        splits = {"train": [], "val": [], "test": sorted(records.values(), key=lambda record: record.name)}
        tell(f"All {len(records)} images count as test. The model should have trained on none of them.")
    splits = {split: with_unique_ids(own) for split, own in splits.items()}
    return with_unseen_good(replace(dataset, splits=splits), cfg.DATASETS.GOOD, stored.DATASETS.GOOD)


def _is_moved_copy(dataset: Dataset, run: RunFolder) -> bool:
    """Whether `dataset`, the images that have names from the run's splits, is the run's own data."""
    found, named = (sum(map(len, own.values())) for own in (dataset.splits, run.saved_splits() or {}))
    # A camera's counter gives new images the old names. The digest tells them apart, but only all together.
    return "images" not in run.data_changes(fingerprint(dataset)) if found == named else 2 * found > named


def with_unseen_good(dataset: Dataset, given: str, trained_with: str) -> Dataset:
    """The data with each good part that the model did not train on in a split that is scored."""
    good, last = dict(dataset.good), "test" if dataset.splits["test"] else "val"
    unused = [split for split in SPLITS[1:] if not dataset.splits[split]]
    for split in unused if same_folder(given, trained_with) else ["train", *unused]:
        if split in good and split != last:
            good[last] = [*good.get(last, []), *good.pop(split)]
    return replace(dataset, good=good)


def choose_splits(dataset: Dataset, wanted: Sequence[str] | None, default: Sequence[str]) -> list[str]:
    """The `wanted` splits, or those of `default` that have images, in their usual order."""
    wanted = ["test"] if wanted and ALL in wanted else wanted
    present = [split for split, records in dataset.splits.items() if records]
    chosen = [split for split in present if role_of(split) in (wanted or default)]
    if not chosen or not set(wanted or ()) <= set(chosen):
        absent = next(split for split in wanted or default if split not in present)
        raise UserError(f"{dataset.root} has no {absent} images, only {' and '.join(present)}: set --split")
    return chosen


def with_model_classes(dataset: Dataset, known: Sequence[Category], weights: Path) -> Dataset:
    """The data with the model's classes first, in its order, matched by name and keeping the data's ids."""
    names = [category.name for category in known]
    given = {category.name: category for category in dataset.categories}
    used = {dataset.categories[label].name for r in chain(*dataset.splits.values()) for label in r.classes}
    unknown = [name for name in given if name in used and name not in names]
    if names == [UNKNOWN]:  # a surface model alone, which knows no class and needs none
        pass
    elif unknown and len(unknown) == len(used):
        raise UserError(f"{weights} was trained on {', '.join(names)}; the data has {', '.join(unknown)}")
    elif unknown:
        logger.warning(unknown_classes_text(unknown, weights))
    spare_ids = count(max((category.id for category in dataset.categories), default=0) + 1)
    order = {name: index for index, name in enumerate(names + unknown)}
    categories = [given.get(name) or Category(next(spare_ids), name) for name in order]
    labels = np.array([order.get(category.name, -1) for category in dataset.categories], np.int64)
    splits = {
        split: [replace(record, classes=labels[record.classes]) for record in records]
        for split, records in dataset.splits.items()
    }
    return replace(dataset, categories=categories, splits=splits)


def unknown_classes_text(names: Sequence[str], weights: Path) -> str:
    """How the classes that only the data has are scored."""
    return (
        f"{weights} does not know {', '.join(names)}. AP, precision and recall cover the shared classes; "
        "the escape rate covers all."
    )


def same_folder(first: str | Path, second: str | Path) -> bool:
    """Whether two paths from configs, where "" is none, name one folder."""
    return (
        bool(first) == bool(second)
        and Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
    )
