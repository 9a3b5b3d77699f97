import csv
import json
import shutil

from contreg_d2.commands import main
from contreg_d2.engine import train
from contreg_d2.runs.folder import RunFolder
from contreg_d2.schema.values import with_values
from contreg_d2.study.jobs import as_config
from contreg_d2.study.plan import Plan
from contreg_d2.study.running import gather, train_all
from contreg_d2.study.spec import load_study
from tests.study.studies import write_study
from tests.tiny import CONFIG, TINY, final_weights, read_json, same_tensors, start_command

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


def test_arms_pair_a_failure_stops_nothing_and_a_second_call_continues(surfaces, tmp_path, capsys):
    (tmp_path / "marking.py").write_text(PLUGIN)
    command, runs = ["ablate", "--config-file", write_study(tmp_path, surfaces, ARMS)], tmp_path / "runs"
    process = start_command(*command, "--jobs", 2, "--plugin", "marking", cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 1, output
    # The plug-in reaches the workers. It is unused, so the calls below find the same runs without it.
    assert (runs / "baseline/seed3/mark").is_file()
    assert same_tensors(final_weights(runs / "baseline/seed3"), final_weights(runs / "idle/seed3"))
    assert "means object queries" in (tmp_path / "report.html").read_text()
    with (tmp_path / "summary.csv").open(encoding="utf-8-sig") as stream:
        missing = {row["arm"]: row["missing"] for row in csv.DictReader(stream)}
    assert missing == {"baseline": "0", "broken": "1", "idle": "0"}
    assert main([*command, "--dry-run"]) == 0
    assert "3 runs: 2 finished, 1 failed" in capsys.readouterr().out

    write_study(tmp_path, surfaces, {name: ARMS[name] for name in ("baseline", "idle")})
    logs = {path: path.read_bytes() for path in runs.glob("*/*.log")}
    assert main(command) == main([*command, "--report-only"]) == 0
    assert logs == {path: path.read_bytes() for path in runs.glob("*/*.log")}


def in_this_process(jobs):
    for job in jobs:
        train(with_values(as_config(job.request), {"OUTPUT_DIR": job.folder}), resume=True)
        yield job, ""


def test_runs_on_other_labels_are_left_out_and_trained_anew(surfaces, tmp_path, caplog):
    data = shutil.copytree(surfaces, tmp_path / "data")
    study = load_study(write_study(tmp_path, data, {"only": {"CONFIG": CONFIG, "SET": TINY}}))

    def reported():
        return [run.folder.name for run in gather(Plan(study)).arms[0].runs.values()]

    train_all(Plan(study), in_this_process)
    assert reported() == ["seed3"]
    labels = data / "annotations/instances_train.json"
    original, edited = labels.read_bytes(), read_json(labels)
    edited["annotations"][0]["bbox"][2] -= 1
    labels.write_text(json.dumps(edited))
    assert reported() == []
    assert "labels have changed" in caplog.text
    train_all(Plan(study), in_this_process)
    assert reported() == ["seed3-2"]
    labels.write_bytes(original)
    assert reported() == ["seed3"]
    shutil.rmtree(data)
    assert len(reported()) == 1


def test_folds_test_each_image_once_and_pair_the_arms(surfaces, tmp_path, capsys):
    arms = {
        "a": {"CONFIG": CONFIG, "SET": TINY},
        "b": {"CONFIG": CONFIG, "SET": TINY | {"SOLVER.BASE_LR": 0.02}},
    }
    path, overrides = write_study(tmp_path, surfaces, arms), ["FOLDS", "3", "SEEDS", "[0, 1, 2]"]
    train_all(Plan(load_study(path, overrides)), in_this_process)
    first, second = (
        [RunFolder(tmp_path / f"runs/{arm}/seed{seed}").saved_splits() for seed in range(3)] for arm in arms
    )
    assert first == second
    every = sorted(path.relative_to(surfaces).as_posix() for path in surfaces.rglob("*.png"))
    assert sorted(name for splits in first for name in splits["test"]) == every
    capsys.readouterr()
    assert main(["ablate", "--config-file", path, *overrides]) == 0
    assert "runs to train" not in capsys.readouterr().out
    [gain] = gather(Plan(load_study(path, overrides))).gains
    assert len(gain.differences) == 3
