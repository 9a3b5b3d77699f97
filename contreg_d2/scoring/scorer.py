"""Running a detector over labelled images, shared among the ranks, and scoring what it finds."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from torch import nn
from tqdm import tqdm

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.bootstrap import image_groups
from contreg_d2.evaluation.coco_files import write_coco
from contreg_d2.evaluation.near_duplicates import signature
from contreg_d2.evaluation.parts import Prediction
from contreg_d2.evaluation.results import Results, results_from_json, results_to_json
from contreg_d2.evaluation.splits import JudgedSplit, MatchedSplit, Thresholds, split_scores
from contreg_d2.evaluation.wording import results_text
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.modeling.devices import scoring_autocast
from contreg_d2.runs.checkpoint import Checkpoint
from contreg_d2.runs.folder import SCORED_SPLITS, RunFolder
from contreg_d2.runs.scores import write_findings
from contreg_d2.runtime import pipeline as runtime
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.frames import FrameSummary

logger = logging.getLogger(__name__)

ScoredSplit = tuple[MatchedSplit, JudgedSplit | None]
_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A model with all that `predict` runs around it.

    Attributes:
        detector: anything that `pipeline.detect` takes.
        rule: None for a model without a threshold, which gives no verdicts.
        amp: whether to run in mixed precision, where that pays.
    """

    detector: Any
    pipeline: runtime.Pipeline
    rule: AcceptanceRule | None = None
    frames: FrameSummary | None = None
    amp: bool = False

    def predict(self, records: Sequence[ImageRecord], known: Sequence[Detections] = ()) -> list[Prediction]:
        """A prediction for each record, on every rank. `known` spares the network the first records."""
        floor = self.rule.lowest_threshold if self.rule else np.inf
        pipeline, predictions = replace(self.pipeline, keep_above=floor), {}
        nothing = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int), pipeline.categories)

        def to_detect() -> Iterator[tuple[int, np.ndarray]]:
            for index in own_share(len(records)):
                try:
                    pixels, fault = pipeline.frame(records[index].path, self.frames)
                except UserError as error:
                    logger.warning(f"Unreadable: {error}")
                    predictions[index] = Prediction(records[index], nothing, str(error))
                    continue
                found = known[index] if index < len(known) else nothing
                predictions[index] = Prediction(records[index], found, fault, signature(pixels))
                # Where the cap may have cut above the threshold, `predict` would report more. The margin
                # allows for detections that suppression scored down afterwards.
                if index >= len(known) or 4 * len(found.above(floor)) >= pipeline.max_detections:
                    yield index, pixels

        with _inference(self.detector, self.amp):
            for index, found in pipeline.detect(self.detector, to_detect()):
                predictions[index] = replace(predictions[index], found=found)
        return _in_order(comm.all_gather(predictions))

    def score(
        self, dataset: Dataset, split: str, group_pattern: str, known: Sequence[Detections] = ()
    ) -> ScoredSplit:
        """Match and judge one split of a data set whose first classes are the model's, in its order."""
        records = dataset.splits[split]
        images = [*records, *dataset.good.get(split, [])] if self.rule else records
        predictions = self.predict(images, known)
        found = [*known, *(prediction.found for prediction in predictions[len(known) : len(records)])]
        # AP counts the detections under the cap, as validation does, and those are not just the best of more.
        over = [index for index, own in enumerate(found) if len(own) > self.pipeline.max_detections]
        capped = detect_split(self.detector, self.pipeline, [records[index] for index in over], self.amp)
        for index, own in zip(over, comm.all_gather(capped)[0], strict=True):
            found[index] = own
        categories = dataset.categories[: len(self.pipeline.categories)]
        matched = MatchedSplit(records, found, categories)
        if self.rule is None:
            return matched, None
        groups = image_groups([record.name for record in records], group_pattern)
        of_good = image_groups([record.name for record in images[len(records) :]], group_pattern)
        names = [category.name for category in dataset.categories]
        return matched, JudgedSplit(predictions, self.rule, names, np.append(groups, of_good + len(groups)))

    def write(self, folder: RunFolder, scored: Mapping[str, ScoredSplit], thresholds: Thresholds) -> Results:
        """The scores of each split. The first rank writes the files that go with results.json."""
        if comm.is_main_process():
            for split, (matched, _) in scored.items():
                write_coco(
                    matched.records, matched.found, matched.categories, folder.ground_truth(split).parent
                )
            if judged := {split: judged for split, (_, judged) in scored.items() if judged}:
                write_findings(folder, judged, self.pipeline)
        return {split: split_scores(*own, thresholds) for split, own in scored.items()}


