import resource
import signal
from contextlib import contextmanager

import psutil
import pytest

from contreg_d2.commands import main
from contreg_d2.errors import UserError
from contreg_d2.runs.checkpoint import load_checkpoint
from contreg_d2.runs.folder import RunFolder
from tests.tiny import (
    CONFIG,
    final_weights,
    logged,
    read_json,
    same_tensors,
    start_command,
    stop_when,
    tiny_overrides,
    tiny_run,
)

LONG = {"SOLVER.MAX_ITER": 30, "TEST.EVAL_PERIOD": 7, "INPUT.AUGMENT.MOSAIC": 0.5, "SOLVER.BASE_LR": 0.01}


@pytest.fixture(scope="module")
def unbroken(surfaces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    tiny_run(surfaces, folder, LONG, resume=True)
    return folder


@contextmanager
def limited(kind, most):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)


def assert_same_run(folder, unbroken):
    assert same_tensors(final_weights(unbroken), final_weights(folder))
    assert read_json(folder / "results.json") == read_json(unbroken / "results.json")
    assert (
        read_json(folder / "run.json")["best_iteration"] == read_json(unbroken / "run.json")["best_iteration"]
    )
    assert [line["iteration"] for line in logged(folder)] == [line["iteration"] for line in logged(unbroken)]
    assert sorted(path.name for path in folder.glob("*.pth*")) == ["model_best.pth", "model_final.pth"]


def test_a_run_killed_while_it_writes_a_checkpoint_ends_as_an_unbroken_one(surfaces, unbroken, tmp_path):
    changes = LONG | {"SOLVER.CHECKPOINT_PERIOD": 1}
    process = start_command("train", "--config-file", CONFIG, *tiny_overrides(surfaces, tmp_path, changes))
    stop_when(process, "*checkpoint_00000[12]?.pth.partial", tmp_path, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert 2 <= len(RunFolder(tmp_path).checkpoints()) <= 3
    tiny_run(surfaces, tmp_path, LONG, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_first(surfaces, unbroken, tmp_path, number):
    overrides = tiny_overrides(surfaces, tmp_path, LONG | {"DATALOADER.NUM_WORKERS": 4})
    process = start_command("train", "--config-file", CONFIG, *overrides)
    output = stop_when(process, "model_best.pth", tmp_path, number, children=True)
    [saved] = RunFolder(tmp_path).checkpoints()
    assert process.returncode == 130
    assert f"saved at iteration {load_checkpoint(saved).training['done']}" in output
    tiny_run(surfaces, tmp_path, LONG, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_a_failed_write_names_its_file_and_the_run_goes_on_later(surfaces, unbroken, tmp_path):
    # Room for the best model, but not for a checkpoint with its optimiser.
    room = 2 * (unbroken / "model_best.pth").stat().st_size
    changes = LONG | {"SOLVER.CHECKPOINT_PERIOD": 10}
    with limited(resource.RLIMIT_FSIZE, room), pytest.raises(OSError, match=r"large.*checkpoint_0000010"):
        tiny_run(surfaces, tmp_path, changes)
    assert load_checkpoint(tmp_path / "model_best.pth").detector
    tiny_run(surfaces, tmp_path, changes, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_divergence_names_the_term_and_keeps_the_last_good_checkpoint(surfaces, tmp_path, family):
    reckless = {"SOLVER.BASE_LR": 1e30, "SOLVER.WARMUP_FACTOR": 0, "SOLVER.MAX_ITER": 50}
    with pytest.raises(UserError, match=r"diverged at iteration \d+: loss_\w+ is"):
        tiny_run(surfaces, tmp_path, reckless | {"SOLVER.CHECKPOINT_PERIOD": 1}, f"{family}/r18_mc.yaml")
    last = load_checkpoint(RunFolder(tmp_path).checkpoints()[-1])
    assert all(tensor.isfinite().all() for tensor in last.detector.values())


def test_divergence_before_any_checkpoint_claims_none(surfaces, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*CLIP_GRADIENTS\.$"):
        tiny_run(surfaces, tmp_path, {"SOLVER.BASE_LR": 1e30})
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_disk_that_is_full_from_the_start_is_one_line(surfaces, tmp_path, capsys, room):
    with limited(resource.RLIMIT_FSIZE, room):
        status = main(["train", "--config-file", CONFIG, *tiny_overrides(surfaces, tmp_path)])
    [line] = [text for text in capsys.readouterr().err.splitlines() if text.strip() and "%|" not in text]
    assert status == 1 and "too large" in line and str(tmp_path) in line


def test_a_large_batch_needs_few_open_files(surfaces, tmp_path):
    changes = {"SOLVER.IMS_PER_BATCH": 128, "DATALOADER.NUM_WORKERS": 4, "SOLVER.MAX_ITER": 2}
    with limited(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 100):
        tiny_run(surfaces, tmp_path, changes)
    assert read_json(tmp_path / "run.json")["iterations"] == 2


def test_two_runs_cannot_share_a_folder(surfaces, tmp_path):
    with RunFolder(tmp_path).claim(), pytest.raises(UserError, match="in use by another run"):
        tiny_run(surfaces, tmp_path, resume=True)
