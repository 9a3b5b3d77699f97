"""The files that scoring leaves beside results.json: COCO's, verdicts, suspect labels and examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch.nn.functional import adaptive_max_pool2d

from contreg_d2.data.records import SPLITS, to_coco
from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import Example, Mark, suspect_labels, worst_false_alarms, worst_misses
from contreg_d2.evaluation.matching import outlined
from contreg_d2.evaluation.parts import JudgedSplit
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.files import write_csv, write_json
from contreg_d2.runtime.pipeline import Pipeline

from .folder import RunFolder, refuse_among_data
from .output import Output
from .upgrade import read_versioned, unrecorded_scores, write_versioned

PICTURES = 12  # of each kind
_NEIGHBOURS = 20
_HEAT_CELLS = 128  # along a side


@dataclass(frozen=True)
class Picture:
    """An `Example`, with all that drawing it takes.

    Attributes:
        path: the image file, which the run's folder does not hold.
        neighbours: the image's nearest other labels.
        heat: `Verdict.heat`, on a coarser grid if it is large. Empty without a surface model.
    """

    split: str
    name: str
    path: str
    finding: str
    label: Mark | None
    detection: Mark | None
    neighbours: list[Mark]
    heat: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Gallery:
    """The content of examples.json: the worst of each kind first, and how to read their images."""

    misses: list[Picture]
    false_alarms: list[Picture]
    suspects: list[Picture]
    intensity_range: tuple[float, float] | None
    max_pixels: int


def scores_output(given: Path, compared: bool = False) -> Output:
    """Where to score a model, or two that are `compared`: `given` or, if that holds a run, eval/ in it."""
    folder = RunFolder(given.expanduser())
    holds_weights = any(folder.path.glob("*.pth")) and not Output(folder.path, "scores").record.exists()
    if holds_weights or folder.splits.exists() or folder.summary.exists():
        folder = RunFolder(folder.evaluation)
    output = Output(folder.path, "scores")
    earlier = set() if output.record.exists() else unrecorded_scores(folder.path)
    written = [folder.report, folder.difference, folder.changes, *earlier]
    for own in (folder, *(sides(folder) if compared else ())):
        written += own.score_files([*SPLITS, "test_*"])
    names = [path.relative_to(folder.path).as_posix() for path in written]
    return replace(output, patterns=names, movable=earlier.__contains__)


def refuse_scoring_among_data(output: Output, cfg: CfgNode) -> None:
    """Refuse an `output` of scores that the readers of the data of `cfg` would come upon."""
    refuse_among_data(output.folder, cfg, {(output.folder / name).parent for name in output.patterns})


def sides(folder: RunFolder) -> list[RunFolder]:
    """The folders for the scores of two models that are compared in `folder`."""
    return [RunFolder(folder.path / letter) for letter in "AB"]


def write_coco(folder: RunFolder, split: str, matched: MatchedSplit) -> None:
    """Write a split's truth and detections in COCO's JSON, under the data's own ids."""
    results = [
        item
        for record, own in zip(matched.records, matched.found, strict=True)
        for item in replace(own, categories=matched.categories).to_coco(record.id)
    ]
    truth = to_coco(matched.records, matched.categories)
    shapes = [
        {"segmentation": mask.to_rle(record.height, record.width), "outlined": bool(drawn)}
        for record, masks in zip(matched.records, matched.true_masks or (), strict=False)
        for mask, drawn in zip(masks, outlined(record), strict=True)
    ]
    for annotation, shape in zip(truth["annotations"], shapes, strict=False):
        annotation |= shape
    write_json(folder.ground_truth(split), truth)
    write_json(folder.detections(split), results)


