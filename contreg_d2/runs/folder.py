"""The files of a run, and the rules that keep one run from overwriting another."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from filelock import FileLock, Timeout

from contreg_d2.config.loading import config_from_text
from contreg_d2.config.stored import dump_config
from contreg_d2.config.values import flatten
from contreg_d2.data.records import Dataset
from contreg_d2.errors import UserError
from contreg_d2.files import replacing, write_json

FORMAT_VERSION = 1
# These leave the weights as they are, so a resumed run may change them.
_FREE_KEYS = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "DATASETS.PATH",
    "DATALOADER.",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.splits = self.path / "splits.json"
        self.metrics = self.path / "metrics.json"
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        self.summary = self.path / "run.json"
        self.results = self.path / "results.json"  # written last: it marks a finished run

    def holds_a_run(self) -> bool:
        return self.results.exists() or any(self.path.glob("*.pth"))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out, and copy the log to log.txt."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self.path} is in use by another run") from None
        logger, log_file = (
            logging.getLogger("contreg_d2"),
            logging.FileHandler(self.path / "log.txt", encoding="utf-8"),
        )
        logger.addHandler(log_file)
        with lock:
            try:
                yield
            finally:
                logger.removeHandler(log_file)
                log_file.close()

    def begin(self, cfg: CfgNode, dataset: Dataset) -> None:
        names = {split: [record.name for record in records] for split, records in dataset.splits.items()}
        write_json(self.splits, {"format_version": FORMAT_VERSION, "splits": names}, indent=1)
        with replacing(self.config) as stream:
            stream.write(dump_config(cfg).encode())

    def saved_config(self) -> CfgNode:
        return config_from_text(self.config.read_bytes(), self.config)

    def saved_splits(self) -> dict[str, list[str]] | None:
        if not self.splits.exists():
            return None
        content = read_json(self.splits)
        if content.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{self.splits}: format {content.get('format_version')} needs a newer contreg_d2")
        return content["splits"]

    def refuse_conflicts(self, cfg: CfgNode) -> None:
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
        return self.path / f"checkpoint_{iterations:07}.pth"

    def checkpoints(self) -> list[Path]:
        """Those to resume from, oldest first."""
        return sorted(self.path.glob("checkpoint_" + "[0-9]" * 7 + ".pth"))

    def prune(self, keep: int) -> None:
        for path in [*self.checkpoints()[::-1][keep:], *self.path.glob("*.pth.partial")]:
            path.unlink()


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from error
