"""Running a detector over labelled images, shared among the ranks, and scoring what it finds."""

import logging
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from torch import nn
from tqdm import tqdm

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.evaluation.parts import JudgedSplit, Prediction
from contreg_d2.evaluation.results import (
    MatchedSplit,
    Thresholds,
    split_scores,
)
from contreg_d2.evaluation.wording import results_text
from contreg_d2.modeling.devices import scoring_autocast
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runs.scores import write_coco, write_findings
from contreg_d2.runs.upgrade import scores_of
from contreg_d2.runtime import pipeline as runtime
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.inspector import Inspector

from .labelled import Seen

logger = logging.getLogger(__name__)

ScoredSplit = tuple[MatchedSplit, JudgedSplit | None]


@dataclass(frozen=True)
class Scorer:
    """An inspector at work on labelled images.

    Attributes:
        inspector: one without a rule gives no verdicts.
        amp: whether to run in mixed precision, where that pays.
        part_rates: whether the results hold them.
    """

    inspector: Inspector
    amp: bool = False
    part_rates: bool = True

    def predict(self, records: Sequence[ImageRecord], known: Sequence[Prediction] = ()) -> list[Prediction]:
        """A prediction for each record, on every rank.

        `known` spares the network the first records. It is from the same model, without a rule.
        """
        rule, cap = self.inspector.rule, self.inspector.pipeline.max_detections
        floor = rule.kept_from if rule else np.inf
        # Where the cap may have cut above the threshold, the rule asks for more. The margin allows for
        # detections that suppression scored down afterwards.
        seen = {index: own.seen for index, own in enumerate(known) if 4 * len(own.found.above(floor)) < cap}
        seen |= self._observe(records, [index for index in range(len(records)) if index not in seen], rule)
        predictions = [Prediction(record, seen[index]) for index, record in enumerate(records)]
        return [each.under(rule.limits) for each in predictions] if rule else predictions

    def score(self, dataset: Dataset, split: str, known: Sequence[Prediction] = ()) -> ScoredSplit:
        """Match and judge one split of a data set whose first classes are the model's, in its order."""
        records, rule, pipeline = dataset.splits[split], self.inspector.rule, self.inspector.pipeline
        predictions = self.predict([*records, *dataset.good.get(split, [])] if rule else records, known)
        found = [prediction.found for prediction in (*known, *predictions[len(known) :])][: len(records)]
        # AP counts the detections under the cap, as validation does, and those are not just the best of more.
        over = [index for index, own in enumerate(found) if len(own) > pipeline.max_detections]
        for index, capped in self._observe(records, over, None).items():
            found[index] = capped.found
        matched = MatchedSplit(records, found, dataset.categories[: len(pipeline.categories)])
        names = [category.name for category in dataset.categories]
        return matched, JudgedSplit(predictions, rule, names) if rule else None

    def write(
        self, folder: RunFolder, scored: Mapping[str, ScoredSplit], thresholds: Thresholds, trained: Seen
    ) -> dict[str, Any]:
        """The content of results.json, which is left to write. The first rank writes the files beside it.

        Args:
            trained: the parts that the model trained on.
        """
        if comm.is_main_process():
            for split, (matched, _) in scored.items():
                write_coco(folder, split, matched)
            if judged_splits := {split: judged for split, (_, judged) in scored.items() if judged}:
                write_findings(folder, judged_splits, self.inspector.pipeline)
        results = {}
        for split, (matched, judged) in scored.items():
            records = [each.record for each in judged.predictions] if judged else matched.records
            results[split] = asdict(
                split_scores(matched, judged, thresholds, trained.among(records).tolist())
            )
            if not self.part_rates:
                results[split]["parts"] = None
                (results[split]["without_leaks"] or {}).update(
                    escape_rate=None, stopped_rate=None, auroc=None
                )
        return results

    def _observe(
        self, records: Sequence[ImageRecord], indices: Sequence[int], rule: AcceptanceRule | None
    ) -> dict[int, Observation]:
        own = indices[comm.get_rank() :: comm.get_world_size()]
        paths = (records[indices[place]].path for place in own_share(len(indices)))
        with _inference(self.inspector.model, self.amp):
            seen = dict(zip(own, self.inspector.observe_all(paths, rule), strict=True))
        return {index: each for share in comm.all_gather(seen) for index, each in share.items()}


def detect_split(
    detector: Any, pipeline: runtime.Pipeline, records: list[ImageRecord], amp: bool = False
) -> list[Detections]:
    """The detections in each record, on the first rank. The others get an empty list."""
    images = ((index, pipeline.read(records[index].path)) for index in own_share(len(records)))
    found = ChainMap(*comm.gather(detect_images(detector, pipeline, images, amp)))
    return [found[index] for index in sorted(found)]


def detect_images(
    detector: Any, pipeline: runtime.Pipeline, images: Iterable[tuple[int, np.ndarray]], amp: bool
) -> dict[int, Detections]:
    """The detections in each of the numbered H×W×C images."""
    with _inference(detector, amp):
        return dict(pipeline.detect(detector, images))


def score_dataset(
    inspector: Inspector,
    dataset: Dataset,
    folder: Path,
    keys: CfgNode,
    trained: Seen,
    on_val: Sequence[Prediction] = (),
) -> dict[str, Any]:
    """Score val and test into `folder`, and return the content of results.json, which is left to write.

    Confidences are chosen on val and applied unchanged to test. The inspector's own rule gives the verdicts.

    Args:
        keys: the config's TEST.
        trained: the parts that the model trained on.
        on_val: its predictions on val, and then on its good parts, without a rule, if they are at hand.
    """
    scorer = Scorer(inspector, keys.AMP, keys.PART_RATES)
    scored = {
        split: scorer.score(dataset, split, on_val if split == "val" else ())
        for split, records in dataset.splits.items()
        if records and split != "train"
    }
    thresholds = Thresholds.choose(scored["val"][0].matches, keys.TARGET_RECALL)
    return scorer.write(RunFolder(folder), scored, thresholds, trained)


def log_results(results: dict[str, Any]) -> None:
    """Log the content of results.json as tables and sentences."""
    logger.info(results_text(scores_of(results)))


def own_share(count: int, job: str = "evaluating") -> Iterator[int]:
    """The indices below `count` that fall to this rank, under a progress bar."""
    share = range(comm.get_rank(), count, comm.get_world_size())
    hidden = None if comm.is_main_process() else True
    yield from tqdm(share, desc=job, unit="image", delay=2, leave=False, disable=hidden)


@contextmanager
def _inference(detector: Any, amp: bool) -> Iterator[None]:
    is_module = isinstance(detector, nn.Module)
    on_gpu = is_module and any(parameter.is_cuda for parameter in detector.parameters())
    with (
        inference_context(detector) if is_module else nullcontext(),
        scoring_autocast(torch.device("cuda" if on_gpu else "cpu"), amp),
    ):
        yield
