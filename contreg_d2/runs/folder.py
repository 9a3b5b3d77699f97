"""The files of a run: where each lies, how it is written and read, and what must not be overwritten."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode

from contreg_d2.config.loading import config_from_text
from contreg_d2.config.stored import dump_config
from contreg_d2.data.dataset.fingerprint import Fingerprint
from contreg_d2.data.records import Category, Dataset
from contreg_d2.errors import UserError
from contreg_d2.files import PARTIAL, read_json, replacing, write_json
from contreg_d2.schema.keys import DATA_FOLDERS
from contreg_d2.schema.values import flatten, value_of

from .checkpoint import load_checkpoint
from .output import locked
from .upgrade import read_versioned, write_versioned

SCORED_SPLITS = ("val", "test")
# These leave the weights as they are, so a resumed run may change them.
_FREE_KEYS = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    *DATA_FOLDERS,
    "DATALOADER.",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
)


@dataclass(frozen=True)
class RunSummary:
    """The content of run.json: what a finished run trained on, and for how long.

    Attributes:
        train_images: the images that DATASETS.TRAIN_FRACTION kept.
        best_iteration: the steps that model_best.pth had taken.
        train_seconds: the time of the steps alone, without validation.
        collapsed: the regulariser's sources whose loss collapsed.
    """

    categories: list[Category]
    train_images: int
    iterations: int
    best_iteration: int
    train_seconds: float
    collapsed: list[str]


class SavedData(NamedTuple):
    """The names of the images in each split, if they are fixed, and the digests of the data, if known."""

    splits: dict[str, list[str]] | None
    fingerprint: dict[str, str]


class RunFolder:
    """The folder of one training run: the path of each file in it, and their readers and writers."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.splits = self.path / "splits.json"
        self.given = self.path / "given_splits.json"  # from a study, until the run has finished
        self.metrics = self.path / "metrics.json"
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        self.summary = self.path / "run.json"
        self.results = self.path / "results.json"  # written last: it marks a finished run
        self.log = self.path / "log.txt"
        self.tensorboard = self.path / "tensorboard"
        self.report = self.path / "report.html"
        self.labels = self.path / "suspect_labels.csv"
        self.examples = self.path / "examples.json"
        self.difference = self.path / "difference.json"
        self.changes = self.path / "changes.csv"
        self.evaluation = self.path / "eval"  # where scoring the run again goes
        self.lock = self.path / ".lock"

    def ground_truth(self, split: str) -> Path:
        """The COCO annotations that `split` was scored against."""
        return self.path / split / "ground_truth.json"

    def detections(self, split: str) -> Path:
        """The best checkpoint's detections on `split`, as COCO results under Detectron2's name."""
        return self.path / split / "coco_instances_results.json"

    def verdicts(self, split: str) -> Path:
        """The verdict on each image of `split`."""
        return self.path / split / "verdicts.csv"

    def score_files(self, splits: Iterable[str]) -> list[Path]:
        """The files that scoring `splits` writes, less the page."""
        kinds = (self.ground_truth, self.detections, self.verdicts)
        return [self.results, self.labels, self.examples, *(of(split) for split in splits for of in kinds)]

    @property
    def finished(self) -> bool:
        """Whether training and the final scoring are over."""
        return self.results.is_file()

    def holds_a_run(self) -> bool:
        """Whether there are results or weights here that a new run would destroy."""
        return any(path.exists() for path in (self.results, self.best, self.final, *self.checkpoints()))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out, and copy the log to log.txt."""
        with locked(self.lock, f"{self.path} is in use by another run"):
            logger, log_file = logging.getLogger("contreg_d2"), _LogFile(self.log, encoding="utf-8")
            logger.addHandler(log_file)
            try:
                yield
            finally:
                logger.removeHandler(log_file)
                with suppress(OSError):
                    log_file.close()

    def begin(self, cfg: CfgNode, dataset: Dataset, fingerprint: Fingerprint | None = None) -> None:
        """Write config.yaml, and splits.json with the images' parts and the data's `fingerprint`."""
        names = {split: [record.name for record in records] for split, records in dataset.splits.items()}
        parts = {record.name: record.part for record in chain(*dataset.splits.values()) if record.part}
        content = {"fingerprint": asdict(fingerprint) if fingerprint else {}, "splits": names, "parts": parts}
        write_versioned(self.splits, content)
        with replacing(self.config) as stream:
            stream.write(dump_config(cfg).encode())

    def finish(self, summary: RunSummary, results: dict[str, Any]) -> None:
        """Write run.json and results.json, and remove the resume points."""
        write_versioned(self.summary, asdict(summary))
        write_json(self.results, results, indent=1)
        self.prune(keep=0)
        self.given.unlink(missing_ok=True)

    def read_summary(self) -> RunSummary:
        """The content of run.json."""
        content = read_versioned(self.summary)
        try:
            return RunSummary([Category(**own) for own in content.pop("categories")], **content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.summary}: damaged: {error}") from error

    def read_results(self) -> dict[str, Any]:
        """The content of results.json as it is stored: the scores of each split."""
        return read_json(self.results)

    def read_metrics(self) -> list[dict[str, float]]:
        """The lines of metrics.json: each has an `iteration`, and the values logged at it."""
        try:
            return [json.loads(line) for line in self.metrics.read_bytes().splitlines()]
        except ValueError as error:
            raise UserError(f"{self.metrics}: damaged: {error}") from error

    def saved_config(self) -> CfgNode:
        """The resolved config that the run started with."""
        return config_from_text(self.config.read_bytes(), self.config)

    def saved_splits(self) -> dict[str, list[str]] | None:
        """The names of the images in each split, or None if no run has begun here."""
        return read_versioned(self.splits)["splits"] if self.splits.exists() else None

    def saved_data(self) -> SavedData:
        """What is needed to read the data again as the run did."""
        return SavedData(self.saved_splits(), self.saved_fingerprint())

    def give_data(self, data: SavedData | None) -> None:
        """Have a run that starts here read its data as another did, or with None make its own splits."""
        if data is None:
            self.given.unlink(missing_ok=True)
        else:
            write_versioned(self.given, data._asdict(), indent=None)

    def given_data(self) -> SavedData:
        """What `give_data` wrote."""
        content = read_versioned(self.given) if self.given.exists() else {"splits": None, "fingerprint": {}}
        return SavedData(content["splits"], content["fingerprint"])

    def saved_parts(self) -> dict[str, str]:
        """`ImageRecord.part` by name, where it is known and not empty."""
        return read_versioned(self.splits)["parts"] if self.splits.exists() else {}

    def saved_fingerprint(self) -> dict[str, str]:
        """The digests of the data that the run read. Empty if they are not known."""
        return read_versioned(self.splits)["fingerprint"] if self.splits.exists() else {}

    def data_changes(self, fingerprint: Fingerprint) -> list[str]:
        """The parts of the data, such as "labels", that are known to differ from what the run read."""
        saved = self.saved_fingerprint()
        changed = [part for part, digest in asdict(fingerprint).items() if saved.get(part, digest) != digest]
        return [part if part in ("images", "labels") else f"{part} images" for part in changed]

    def refuse_conflicts(self, cfg: CfgNode) -> None:
        """Refuse to resume under a config that would train otherwise than the saved one."""
        saved = dict(flatten(self.saved_config()))
        # Read back like the saved one, so that nested tuples and lists compare as equal.
        given = config_from_text(dump_config(cfg), "the config")
        changes = [
            f"{key} was {saved[key]!r} and is now {value!r}"
            for key, value in flatten(given)
            if saved.get(key, value) != value and not key.startswith(_FREE_KEYS)
        ]
        if changes:
            raise UserError(f"cannot resume {self.path} with another config: {'; '.join(changes)}")

    def checkpoint_path(self, iterations: int) -> Path:
        """The resume point after so many steps."""
        return self.path / f"checkpoint_{iterations:07}.pth"

    def checkpoints(self) -> list[Path]:
        """The resume points, oldest first."""
        return sorted(self.path.glob("checkpoint_" + "[0-9]" * 7 + ".pth"))

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` resume points, and any that a crash left half written."""
        for path in [*self.checkpoints()[::-1][keep:], *self.path.glob(PARTIAL.format("*.pth"))]:
            path.unlink()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the next file that matters, and not with each message.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def refuse_inside_data(output: Path, data: Path) -> None:
    """Refuse an `output` folder whose files would mix with those of the data set in `data`.

    A folder of its own inside the data set is fine, since the readers skip the folders of runs.
    """
    folder, root = RunFolder(output.expanduser().resolve()), data.expanduser().resolve()
    written = [folder.ground_truth(split).parent for split in SCORED_SPLITS]
    in_use = folder.path.is_relative_to(root) and not (_is_unused(folder) or _is_ours(folder))
    if in_use or root in (folder.path, *written):
        raise UserError(f"the output would go among the data in {data}: choose another folder than {output}")