def write_findings(folder: RunFolder, judged: Mapping[str, JudgedSplit], pipeline: Pipeline) -> None:
    """Write each split's verdicts.csv, and suspect_labels.csv and examples.json for all of them together."""

    def pooled(found: Mapping[str, list[Example]]) -> list[tuple[str, Example]]:
        pairs = [(split, example) for split, examples in found.items() for example in examples]
        return sorted(pairs, key=lambda pair: -pair[1].weight)

    for split, own in judged.items():
        _write_verdicts(folder.verdicts(split), own)
    misses = pooled({split: worst_misses(own) for split, own in judged.items()})
    false_alarms = pooled({split: worst_false_alarms(own) for split, own in judged.items()})
    suspects = pooled(
        {split: suspect_labels(own.predictions, own.class_names) for split, own in judged.items()}
    )
    _write_suspects(folder.labels, suspects, judged)
    shown = [
        [_picture(split, judged[split], example) for split, example in kind]
        for kind in (misses[:PICTURES], false_alarms[:PICTURES], _of_each_problem(suspects))
    ]
    gallery = Gallery(shown[0], shown[1], shown[2], pipeline.intensity_range, pipeline.max_pixels)
    write_versioned(folder.examples, asdict(gallery), indent=None)


def read_gallery(folder: RunFolder) -> Gallery | None:
    """The content of examples.json, or None if the folder has none."""
    if not folder.examples.is_file():
        return None

    def picture(content: dict[str, Any]) -> Picture:
        marks: dict[str, Any] = {key: content[key] and Mark(*content[key]) for key in ("label", "detection")}
        marks["neighbours"] = [Mark(*mark) for mark in content["neighbours"]]
        return Picture(**content | marks)

    content = read_versioned(folder.examples)
    try:
        for kind in ("misses", "false_alarms", "suspects"):
            content[kind] = [*map(picture, content[kind])]
        return Gallery(**content)
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{folder.examples}: damaged: {error}") from error


def _of_each_problem(suspects: list[tuple[str, Example]]) -> list[tuple[str, Example]]:
    """The likeliest of each problem in turn, so that many wrong classes do not hide a missing label."""
    seen, turns = Counter[str](), []
    for _, suspect in suspects:
        turns.append(seen[suspect.finding])
        seen[suspect.finding] += 1
    return [suspects[index] for index in sorted(np.argsort(turns, kind="stable")[:PICTURES].tolist())]


def _picture(split: str, judged: JudgedSplit, example: Example) -> Picture:
    record, verdict = judged.predictions[example.image].record, judged.verdicts[example.image]
    distances = np.abs(record.boxes - example.subject.corners).sum(1)
    nearest = np.argsort(distances)[example.label is not None :][:_NEIGHBOURS]
    neighbours = [Mark(record.boxes[i].tolist(), judged.class_names[record.classes[i]]) for i in nearest]
    path = str(record.path.absolute())
    picture = Picture(split, record.name, path, example.finding, example.label, example.detection, neighbours)
    if (heat := verdict.heat) is None or verdict.page:
        return picture
    grid = np.minimum(heat.shape, _HEAT_CELLS).tolist()
    return replace(
        picture,
        heat=adaptive_max_pool2d(torch.tensor(heat)[None], grid)[0].double().round(decimals=1).tolist(),
    )


def _write_verdicts(path: Path, judged: JudgedSplit) -> None:
    rows = [
        [
            prediction.record.name,
            "defective" if prediction.defective else "good",
            verdict.outcome.value,
            len(verdict.defects),
            round(verdict.top_score, 4),
            verdict.reason,
        ]
        for prediction, verdict in zip(judged.predictions, judged.verdicts, strict=True)
    ]
    write_csv(path, ["image", "truth", "verdict", "defects", "top_score", "error"], rows)


def _write_suspects(
    path: Path, suspects: list[tuple[str, Example]], judged: Mapping[str, JudgedSplit]
) -> None:
    rows = [
        [
            split,
            judged[split].predictions[suspect.image].record.name,
            suspect.finding,
            round(suspect.weight, 4),
            suspect.label and suspect.label.name,
            suspect.detection and suspect.detection.name,
            *(round(value, 1) for value in suspect.subject.corners),
        ]
        for split, suspect in suspects
    ]
    write_csv(
        path, ["split", "image", "problem", "weight", "labelled", "detected", "x0", "y0", "x1", "y1"], rows
    )
