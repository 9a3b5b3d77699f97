"""The files that scoring leaves beside results.json: verdicts, suspect labels and examples for the report."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from contreg_d2.data.records import SPLITS
from contreg_d2.errors import UserError
from contreg_d2.evaluation.examples import Example, Mark, worst_false_alarms, worst_misses
from contreg_d2.evaluation.splits import JudgedSplit
from contreg_d2.evaluation.suspects import suspect_labels
from contreg_d2.files import require_version, write_csv, write_json
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.schema.keys import DATA_FOLDERS
from contreg_d2.schema.values import value_of

from .folder import FORMAT_VERSION, RunFolder, read_json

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


def scoring_folder(output: Path, cfg: CfgNode) -> RunFolder:
    """Where to score a trained model on the data of `cfg`: `output` or, if that holds a run, eval/ in it."""
    given = RunFolder(output.expanduser())
    is_run = given.splits.exists() or given.summary.exists() or any(given.path.glob("*.pth"))
    folder = RunFolder(given.evaluation) if is_run else given
    written = [own.detections(split).resolve() for own in (folder, *sides(folder)) for split in SPLITS]
    inputs = (value_of(cfg, key) for key in DATA_FOLDERS)
    for data in (Path(path).expanduser().resolve() for path in inputs if path):
        # The readers of data sets skip a training run's folder, but no other.
        skipped = given.splits.exists() and data in given.path.resolve().parents
        if not skipped and any(path.is_relative_to(data) for path in written):
            raise UserError(
                f"the output would go among the data in {data}: choose another folder than {output}"
            )
    if not any(path.exists() for path in written):
        for path in (folder.results, folder.report, folder.labels, folder.examples, folder.difference):
            if path.exists():
                raise UserError(f"scoring would overwrite your {path}: choose another folder")
    return folder


def sides(folder: RunFolder) -> list[RunFolder]:
    """The folders for the scores of two models that are compared in `folder`."""
    return [RunFolder(folder.path / letter) for letter in "AB"]


def clear_scores(folder: RunFolder) -> None:
    """Remove what an earlier scoring left, so that none of it lies beside the new files."""
    for own in (folder, *sides(folder)):
        of_splits = [of(split) for split in SPLITS for of in (own.detections, own.verdicts, own.ground_truth)]
        if not own.splits.exists() and (own is folder or any(path.exists() for path in of_splits)):
            for path in (own.results, own.difference, own.report, own.labels, own.examples, *of_splits):
                path.unlink(missing_ok=True)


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
