"""The files that scoring leaves beside results.json: verdicts, suspect labels and examples for the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from contreg_d2.data.dataset.coco_export import to_coco
from contreg_d2.data.formats.own_files import is_result
from contreg_d2.data.records import SPLITS, Category, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import Example, Mark, suspect_labels, worst_false_alarms, worst_misses
from contreg_d2.evaluation.parts import JudgedSplit
from contreg_d2.files import read_json, require_version, write_csv, write_json
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.pipeline import Pipeline

from .folder import FORMAT_VERSION, RunFolder, refuse_among_data
from .output import Output

GROUND_TRUTH = "ground_truth.json"
DETECTIONS = "coco_instances_results.json"  # Detectron2's name for it
PICTURES = 12  # of each kind
_NEIGHBOURS = 20


@dataclass(frozen=True)
class Picture:
    """An `Example`, with all that drawing it takes.

    Attributes:
        path: the image file, which the run's folder does not hold.
        neighbours: the image's nearest other labels.
    """

    split: str
    name: str
    path: str
    finding: str
    label: Mark | None
    detection: Mark | None
    neighbours: list[Mark]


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
    earlier = set() if output.record.exists() else _unrecorded_scores(folder)
    written = [folder.report, folder.difference, folder.changes, *earlier]
    for own in (folder, *(sides(folder) if compared else ())):
        written += _files_of(own, SPLITS)
    names = [path.relative_to(folder.path).as_posix() for path in written]
    return replace(output, patterns=names, movable=earlier.__contains__)


def refuse_scoring_among_data(output: Output, cfg: CfgNode) -> None:
    """Refuse an `output` of scores that the readers of the data of `cfg` would come upon."""
    refuse_among_data(output.folder, cfg, {(output.folder / name).parent for name in output.patterns})


def sides(folder: RunFolder) -> list[RunFolder]:
    """The folders for the scores of two models that are compared in `folder`."""
    return [RunFolder(folder.path / letter) for letter in "AB"]


def _files_of(folder: RunFolder, splits: Sequence[str]) -> list[Path]:
    of_splits = [
        of(split) for split in splits for of in (folder.detections, folder.verdicts, folder.ground_truth)
    ]
    return [folder.results, folder.labels, folder.examples, *of_splits]


def _unrecorded_scores(folder: RunFolder) -> set[Path]:
    """The files of an earlier scoring that has no record. It is known by the mark in its ground truth."""
    files = []
    for own in (own for own in (folder, *sides(folder)) if not (own.splits.exists() or own.summary.exists())):
        if splits := [s for s in SPLITS if _was_scored(own, s)]:
            files += [*_files_of(own, splits), folder.report, folder.difference]
            files += [folder.changes, *folder.path.glob(f"changes/{'[0-9]' * 5}.jpg")]
    return set(files)


def _was_scored(folder: RunFolder, split: str) -> bool:
    truth = folder.ground_truth(split)
    return folder.detections(split).is_file() and truth.is_file() and is_result(truth)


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
    write_json(folder.examples, {"format_version": FORMAT_VERSION, **asdict(gallery)})


def read_gallery(folder: RunFolder) -> Gallery | None:
    """The content of examples.json, or None if the folder has none."""
    if not folder.examples.is_file():
        return None

    def picture(content: dict[str, Any]) -> Picture:
        marks: dict[str, Any] = {key: content[key] and Mark(*content[key]) for key in ("label", "detection")}
        marks["neighbours"] = [Mark(*mark) for mark in content["neighbours"]]
        return Picture(**content | marks)

    content = read_json(folder.examples)
    try:
        require_version(content.pop("format_version"), FORMAT_VERSION, folder.examples)
        kinds = {kind: [*map(picture, content[kind])] for kind in ("misses", "false_alarms", "suspects")}
        return Gallery(**content | kinds)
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
    record = judged.predictions[example.image].record
    distances = np.abs(record.boxes - example.subject.corners).sum(1)
    nearest = np.argsort(distances)[example.label is not None :][:_NEIGHBOURS]
    neighbours = [Mark(record.boxes[i].tolist(), judged.class_names[record.classes[i]]) for i in nearest]
    path = str(record.path.absolute())
    return Picture(split, record.name, path, example.finding, example.label, example.detection, neighbours)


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


def write_coco(
    records: list[ImageRecord], found: Sequence[Detections], categories: list[Category], folder: Path
) -> None:
    """Write the truth and each image's detections into `folder`, under the ids of `categories`."""
    results = [
        item
        for record, own in zip(records, found, strict=True)
        for item in replace(own, categories=categories).to_coco(record.id)
    ]
    write_json(folder / GROUND_TRUTH, to_coco(records, categories))
    write_json(folder / DETECTIONS, results)
