import csv

import yaml

from contreg_d2.commands import main
from contreg_d2.study.executors import SlurmExecutor
from contreg_d2.study.plan import Plan
from contreg_d2.study.running import train_all
from contreg_d2.study.spec import load_study
from tests.tiny import final_weights, same_tensors, start_command

ARMS = {
    "baseline": {"CONFIG": "quick/baseline.yaml"},
    "broken": {"CONFIG": "quick/diff.yaml", "SET": {"MODEL.CONTINUITY.SOURCES": ["queries"]}},
    "idle": {"CONFIG": "quick/mc.yaml", "SET": {"MODEL.CONTINUITY.WEIGHT": 0}},
}
PLUGIN = """
from pathlib import Path
from contreg_d2.plugins import register_config, register_hook

register_config(lambda cfg: cfg.update(MARK="mark"))
register_hook(lambda cfg: Path(cfg.OUTPUT_DIR, cfg.MARK).touch())
"""


def write_study(folder, data, arms):
    settings = {"DATASETS.PATH": str(data), "SOLVER.MAX_ITER": 2, "DATASETS.TRAIN_FRACTION": 0.5}
    study = {"SEEDS": [3], "OUTPUT_DIR": str(folder), "SET": settings, "ARMS": arms}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    return str(folder / "study.yaml")


def test_arms_pair_a_failure_stops_nothing_and_a_second_call_continues(surfaces, tmp_path, capsys):
    command = ["ablate", "--config-file", write_study(tmp_path, surfaces, ARMS)]
    assert main([*command, "--jobs", "2"]) == 1
    runs = tmp_path / "runs"
    assert same_tensors(final_weights(runs / "baseline/seed3"), final_weights(runs / "idle/seed3"))
    assert "means object queries" in (tmp_path / "report.html").read_text()
    with (tmp_path / "summary.csv").open(encoding="utf-8-sig") as stream:
        missing = {row["arm"]: row["missing"] for row in csv.DictReader(stream)}
    assert missing == {"baseline": "0", "broken": "1", "idle": "0"}
    assert main([*command, "--dry-run"]) == 0
    assert "3 runs: 2 finished, 1 failed" in capsys.readouterr().out

    write_study(tmp_path, surfaces, {name: ARMS[name] for name in ("baseline", "idle")})
    logs = {path: path.read_bytes() for path in runs.glob("*/*.log")}
    assert main(command) == 0
    assert logs == {path: path.read_bytes() for path in runs.glob("*/*.log")}


def test_a_plug_in_reaches_the_workers_and_an_unused_one_changes_no_run(surfaces, tmp_path):
    (tmp_path / "marking.py").write_text(PLUGIN)
    command = ["ablate", "--config-file", write_study(tmp_path, surfaces, {"baseline": ARMS["baseline"]})]
    process = start_command(*command, "--plugin", "marking", cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert (tmp_path / "runs/baseline/seed3/mark").is_file()
    assert main([*command, "--report-only"]) == 0


def test_submitit_carries_a_run_out(surfaces, tmp_path):
    plan = Plan(load_study(write_study(tmp_path, surfaces, {"baseline": ARMS["baseline"]})))
    assert train_all(plan, SlurmExecutor(tmp_path / "slurm", {"gpus_per_node": 0}, cluster="local")) == 0
    assert (tmp_path / "runs/baseline/seed3/results.json").is_file()