def refuse_among_data(output: Path, cfg: CfgNode, folders: Iterable[Path] = ()) -> None:
    """Refuse an `output` that lies among the data of `cfg`, or some of whose `folders` do."""
    for data in (Path(path).expanduser().resolve() for key in DATA_FOLDERS if (path := value_of(cfg, key))):
        for folder in (path.resolve() for path in (output, *folders)):
            between = [path for path in (folder, *folder.parents) if data in path.parents]
            # The readers of data sets skip a training run's folder, but no other.
            if folder.is_relative_to(data) and not any(RunFolder(path).splits.exists() for path in between):
                raise UserError(
                    f"the output would go among the data in {data}: choose another folder than {output}"
                )


def refuse_foreign_files(folder: RunFolder) -> None:
    """Refuse a folder that no run made, if it holds a file by the name of one that a run writes."""
    written = [folder.config, folder.splits, folder.metrics, folder.summary, folder.best, folder.final]
    written += [folder.report, *folder.score_files(SCORED_SPLITS)]
    if taken := [] if _has_begun(folder) else [path for path in written if path.exists()]:
        names = ", ".join(str(path.relative_to(folder.path)) for path in taken)
        raise UserError(f"a run in {folder.path} would overwrite your {names}: choose another OUTPUT_DIR")


