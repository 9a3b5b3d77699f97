"""That the benchmark runs and adds up. What it measures is for the benchmark itself to say."""

import subprocess
import sys

import pytest
import torch

from benchmarks.race import race
from contreg_d2.commands import run_command
from contreg_d2.errors import UserError
from tests.tiny import read_json

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_the_speedup_is_the_peers_epoch_over_ours(surfaces, tmp_path, capsys, device):
    flags = [f"--device={device}", "--only=yolo", "--size=64", "--batch=4", "--images=8", "--rounds=1"]
    assert (
        run_command("benchmark", ["--data", str(surfaces), "--json", str(tmp_path / "b.json"), *flags]) == 0
    )
    figures = read_json(tmp_path / "b.json")
    ours, theirs = figures["yolo_epoch"]["contreg"], figures["yolo_epoch"]["ultralytics"]
    assert figures["yolo_train_speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    assert 0 < ours["data_share"] < 1 and 0 < theirs["data_share"] < 1
    assert f"yolo_train_speedup: {figures['yolo_train_speedup']:.3f}" in capsys.readouterr().out


def test_each_tool_is_scored_or_said_to_have_no_model_when_time_is_up(surfaces, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    flags = ["--data", surfaces, "--json", tmp_path / "b.json", "--only=accuracy", "--minutes=0.001"]
    # A process of its own, since Ultralytics patches torch and OpenCV for good.
    done = subprocess.run([sys.executable, "tools/benchmark.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = read_json(tmp_path / "b.json")["accuracy"]
    assert found["contreg"]["AP50"] is None
    assert 0 <= found["ultralytics"]["AP50"] <= 100 and 0 <= found["transformers"]["AP50"] <= 100
    assert found["transformers"]["threads"] == read_json(tmp_path / "b.json")["conditions"]["threads"]
    assert "pretrained on ImageNet): no model yet" in done.stdout
    assert "(YOLO11n, from scratch): test AP50" in done.stdout


def test_a_contestant_that_fails_is_named():
    with pytest.raises(UserError, match="benchmark of quitter stopped"):
        race({"quitter": sys.exit}, laps=1)
