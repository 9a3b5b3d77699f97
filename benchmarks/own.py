"""This project's trainer as a contestant."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch.utils.data import DataLoader

from contreg_d2.config import load_config
from contreg_d2.config.resolve import resolve
from contreg_d2.data.records import Dataset, ImageRecord
from contreg_d2.engine.building import build_initial_model
from contreg_d2.engine.loader import build_loader
from contreg_d2.engine.schedule import Schedule
from contreg_d2.engine.trainer import Trainer
from contreg_d2.inference.pipeline import Pipeline

from .race import Stopwatch

ENDLESS = 10**6  # steps or epochs: `race` ends a contestant
_REPEATED_BATCHES = 4


@dataclass(frozen=True)
class Conditions:
    """What all contestants share."""

    dataset: Dataset
    records: list[ImageRecord]  # an epoch, of whole batches
    size: int
    batch: int
    threads: int
    scratch: Path
    device: str = "cpu"  # or "cuda"
    amp: bool = False  # mixed precision, for each tool that offers it on this device

    def config(self, name: str, overrides: Sequence[Any] = ()) -> CfgNode:
        """A shipped config under these conditions, resolved."""
        shared = {
            "MODEL.DEVICE": self.device,
            "INPUT.SIZE": self.size,
            "INPUT.TILING.MODE": "off",
            "SOLVER.IMS_PER_BATCH": self.batch,
            "SOLVER.MAX_ITER": ENDLESS,
            "SOLVER.AMP.ENABLED": self.amp,
            "OUTPUT_DIR": self.scratch,
        }
        cfg = load_config(name, [*(part for pair in shared.items() for part in pair), *overrides])
        return resolve(cfg, self.dataset)

    def loader(self, cfg: CfgNode) -> DataLoader:
        """Endless batches on the device."""
        pipeline = Pipeline.from_config(cfg, self.dataset.categories)
        return build_loader(cfg, self.records, pipeline, range(ENDLESS), torch.device(self.device))

    def ready_batches(self, cfg: CfgNode) -> Any:
        """A few batches over and over, to time steps without loading."""
        return cycle(list(islice(self.loader(cfg), _REPEATED_BATCHES)))


def own_steps(conditions: Conditions, cfg: CfgNode, stopwatch: Stopwatch) -> None:
    """Each lap is one step on a batch that is ready."""
    _train(conditions, cfg, conditions.ready_batches(cfg), _Laps(stopwatch, steps=1))


def own_epochs(conditions: Conditions, cfg: CfgNode, stopwatch: Stopwatch) -> None:
    """Each lap is an epoch, with its loading."""
    steps = len(conditions.records) // conditions.batch
    _train(conditions, cfg, conditions.loader(cfg), _Laps(stopwatch, steps))


def _train(conditions: Conditions, cfg: CfgNode, batches: Any, laps: HookBase) -> None:
    torch.set_num_threads(conditions.threads)
    torch.manual_seed(0)
    categories = conditions.dataset.categories
    schedule = Schedule.from_config(cfg, len(conditions.records), 1)
    trainer = Trainer(cfg, build_initial_model(cfg, categories), batches, schedule, categories)
    trainer.register_hooks([laps])
    trainer.run()


class _Laps(HookBase):
    def __init__(self, stopwatch: Stopwatch, steps: int) -> None:
        self._stopwatch, self._steps = stopwatch, steps

    def before_step(self) -> None:
        if self.trainer.done % self._steps == 0:
            self._stopwatch.start()

    def after_step(self) -> None:
        self._stopwatch.waited += self.trainer.storage.history("data_time").latest()
        if self.trainer.done % self._steps == 0:
            self._stopwatch.stop()
