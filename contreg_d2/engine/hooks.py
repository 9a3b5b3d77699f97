"""What happens between training steps: the trainer's own hooks, and those of users and plug-ins."""

import logging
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
from contreg_d2.plugins import HOOK_BUILDERS
from contreg_d2.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_COLLAPSE_RATIO = 10
_UNASSIGNED_STEPS, _MOST_UNASSIGNED = 50, 0.02


class StatefulHook(HookBase):
    """A hook whose `state`, a dict of plain values, goes into each checkpoint."""

    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


class CollapseWatch(StatefulHook):
    """Warns when an embedding has shrunk so far that the continuity loss no longer acts on the detector."""

    def __init__(self) -> None:
        self.state = {"first": {}, "collapsed": []}

    def after_step(self) -> None:
        regularizer = self.trainer.wrapper.regularizer
        if regularizer is None or regularizer.settings.normalize:
            return
        for source in regularizer.sources:
            scale = self.trainer.storage.history(f"embedding_scale/{source}").latest()
            first = self.state["first"].setdefault(source, scale)
            if scale * _COLLAPSE_RATIO < first and source not in self.state["collapsed"]:
                self.state["collapsed"].append(source)
                logger.warning(
                    f"The embedding of {source} has collapsed, from a spread of {first:.2g} to {scale:.2g}"
                    ": its loss now teaches the detector little. "
                    "MODEL.CONTINUITY.PROJECTION and NORMALIZE can prevent that."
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
