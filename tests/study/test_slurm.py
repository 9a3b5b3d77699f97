"""submitit itself, with no cluster: its local executor, and a stand-in for sbatch that keeps the script."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

from contreg_d2.commands import main
from contreg_d2.runs.folder import RunFolder
from contreg_d2.study.executors import SlurmExecutor, _RequeuedRun
from contreg_d2.study.plan import Plan
from contreg_d2.study.running import train_all
from contreg_d2.study.spec import load_study
from tests.study.studies import write_study
from tests.tiny import CONFIG, TINY

ARMS = {"only": {"CONFIG": CONFIG, "SET": TINY | {"SOLVER.MAX_ITER": 30, "TEST.EVAL_PERIOD": 10}}}


def test_a_run_saves_on_the_warning_is_requeued_and_resumes(surfaces, tmp_path):
    plan = Plan(load_study(write_study(tmp_path, surfaces, ARMS)))
    run, over = RunFolder(tmp_path / "runs/only/seed3"), threading.Event()

    def warn_after_the_first_step():
        while not (over.is_set() or (run.metrics.exists() and run.metrics.stat().st_size)):
            time.sleep(0.01)
        for process in psutil.Process().children(recursive=True):
            if "submitit.core._submit" in process.cmdline():
                process.send_signal(signal.SIGUSR2)

    threading.Thread(target=warn_after_the_first_step).start()
    try:
        assert train_all(plan, SlurmExecutor(tmp_path / "slurm", {"gpus_per_node": 0}, cluster="local")) == 0
    finally:
        over.set()
    log = run.log.read_text()
    saved_at = log.split("saved at iteration ")[1].split(".")[0]
    assert f"from iteration {saved_at}," in log
    assert run.read_summary().iterations == 30


def test_a_run_that_cannot_save_in_time_is_requeued_all_the_same():
    run, command = _RequeuedRun([], seconds_to_save=0.1), ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run._process:
        run._process.stdout.readline()
        assert run.checkpoint("the job").args == ("the job",)
    assert run._process.returncode == -signal.SIGKILL


@pytest.fixture
def script_for(surfaces, tmp_path, monkeypatch):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("srun", "sbatch"):
        (tools / name).write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\nexit 1\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")

    def submit(*options, keys=()):
        flags = [*(f"--slurm-option={option}" for option in options), *keys]
        assert (
            main(["ablate", "--config-file", write_study(tmp_path, surfaces, ARMS), "--slurm", *flags]) == 1
        )
        return (tmp_path / "script").read_text() if (tmp_path / "script").exists() else None

    return submit


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ([], ["--mem=32GB\n", "--gpus-per-node=1\n", "--signal=USR2@90\n", "\nsrun "], []),
        (["slurm_setup=module load cuda", "slurm_setup=[a b, c]"], ["\nmodule load cuda\na b\nc\n"], []),
        (["slurm_setup=['export A=1']", "slurm_teardown=date"], ["\nexport A=1\n", "\ndate"], []),
        (["slurm_srun_args=--cpu-bind=none -v"], [" --cpu-bind=none -v "], []),
        (["slurm_use_srun=False"], ["--signal=B:USR2@90\n", "\nexec "], ["\nsrun "]),
        (["slurm_exclusive=True"], ["--exclusive\n"], []),
        (["slurm_exclusive=false", "gpus_per_node=0"], [], ["--exclusive", "--gpus"]),
        (["slurm_mem_per_cpu=4G", "slurm_gres=gpu:2"], ["--mem-per-cpu=4G\n"], ["--mem=", "--gpus"]),
        (["mem_gb=1.5", "name=7", "slurm_max_num_timeout=2"], ["--mem=1536MB\n", "--job-name=7\n"], []),
        (["slurm_additional_parameters={mem-per-gpu: 8G}"], ["--mem-per-gpu=8G\n"], ["--mem="]),
        (["slurm_constraint=[a|b]"], ["--constraint='[a|b]'\n"], []),
    ],
)
def test_options_reach_the_script_as_submitit_documents(script_for, options, present, absent):
    script = script_for(*options)
    assert [text for text in (*present, *absent) if text in script] == present


@pytest.mark.parametrize(
    "option", ["nodes=2", "slurm_time=1:00:00", "slurm_partiton=a", "timeout_min=x", "gpu"]
)
def test_an_option_that_cannot_work_is_refused_before_submitting(script_for, capsys, option):
    assert script_for(option) is None
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.parametrize(
    "option", ["slurm_comment=a\nb", "name=a\rb", r'slurm_additional_parameters={"a\nb": 1}']
)
def test_a_line_break_in_an_option_does_not_reach_the_script(script_for, capsys, option):
    assert script_for(option) is None
    assert "line break" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["first\nsecond", "10%j", "a\\b"])
def test_a_folder_that_slurm_would_misread_is_refused(script_for, tmp_path, capsys, name):
    assert script_for(keys=["OUTPUT_DIR", str(tmp_path / name)]) is None
    assert "choose another OUTPUT_DIR" in capsys.readouterr().err and not (tmp_path / name).exists()
