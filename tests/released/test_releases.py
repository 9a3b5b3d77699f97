"""What each release stored still opens, and what the last one's manual shows still exists.

A folder here holds the files that a release wrote. The script of the same name had it write them.
"""

import inspect
import json
import os
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.engine import evaluate, train
from contreg_d2.inference import Predictor
from contreg_d2.report import write_run_report
from contreg_d2.schema.values import flatten
from tests.tiny import contents, logged, read_json

HERE = Path(__file__).parent
RELEASES = FIRST, LAST = "6a64689", "2ae794a"
INTERFACE = read_json(HERE / LAST / "interface.json")
# Processors round differently. On the one that wrote the files, 0 holds.
TOLERANCE = float(os.environ.get("RELEASED_TOLERANCE", 0.02))

of_the_last_release = pytest.mark.parametrize("release", [LAST])


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / release, tmp_path / "stored").resolve()
    # A study knows its data by the absolute path, which the fixtures leave out.
    for path in folder.glob("study/runs/*/seed*.json"):
        path.write_text(path.read_text().replace('DATASETS.PATH": "', f'DATASETS.PATH": "{folder}/'))
    monkeypatch.chdir(folder)
    return folder


def assert_same_losses(folder, expected):
    found = [{name: value for name, value in line.items() if "loss" in name} for line in logged(folder)]
    assert found == [pytest.approx(line, rel=TOLERANCE, abs=TOLERANCE / 10) for line in expected]


def assert_same_detections(found, expected):
    assert found.names == expected["names"]
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(found.boxes, np.reshape(expected["boxes"], (-1, 4)), atol=0.01)


def test_every_name_of_the_manual_takes_the_arguments_shown():
    for name, shown in INTERFACE["names"].items():
        found = pkgutil.resolve_name(name)
        taken = inspect.signature(found).parameters if shown else {}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            assert [parameter for parameter in taken if parameter in shown] == shown, name


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = capsys.readouterr().out.replace("[", " ").replace("]", " ").split()
    assert set(INTERFACE["flags"][command]) <= set(offered)


def test_every_config_script_and_example_is_still_shipped():
    assert [name for name in INTERFACE["files"] if not (HERE.parents[1] / name).is_file()] == []


def test_every_key_is_still_known(stored):
    assert read_json(stored / "keys.json").keys() <= dict(flatten(default_config())).keys()


@pytest.mark.parametrize("name", ["config.yaml", "finished/config.yaml"])
def test_a_config_loads(stored, name):
    cfg = load_config(name)
    assert (cfg.MODEL.CONTINUITY.METHOD, cfg.SOLVER.BASE_LR, cfg.INPUT.TILING.MODE) == ("diff", 0.01, "off")


@pytest.mark.parametrize("weights", ["finished/model_best.pth", "model.onnx"])
def test_a_model_finds_what_it_found(stored, weights):
    expected, predictor = read_json(stored / "detections.json"), Predictor(weights)
    found = predictor("data/images/test/test_0001.png", 0.0)
    # A call also gives the defects beyond TEST.DETECTIONS_PER_IMAGE.
    nearest = np.abs(found.scores[:, None] - expected["scores"]).argmin(0)
    assert_same_detections(found[nearest], expected)
    assert predictor.threshold == read_json(stored / "finished/results.json")["val"]["confidence"]


@of_the_last_release
@pytest.mark.parametrize("weights", ["finished/model_best.pth", "calibrated.pth", "model.onnx", "bundle"])
def test_a_model_gives_the_verdicts_that_it_gave(stored, weights):
    verdicts, predictor = read_json(stored / "verdicts.json")[weights], Predictor(weights)
    assert {"pass", "fail"} <= {expected["outcome"] for expected in verdicts.values()}
    for name, expected in verdicts.items():
        verdict = predictor.judge(stored / "unsplit" / name)
        assert verdict.outcome == expected["outcome"], name
        assert_same_detections(verdict.defects, expected)


