import numpy as np
import pytest
from detectron2.engine import HookBase, hooks
from detectron2.utils.events import JSONWriter

from contreg_d2 import plugins
from contreg_d2.errors import UserError
from tests.tiny import StopAt, final_weights, logged, same_tensors, tiny_run


class Validation(HookBase):
    """Counts steps, under the name of one of the trainer's own hooks."""

    def __init__(self, count=0):
        self.count = count

    def after_step(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_detectron2s_hooks_and_a_plug_ins_see_the_storage_and_add_to_it(surfaces, tmp_path):
    sizes = []
    plugins.register_hook(lambda cfg: sizes.append(cfg.MODEL.NUM_CLASSES) or hooks.IterationTimer(0))
    try:
        tracker = hooks.PeriodicWriter([JSONWriter(str(tmp_path / "metrics.json"))], period=1)
        at_the_end = hooks.EvalHook(0, lambda: sizes.append("evaluated"))
        results = tiny_run(surfaces, tmp_path / "run", hooks=[tracker, None, at_the_end])
    finally:
        plugins.HOOK_BUILDERS.pop()
    assert sizes == [3, "evaluated"]
    assert [line["iteration"] for line in logged(tmp_path) if "total_loss" in line] == [0, 1, 2, 3]
    assert logged(tmp_path)[-1]["val/AP"] == pytest.approx(results["val"]["AP"])
    assert "time" in logged(tmp_path / "run")[-1]


def test_hooks_keep_their_states_and_may_come_and_go(surfaces, tmp_path, caplog):
    tiny_run(surfaces, tmp_path / "plain")
    folder, unsafe = tmp_path / "run", Validation(np.float32(0))
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, folder, hooks=[Validation(), Validation(10), unsafe, StopAt(1)])
    assert "hook Validation 3 is not saved" in caplog.text
    counters = [Validation() for _ in range(4)]
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, folder, resume=True, hooks=[*counters, StopAt(3)])
    assert [hook.count for hook in counters] == [3, 13, 2, 2]
    tiny_run(surfaces, folder, resume=True)
    assert same_tensors(final_weights(tmp_path / "plain"), final_weights(folder))


def test_a_hooks_class_in_place_of_a_hook_is_refused(surfaces, tmp_path):
    with pytest.raises(UserError, match="must be an instance"):
        tiny_run(surfaces, tmp_path, hooks=[Validation])