def detect_split(
    detector: Any, pipeline: runtime.Pipeline, records: list[ImageRecord], amp: bool = False
) -> list[Detections]:
    """The detections in each record, on the first rank. The others get an empty list."""
    images = ((index, pipeline.read(records[index].path)) for index in own_share(len(records)))
    return _in_order(comm.gather(detect_images(detector, pipeline, images, amp)))


def detect_images(
    detector: Any, pipeline: runtime.Pipeline, images: Iterable[tuple[int, np.ndarray]], amp: bool
) -> dict[int, Detections]:
    """The detections in each of the numbered H×W×C images."""
    with _inference(detector, amp):
        return dict(pipeline.detect(detector, images))


def score_dataset(
    detector: nn.Module,
    pipeline: Pipeline,
    dataset: Dataset,
    folder: Path,
    keys: CfgNode,
    found_on_val: list[Detections] | None = None,
    checkpoint: Checkpoint | None = None,
) -> dict[str, Any]:
    """Score val and test into `folder`, and return the content of results.json, which is left to write.

    Confidences are chosen on val and applied unchanged to test.

    Args:
        keys: the config's TEST.
        found_on_val: the result of `detect_split` on val, if it is at hand.
        checkpoint: the detector's own, whose rule and frame check give the verdicts. Without it, a part
            fails at the confidence of the best F1.
    """
    val = dataset.splits["val"]
    if found_on_val is None:
        found_on_val = detect_split(detector, pipeline, val, keys.AMP)
    known = {"val": comm.all_gather(found_on_val)[0]}
    matches = MatchedSplit(val, known["val"], pipeline.categories).matches
    thresholds = Thresholds.choose(matches, keys.TARGET_RECALL)
    scorer = Scorer(
        detector=detector, pipeline=pipeline, rule=AcceptanceRule(thresholds.best_f1), amp=keys.AMP
    )
    if checkpoint:
        scorer = replace(scorer, rule=checkpoint.default_rule, frames=checkpoint.frames)
    pattern = checkpoint.cfg.DATASETS.GROUP_PATTERN if checkpoint else ""
    scored = {
        split: scorer.score(dataset, split, pattern, known.get(split, ()))
        for split in SCORED_SPLITS
        if dataset.splits[split]
    }
    return results_to_json(scorer.write(RunFolder(folder), scored, thresholds))


def log_results(results: dict[str, Any]) -> None:
    """Log the content of results.json as tables and sentences."""
    logger.info(results_text(results_from_json(results)))


def own_share(count: int, job: str = "evaluating") -> Iterator[int]:
    """The indices below `count` that fall to this rank, under a progress bar."""
    share = range(comm.get_rank(), count, comm.get_world_size())
    hidden = None if comm.is_main_process() else True
    yield from tqdm(share, desc=job, unit="image", delay=2, leave=False, disable=hidden)


def _in_order(shares: list[dict[int, _Item]]) -> list[_Item]:
    everything = {index: item for share in shares for index, item in share.items()}
    return [everything[index] for index in sorted(everything)]


@contextmanager
def _inference(detector: Any, amp: bool) -> Iterator[None]:
    is_module = isinstance(detector, nn.Module)
    on_gpu = is_module and any(parameter.is_cuda for parameter in detector.parameters())
    with (
        inference_context(detector) if is_module else nullcontext(),
        scoring_autocast(torch.device("cuda" if on_gpu else "cpu"), amp),
    ):
        yield