def refuse_other_checkpoint(weights: Path, output: Path, *, new_rule: bool) -> None:
    """Refuse to write a copy of the checkpoint `weights` to `output`, unless that is new or an earlier copy.

    Args:
        new_rule: whether the copy gets a rule of its own, which may then replace the earlier copy's.
    """
    if output.exists() and output.samefile(weights):
        raise UserError(
            f"{output}: writing over the checkpoint itself would lose it; choose another --output"
        )
    run = RunFolder(output.parent)
    if run.splits.exists() and output in (run.best, run.final, *run.checkpoints()):
        raise UserError(f"{output} belongs to a training run: choose another --output")
    if not output.exists():
        return
    source, loss = load_checkpoint(weights), "is not a copy of"
    with suppress(UserError):
        old = load_checkpoint(output)
        mine, theirs = (own.detector | own.surface for own in (old, source))
        if mine.keys() == theirs.keys() and all(torch.equal(mine[name], theirs[name]) for name in mine):
            if not old.training and (new_rule or (old.rule == source.rule and not old.regularizer)):
                return
            loss = "holds a rule or training state that is not in this copy of"
    raise UserError(f"{output} {loss} {weights}, and would be lost: delete it, or choose another --output")


def _is_unused(folder: RunFolder) -> bool:
    """Empty, but for what a run leaves that fails before it begins."""
    return all(path in (folder.log, folder.lock) for path in folder.path.glob("*"))


def _is_ours(folder: RunFolder) -> bool:
    return _has_begun(folder) or (folder.finished and folder.ground_truth("val").exists())


def _has_begun(folder: RunFolder) -> bool:
    # Damage to a run's splits.json is reported when it is needed; run.json and resume points prove enough.
    if folder.checkpoints() or (folder.summary.exists() and folder.best.exists()):
        return True
    with suppress(UserError, KeyError):
        return folder.saved_splits() is not None
    return False
