"""That the benchmark runs and adds up. What it measures is for the benchmark itself to say."""

import subprocess
import sys

import pytest
import torch

from benchmarks.accuracy import whole_image_size
from benchmarks.race import race
from contreg_d2.commands import run_command
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.errors import UserError
from tests.tiny import read_json

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_the_speedup_is_the_peers_epoch_over_ours(surfaces, tmp_path, capsys, device):
    flags = [f"--device={device}", "--only=yolo", "--size=64", "--batch=4", "--images=8", "--rounds=1"]
    flags += ["--data", str(surfaces), "--json", str(tmp_path / "b.json")]
    assert run_command("benchmarks.command", flags) == 0
    figures = read_json(tmp_path / "b.json")
    ours, theirs = figures["yolo_epoch"]["contreg"], figures["yolo_epoch"]["ultralytics"]
    assert figures["yolo_train_speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    assert 0 < ours["data_share"] < 1 and 0 < theirs["data_share"] < 1
    assert f"yolo_train_speedup: {figures['yolo_train_speedup']:.3f}" in capsys.readouterr().out


def test_each_tool_is_scored_at_our_input_size(tmp_path):
    write_surface_dataset(tmp_path / "data", (8, 2, 4), size=64)
    outputs = ["--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg"]
    flags = ["--data", tmp_path / "data", "--only=accuracy", "--minutes=0.001", *outputs]
    flags += ["--backbone", "resnet18.a1_in1k"]
    # A process of its own, since Ultralytics patches torch and OpenCV for good.
    done = subprocess.run([sys.executable, "tools/benchmark.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = read_json(tmp_path / "b.json")["accuracy"]
    assert list(found) == ["contreg", "ultralytics", "transformers"]
    assert found["ultralytics"]["size"] == found["transformers"]["size"] == 160
    for name, own in found.items():
        assert [(point["minutes"], point["AP50"]) for point in own["curve"]] == [(0.001, own["AP50"])]
        assert f"test AP50 {own['AP50']:.1f} in 0.001 min" in done.stdout
        assert f"{name}: {own['model']}" in (tmp_path / "b.svg").read_text()


def test_a_peer_gets_whole_images_at_the_scale_of_our_crops(tmp_path):
    write_surface_dataset(tmp_path, (8, 2, 2), size=640, defect_sides=(28, 28))
    assert whole_image_size(load_dataset(tmp_path)) == 576  # these defects are sharp, so they keep 25 px


def test_a_contestant_that_fails_is_named():
    with pytest.raises(UserError, match="benchmark of quitter stopped"):
        race({"quitter": sys.exit}, laps=1)
