"""Two real processes on loopback, with Gloo."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from contreg_d2.engine import evaluate
from contreg_d2.runs.folder import RunFolder
from tests.engine.rank_gradients import FAMILIES, gradients
from tests.tiny import CONFIG, read_json, start_command, stop_when, tiny_overrides


@pytest.fixture(scope="module")
def shared_gradients(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "gradients.pth"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, "-m", "tests.engine.rank_gradients", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    return torch.load(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_processes_give_the_gradients_of_one(shared_gradients, family):
    alone = gradients(family)
    for part in ("detector.", "regularizer."):
        one, two = (
            torch.cat([found[name].flatten() for name in alone if name.startswith(part)])
            for found in (alone, shared_gradients[family])
        )
        assert (one - two).norm() < 1e-3 * one.norm()
    torch.testing.assert_close(shared_gradients[family]["collapse"], alone["collapse"], rtol=1e-3, atol=0)


def test_two_processes_that_have_met_refuse_to_share_a_gpu(shared_gradients):
    assert "every process on one GPU" in shared_gradients["refusal"]


def test_two_processes_stop_early_together_and_score_each_image_once(surfaces, tmp_path):
    changes = {"SOLVER.MAX_ITER": 400, "TEST.EVAL_EPOCHS": 1, "SOLVER.PATIENCE_EPOCHS": 1}
    changes["SOLVER.PATIENCE_MIN_AP"] = 0
    overrides = tiny_overrides(surfaces, tmp_path, changes)
    process = start_command("train", "--config-file", CONFIG, "--num-gpus", 2, *overrides)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert output.count("Stopping early") == 1
    evaluate(tmp_path / "model_best.pth", tmp_path)
    together, alone = (
        read_json(f / "test/coco_instances_results.json") for f in (tmp_path, tmp_path / "eval")
    )
    assert len({found["image_id"] for found in alone}) == 7
    assert [found["image_id"] for found in together] == [found["image_id"] for found in alone]
    assert [found["score"] for found in together] == pytest.approx(
        [found["score"] for found in alone], abs=1e-5
    )


def test_two_processes_under_a_time_budget_save_on_a_schedulers_warning(surfaces, tmp_path):
    overrides = tiny_overrides(surfaces, tmp_path, {"SOLVER.MAX_ITER": 0, "SOLVER.MAX_MINUTES": 60})
    process = start_command("train", "--config-file", CONFIG, "--num-gpus", 2, *overrides)
    output = stop_when(process, "tensorboard/events*", tmp_path, signal.SIGUSR1, children=True)
    assert process.returncode == 130, output
    assert output.count("Stopped, and saved") == len(RunFolder(tmp_path).checkpoints()) == 1
    assert "Traceback" not in output
