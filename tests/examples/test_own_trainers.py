"""Runs the examples for people who keep their own trainer."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from contreg_d2.continuity import ContinuitySettings
from contreg_d2.errors import UserError
from contreg_d2.integrations.ultralytics import continuity_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
# A None in sys.modules makes any import of that package fail.
RUN_WITHOUT_DETECTRON2 = """
import runpy, sys
sys.modules["detectron2"] = sys.modules["fvcore"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# In the same process, since importing Ultralytics takes longer than these runs.
INTERRUPT_AND_RESUME = """
import torch
from ultralytics import YOLO
from contreg_d2.continuity import ContinuitySettings
from contreg_d2.integrations.ultralytics import continuity_trainer

def state(trainer):
    return {name: value.clone() for name, value in trainer.regularizer.state_dict().items()}

def interrupt(trainer):
    states.append(state(trainer))
    raise KeyboardInterrupt

states, trainer = [], continuity_trainer(ContinuitySettings())
model = YOLO("yolov10n.yaml")
model.add_callback("on_train_start", lambda trainer: states.append(state(trainer)))
model.add_callback("on_model_save", interrupt)
try:
    model.train(trainer=trainer, data="data/data.yaml", project=sys.argv[1], name="resumed", epochs=2,
                imgsz=64, batch=4, nbs=4, warmup_epochs=0, amp=False, plots=False)
except KeyboardInterrupt:
    model = YOLO("resumed/weights/last.pt")
model.add_callback("on_train_start", lambda trainer: states.append(state(trainer)))
model.train(trainer=trainer, resume=True)
start, interrupted, resumed = states
assert not torch.equal(start["projections.0.weight"], interrupted["projections.0.weight"])
torch.testing.assert_close(resumed, interrupted, rtol=0, atol=0)
"""
LOAD_WITHOUT_CONTREG = """
for name in [name for name in sys.modules if name.startswith("contreg_d2")]:
    sys.modules[name] = None
for weights in ("train/weights/best.pt", "resumed/weights/last.pt"):
    assert len(YOLO(weights).predict("data/images/0.png", conf=0.0, imgsz=64)[0].boxes) > 0
"""


def run(script, *arguments, cwd=None):
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def test_own_loop_lowers_both_losses():
    output = run(RUN_WITHOUT_DETECTRON2, EXAMPLES / "own_loop.py")
    first, *_, last = re.findall(r"own loss ([\d.]+), continuity loss ([\d.]+)", output)
    assert all(float(after) < float(before) / 2 for before, after in zip(first, last, strict=True))


def test_ultralytics_trains_resumes_and_leaves_plain_checkpoints(tmp_path):
    script = RUN_WITHOUT_DETECTRON2 + INTERRUPT_AND_RESUME + LOAD_WITHOUT_CONTREG
    run(script, EXAMPLES / "with_ultralytics.py", tmp_path, cwd=tmp_path)
    for folder in ("train", "resumed"):
        epochs = list(csv.DictReader((tmp_path / folder / "results.csv").read_text().splitlines()))
        assert len(epochs) == 2
        assert all(float(epoch[f"{split}/cont_loss"]) > 0 for epoch in epochs for split in ("train", "val"))


def test_without_ultralytics_the_trainer_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(UserError, match=r'pip install "contreg_d2\[yolo\]"'):
        continuity_trainer(ContinuitySettings())