def test_a_finished_run_is_left_alone_reported_and_scored_alike(stored):
    results = read_json(stored / "finished/results.json")
    assert train(load_config("finished/config.yaml"), resume=True) == results
    assert f"{results['test']['AP50']:.1f}" in write_run_report(Path("finished")).read_text()
    again = evaluate("finished/model_best.pth", "again")
    for metric in ("AP", "AP50", "precision", "recall", "confidence"):
        assert again["test"][metric] == pytest.approx(results["test"][metric], abs=1e-3)


@of_the_last_release
def test_the_stopped_rate_of_a_finished_run_follows_from_its_tallies(stored):
    results = read_json(stored / "finished/results.json")
    verdicts = {"pass": 5, "review": 1, "fail": 1, "unreadable": 1}
    results["test"]["parts"]["good"] = {"images": 8, "distinct": 8, "verdicts": verdicts}
    (stored / "finished/results.json").write_text(json.dumps(results))
    before = contents(stored / "finished")
    page = write_run_report(Path("finished")).read_text()
    assert "Stopped rate on test: 37.5 % (95 % interval 8.5 to 75.5)" in page and "stopped 37.5 %" in page
    assert before.items() <= contents(stored / "finished").items()


@of_the_last_release
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("finished/splits.json", "train --config-file finished/config.yaml --resume"),
        ("study/runs/mc/seed0/run.json", "ablate --config-file study.yaml --report-only"),
        ("study/runs/mc/seed0.json", "ablate --config-file study.yaml --report-only"),
    ],
)
def test_a_newer_run_or_study_is_refused_in_one_line(stored, capsys, name, command):
    Path(name).write_text(json.dumps(read_json(stored / name) | {"format_version": 3}))
    assert main(command.split()) == 1
    assert capsys.readouterr().err == f"error: {name}: format 3 needs a newer contreg_d2\n"


def test_a_run_resumes_under_the_command_that_started_it(stored):
    overrides = ["DATASETS.PATH", "data", "OUTPUT_DIR", "finished"]
    assert train(load_config("config.yaml", overrides), resume=True)["test"]["AP50"] > 0


@pytest.mark.parametrize(
    ("release", "run", "config"),
    [
        *((each, "stopped", name) for each in RELEASES for name in ("smallest.yaml", "stopped/config.yaml")),
        (LAST, "stopped_teacher", "teacher.yaml"),
    ],
)
def test_a_stopped_run_goes_on_as_it_would_have(stored, run, config):
    train(load_config(config, ["DATASETS.PATH", "data", "OUTPUT_DIR", run]), resume=True)
    assert_same_losses(stored / run, read_json(stored / f"{run}_losses.json"))


@pytest.mark.parametrize(
    ("release", "flags"), [(FIRST, []), *((each, ["--report-only"]) for each in RELEASES)]
)
def test_a_study_keeps_its_runs(stored, flags):
    before = sorted(stored.glob("study/runs/*/seed*/results.json"))
    table = stored / "study/runs.csv"
    table.write_text(table.read_text().splitlines(keepends=True)[0])
    assert main(["ablate", "--config-file", "study.yaml", *flags]) == 0
    assert sorted(stored.glob("study/runs/*/seed*/results.json")) == before
    assert table.read_text().count("runs/") == len(before) >= 3


@of_the_last_release
def test_a_study_trains_only_its_last_run_and_on_the_split_of_the_others(stored):
    assert main(["ablate", "--config-file", "study.yaml"]) == 0
    [trained] = {path.parent for path in stored.glob("study/**/*.pth")}
    assert trained == stored / "study/runs/mc/seed1"
    own, others = (read_json(run / "splits.json")["splits"] for run in (trained, trained.with_name("seed0")))
    assert own == others
    assert {read_json(trained / name)["format_version"] for name in ("run.json", "splits.json")} == {2}
    assert_same_losses(trained, read_json(stored / "study_losses.json"))


@pytest.mark.parametrize("case", read_json(HERE / LAST / "losses.json"))
def test_the_same_seed_gives_the_same_losses(stored, case):
    released = read_json(stored / "losses.json")[case]
    Path("whole.yaml").write_text(json.dumps(read_json(stored / "keys.json") | released["keys"]))
    train(load_config("whole.yaml", ["OUTPUT_DIR", "run"]))
    assert_same_losses(stored / "run", released["losses"])
