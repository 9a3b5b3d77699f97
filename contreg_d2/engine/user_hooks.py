"""The hooks that users and plug-ins add to a run."""

import logging
import pickle
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from io import BytesIO
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase

from contreg_d2.errors import UserError
from contreg_d2.plugins import HOOK_BUILDERS

logger = logging.getLogger(__name__)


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
