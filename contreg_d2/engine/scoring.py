"""Running a detector over a split and scoring it, with the work shared among the ranks."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.evaluation.coco import SplitEvaluator
from contreg_d2.evaluation.operating_point import Matches
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runtime.detections import Detections

logger = logging.getLogger(__name__)


def detect_split(
    detector: nn.Module, pipeline: Pipeline, records: list[ImageRecord], amp: bool = False
) -> list[Detections]:
    """For each record, on the first rank. The others get an empty list."""
    share = range(comm.get_rank(), len(records), comm.get_world_size())
    hidden = None if comm.is_main_process() else True
    progress = tqdm(share, desc="evaluating", unit="image", delay=2, leave=False, disable=hidden)
    device = "cuda" if any(parameter.is_cuda for parameter in detector.parameters()) else "cpu"
    # Emulated, bfloat16 is several times slower, and a study's runs may land on any machine.
    amp = amp and (device == "cuda" or torch.cpu._is_avx512_bf16_supported())
    with inference_context(detector), torch.autocast(device, torch.bfloat16, enabled=amp):
        found = dict(pipeline.detect(detector, ((i, pipeline.read(records[i].path)) for i in progress)))
    everything = {index: detections for part in comm.gather(found) for index, detections in part.items()}
    return [everything[index] for index in sorted(everything)]


def score_split(
    found: list[Detections], pipeline: Pipeline, records: list[ImageRecord], folder: Path
) -> tuple[dict[str, Any], Matches]:
    """AP figures and matches, the same on every rank. The first rank writes the COCO files."""
    scored = None
    if comm.is_main_process():
        evaluator = SplitEvaluator(records, list(pipeline.categories), folder, pipeline.max_detections)
        for record, detections in zip(records, found, strict=True):
            evaluator.add(record, detections.boxes, detections.scores, detections.labels)
        scored = evaluator.score()
    return comm.all_gather(scored)[0]


def score_dataset(
    detector: nn.Module,
    pipeline: Pipeline,
    dataset: Dataset,
    folder: Path,
    keys: CfgNode,
    found_on_val: list[Detections] | None = None,
) -> dict[str, Any]:
    """The content of results.json. Confidences are chosen on val and applied unchanged to test.

    `keys` is the config's TEST.
    """
    scored, target_recall = {}, keys.TARGET_RECALL
    for split, found in {"val": found_on_val, "test": None}.items():
        if records := dataset.splits[split]:
            found = detect_split(detector, pipeline, records, keys.AMP) if found is None else found
            scored[split] = score_split(found, pipeline, records, folder / split)
    on_val = scored["val"][1]
    balanced, for_recall = on_val.best_f1_confidence(), on_val.confidence_for_recall(target_recall)
    return {
        split: {
            **figures,
            **matches.precision_recall(balanced),
            "operating_point": {"target_recall": target_recall, **matches.inspection_figures(for_recall)},
        }
        for split, (figures, matches) in scored.items()
    }


def log_results(results: dict[str, Any]) -> None:
    columns = ["AP", "AP50", "AP75", "APs", "APm", "APl", "precision", "recall", "confidence"]
    rows = [[split, *(figures[column] for column in columns)] for split, figures in results.items()]
    logger.info("\n" + tabulate(rows, ["split", *columns], floatfmt=[".1f"] * 9 + [".3f"], missingval="-"))
    split, figures = list(results.items())[-1]
    rows = [[name, scores["AP"], scores["AP50"]] for name, scores in figures["per_class"].items()]
    headers = [f"class, on {split}", "AP", "AP50"]
    logger.info("\n" + tabulate(rows, headers, floatfmt=".1f", missingval="-", disable_numparse=[0]))
    point, reached = figures["operating_point"], results["val"]["operating_point"]["recall"]
    wanted = 100 * point["target_recall"]
    aim = f"{wanted:g} % recall on val"
    if reached < wanted - 1e-6:
        aim = f"the most recall on val, {reached:.1f} % (short of the wanted {wanted:g} %)"
    logger.info(
        f"\nFor {aim}, the confidence is {point['confidence']:.4g}. On {split} that gives "
        f"{point['missed_per_image']:.2f} missed defects and "
        f"{point['false_alarms_per_image']:.2f} false alarms an image."
    )
