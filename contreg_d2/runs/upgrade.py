"""What earlier versions left in run folders and studies, brought to today's form as it is read.

No other code knows what they were like, and the files stay as they are. Commits 6a64689 and 2ae794a both
wrote version 1, so each step fills in only what a file lacks.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from contreg_d2.config.defaults import default_config
from contreg_d2.config.stored import portable_config
from contreg_d2.config.upgrade import upgraded, upgraded_training
from contreg_d2.data.formats.tree import is_result
from contreg_d2.data.records import SPLITS
from contreg_d2.evaluation.parts import rate
from contreg_d2.evaluation.results import Results, SplitScores
from contreg_d2.files import read_json, require_version, write_json
from contreg_d2.runtime.upgrade import upgrade_judging
from contreg_d2.schema.values import flatten

FORMAT_VERSION = 2
_RUNS_HEADER = re.compile(rb".*arm,seed,problem,.*format_version\r?\n")


def write_versioned(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    """Write a JSON file of a run or a study, stating today's version."""
    write_json(path, {"format_version": FORMAT_VERSION, **content}, indent)


def read_versioned(path: Path) -> dict[str, Any]:
    """The content that `write_versioned` would be given today. A newer version is refused."""
    content = read_json(path)
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    require_version(version, FORMAT_VERSION, path)
    if version == 1 and path.name == "splits.json":
        return {"fingerprint": {}, "parts": {}} | content
    return content


def scores_of(results: Mapping[str, Any]) -> Results:
    """The content of a results.json as objects. Its keys are splits, so run.json states its version."""
    return {split: SplitScores.from_json(_upgraded_scores(own)) for split, own in results.items()}


def _upgraded_scores(scores: dict[str, Any]) -> dict[str, Any]:
    scores = {"max_detections": 100, "stored_rule": None, "parts": None, "without_leaks": None} | scores
    if (parts := scores["parts"]) and "stopped_rate" not in parts:
        good = parts["good"]
        stopped = rate(good["images"] - good["verdicts"].get("pass", 0), good["images"], good["distinct"])
        scores["parts"] = parts | {"stopped_rate": stopped[0], "stopped_interval": stopped[1], "auroc": None}
    return scores


def upgraded_run_config(content: dict[str, Any]) -> dict[str, Any]:
    """The plain content of a run's config.yaml, with every key that reports read."""
    added = {"DATASETS": {"FOLDS": 0, "FOLD": 0}, "SOLVER": {"MAX_MINUTES": 0}}
    return content | {section: keys | content.get(section, {}) for section, keys in added.items()}


def upgraded_request(request: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    """The config that a study stored for a run. A key that is newer than the run had its default."""
    return _default_request() | upgraded(request, origin)


@cache
def _default_request() -> dict[str, Any]:
    keys = dict(flatten(portable_config(default_config())))
    return json.loads(json.dumps({key: value for key, value in keys.items() if key != "OUTPUT_DIR"}))


def upgraded_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's entries. Version 1 kept no signatures of images, and no digest for its rule."""
    version = content["contreg_format_version"]
    if version == 1:
        content = {"seen": {}, "chosen_for": None} | content
        content["training"] = upgraded_training(content["training"])
    return upgrade_judging(content, version)


def unrecorded_scores(folder: Path) -> set[Path]:
    """The files of a scoring from before outputs had a record. The mark in its ground truth tells."""
    files = []
    for own in (folder, folder / "A", folder / "B"):
        if (own / "splits.json").exists() or (own / "run.json").exists():  # a training run
            continue
        for split in (own / name for name in SPLITS):
            truth, found = split / "ground_truth.json", split / "coco_instances_results.json"
            if found.is_file() and truth.is_file() and is_result(truth):
                files += [truth, found, split / "verdicts.csv"]
                files += [own / name for name in ("results.json", "suspect_labels.csv", "examples.json")]
    if files:
        files += [folder / name for name in ("report.html", "difference.json", "changes.csv")]
        files += folder.glob(f"changes/{'[0-9]' * 5}.jpg")
    return set(files)


def holds_unrecorded_report(folder: Path) -> bool:
    """Whether a study's report from before outputs had a record lies here. Its table of runs tells."""
    runs = folder / "runs.csv"
    return runs.is_file() and bool(_RUNS_HEADER.match(runs.read_bytes()))
