"""What happens between training steps: the trainer's own hooks, and those of users and plug-ins."""

import logging
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from io import BytesIO
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from tqdm import tqdm

from contreg_d2.errors import UserError
from contreg_d2.files import naming_errors
from contreg_d2.modeling.collapse import Measurement
from contreg_d2.plugins import HOOK_BUILDERS
from contreg_d2.runs.finished import LEAST_RANK, LEAST_RATIO, RANK, RATIO, late_median
from contreg_d2.runs.folder import RunFolder

from .trainer import LOG_PERIOD

logger = logging.getLogger(__name__)

_LEAST_MEASUREMENTS = 3
_UNASSIGNED_STEPS, _MOST_UNASSIGNED = 50, 0.02


class StatefulHook(HookBase):
    """A hook whose `state`, a dict of plain values, goes into each checkpoint."""

    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state |= state


class CollapseWatch(StatefulHook):
    """Logs each source's effective rank and gradient ratio, and judges by them whether it has collapsed."""

    def __init__(self) -> None:
        self.state = {RANK: {}, RATIO: {}, "collapsed": [], "warned": []}
        self._measurement: Measurement | None = None

    def before_step(self) -> None:
        model, done = self.trainer.wrapper, self.trainer.done
        due = done == 0 or (done + 1) % LOG_PERIOD == 0
        self._measurement = Measurement(model) if due and model.regularising else None

    def after_step(self) -> None:
        for source, figures in self._measurement.figures().items() if self._measurement else ():
            if all(map(math.isfinite, figures)):  # as they are unless float16 overflowed
                for name, value in zip((RANK, RATIO), figures, strict=True):
                    self.trainer.storage.put_scalar(f"{name}/{source}", value, smoothing_hint=False)
                    self.state[name].setdefault(source, []).append(value)
                self._judge(source)

    def _judge(self, source: str) -> None:
        state = self.state
        if len(state[RANK][source]) < _LEAST_MEASUREMENTS:
            return
        rank, ratio = (late_median(state[name][source]) for name in (RANK, RATIO))
        state["collapsed"] = [name for name in state["collapsed"] if name != source]
        if rank < LEAST_RANK or ratio < LEAST_RATIO:
            state["collapsed"].append(source)
            if source not in state["warned"]:
                state["warned"].append(source)
                logger.warning(
                    f"The continuity loss of {source} has collapsed, and teaches the detector little: its "
                    f"effective rank is {rank:.1f}, and its gradient {100 * ratio:.2g} % of the detector's. "
                    "See MODEL.CONTINUITY.VICREG_WEIGHT in docs/method.md."
                )


class UnassignedWatch(HookBase):
    """Warns once if a dense head leaves boxes without a positive cell."""

    def __init__(self) -> None:
        self._warned = False

    def after_step(self) -> None:
        trainer = self.trainer
        if self._warned or (trainer.done % _UNASSIGNED_STEPS and not trainer.finished):
            return
        shares = trainer.storage.histories().get("unassigned_boxes")
        if shares and (share := shares.avg(_UNASSIGNED_STEPS)) > _MOST_UNASSIGNED:
            self._warned = True
            logger.warning(
                f"{100 * share:.0f} % of the boxes get no positive cell, so they are trained as background. "
                "Try MODEL.DENSE_HEAD.ASSIGNMENT overlap or a larger INPUT.SIZE."
            )


class MetricLog(StatefulHook):
    """Writes metrics.json and TensorBoard's events."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: list[EventWriter] = []
        self.state = {"bytes": 0}

    def before_train(self) -> None:
        metrics = self._folder.metrics
        metrics.touch()
        # Steps after the last checkpoint are about to be taken again.
        os.truncate(metrics, min(self.state["bytes"], metrics.stat().st_size))
        events = str(self._folder.tensorboard)
        self._writers = [JSONWriter(str(metrics)), TensorboardXWriter(events, purge_step=self.trainer.done)]

    def after_step(self) -> None:
        if self.trainer.log_due:
            with naming_errors(self._folder.metrics):
                for writer in self._writers:
                    writer.write()
            self.state["bytes"] = self._folder.metrics.stat().st_size

    def after_train(self) -> None:
        for writer in self._writers:
            with suppress(OSError):  # the write that failed has raised its own
                writer.close()


class ProgressBar(HookBase):
    """Shows the steps taken of `length`, from `done` on, with the recent loss."""

    def __init__(self, done: int, length: int) -> None:
        self._done, self._length = done, length
        self._bar = tqdm(disable=True)

    def before_train(self) -> None:
        self._bar = tqdm(
            desc="training",
            initial=self._done,
            total=self._length,
            unit="step",
            mininterval=0.5 if sys.stderr.isatty() else 30,  # in a log file every update stays
            maxinterval=60,
            smoothing=0.02,
        )

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").median(20)
        self._bar.total = self.trainer.max_iter
        self._bar.set_postfix(loss=f"{loss:.3g}", refresh=False)
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()


class UserHooks(HookBase):
    """Runs the plug-ins' hooks and then `hooks`, and keeps their states apart from the trainer's own.

    So a hook may have any name, may come or go between a stop and a resume, and cannot put anything into
    a checkpoint that would keep it from loading.
    """

    def __init__(self, cfg: CfgNode, hooks: Iterable[HookBase | None]) -> None:
        self.hooks: dict[str, HookBase] = {}
        self._unsaved: set[str] = set()
        seen: Counter[str] = Counter()
        for hook in (*(build(cfg) for build in HOOK_BUILDERS), *hooks):
            if isinstance(hook, HookBase):
                name = type(hook).__qualname__
                seen[name] += 1
                self.hooks[f"{name} {seen[name]}" if seen[name] > 1 else name] = hook
            elif hook is not None:
                raise UserError(f"a hook must be an instance of detectron2.engine.HookBase, not {hook!r}")

    def before_train(self) -> None:
        for hook in self.hooks.values():
            hook.trainer = self.trainer
            hook.before_train()

    def before_step(self) -> None:
        for hook in self.hooks.values():
            hook.before_step()

    def after_step(self) -> None:
        for hook in self.hooks.values():
            hook.after_step()

    def after_train(self) -> None:
        with ExitStack() as each:  # one hook's error must not keep the next from closing its files
            for hook in reversed(self.hooks.values()):
                if hook.trainer is not None:
                    each.callback(hook.after_train)

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, hook in self.hooks.items():
            if state := hook.state_dict():
                try:
                    states[name] = _read_back(state)
                except (pickle.PickleError, AttributeError, TypeError):
                    if name not in self._unsaved:
                        self._unsaved.add(name)
                        logger.warning(
                            f"The state of the hook {name} is not saved: a checkpoint holds only tensors and "
                            "Python's own numbers, text, lists and dicts."
                        )
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self.hooks.keys():
            self.hooks[name].trainer = self.trainer
            self.hooks[name].load_state_dict(states[name])


def _read_back(state: Any) -> Any:
    buffer = BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, map_location="cpu", weights_only=True)
