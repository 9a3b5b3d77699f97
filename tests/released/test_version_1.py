"""What commit 6a64689 released still works: its names, and the files that write_fixtures.py had it write."""

import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.config.values import apply_overrides, flatten
from contreg_d2.engine import evaluate, train
from contreg_d2.inference import Predictor
from contreg_d2.report import write_run_report
from tests.tiny import logged, read_json

FIXTURES = Path(__file__).with_name("version_1")
# Processors round differently. On the one that wrote the files, 0 holds.
TOLERANCE = float(os.environ.get("RELEASED_TOLERANCE", 0.02))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES, tmp_path / "stored").resolve()
    # A study knows its data by the absolute path, which the fixtures leave out.
    for path in folder.glob("study/runs/*/seed*.json"):
        path.write_text(path.read_text().replace('PATH": "data"', f'PATH": "{folder / "data"}"'))
    monkeypatch.chdir(folder)
    return folder


def assert_same_losses(folder, expected):
    found = [{name: value for name, value in line.items() if "loss" in name} for line in logged(folder)]
    assert found == [pytest.approx(line, rel=TOLERANCE, abs=TOLERANCE / 10) for line in expected]


def test_every_module_and_name_imports_from_where_it_was():
    names = read_json(FIXTURES / "names.json")
    modules = {module: importlib.import_module(module) for module in names}
    assert [f"{m}.{name}" for m in names for name in names[m] if not hasattr(modules[m], name)] == []


def test_an_old_path_is_the_new_module_itself():
    import contreg_d2.data.synthetic
    from contreg_d2.modeling.dense import model

    from contreg_d2.data.dataset import synthetic
    from contreg_d2.modeling.detectors.dense import DenseDetector

    assert contreg_d2.data.synthetic is synthetic
    assert model.DenseDetector is DenseDetector
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("contreg_d2.modeling.dense.absent")


def test_every_key_keeps_its_default():
    today = json.loads(json.dumps(dict(flatten(default_config()))))
    released = read_json(FIXTURES / "keys.json")
    assert {key: today.get(key, "gone") for key in released} == released


@pytest.mark.parametrize("name", ["config.yaml", "finished/config.yaml"])
def test_a_config_loads(stored, name):
    cfg = load_config(name)
    assert (cfg.MODEL.CONTINUITY.METHOD, cfg.SOLVER.BASE_LR, cfg.INPUT.TILING.MODE) == ("diff", 0.01, "off")


@pytest.mark.parametrize("weights", ["finished/model_best.pth", "model.onnx"])
def test_a_model_finds_what_it_found(stored, weights):
    expected, predictor = read_json(stored / "detections.json"), Predictor(weights)
    image = "data/images/test/test_0001.png"
    [(_, found)] = predictor.pipeline.detect(predictor.model, [(None, predictor.read(image))])
    # A call also gives the defects beyond TEST.DETECTIONS_PER_IMAGE, which the release dropped.
    assert set(found.scores) <= set(predictor(image, 0.0).scores)
    assert found.names == expected["names"] != []
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.01)
    assert predictor.threshold == read_json(stored / "finished/results.json")["val"]["confidence"]


def test_a_finished_run_is_left_alone_reported_and_scored_alike(stored):
    results = read_json(stored / "finished/results.json")
    assert train(load_config("finished/config.yaml"), resume=True) == results
    assert f"{results['test']['AP50']:.1f}" in write_run_report(Path("finished")).read_text()
    again = evaluate("finished/model_best.pth", "again")
    for metric in ("AP", "AP50", "precision", "recall", "confidence"):
        assert again["test"][metric] == pytest.approx(results["test"][metric], abs=1e-3)


def test_a_run_resumes_under_the_command_that_started_it(stored):
    overrides = ["DATASETS.PATH", "data", "OUTPUT_DIR", "finished"]
    assert train(load_config("config.yaml", overrides), resume=True)["test"]["AP50"] > 0


@pytest.mark.parametrize("config", ["smallest.yaml", "stopped/config.yaml"])
def test_a_stopped_run_goes_on_as_it_would_have(stored, config):
    train(load_config(config, ["DATASETS.PATH", "data", "OUTPUT_DIR", "stopped"]), resume=True)
    assert_same_losses(stored / "stopped", read_json(stored / "resumed_losses.json"))


@pytest.mark.parametrize("flags", [["--report-only"], []])
def test_a_study_keeps_its_runs(stored, flags):
    before = sorted(stored.glob("study/runs/*/seed*/results.json"))
    (stored / "study/runs.csv").unlink()
    assert main(["ablate", "--config-file", "study.yaml", *flags]) == 0
    assert sorted(stored.glob("study/runs/*/seed*/results.json")) == before
    assert (stored / "study/runs.csv").read_text().count("runs/") == len(before) == 4


@pytest.mark.parametrize("case", read_json(FIXTURES / "losses.json"))
def test_the_same_seed_gives_the_same_losses(stored, case):
    released, cfg = read_json(stored / "losses.json")[case], default_config()
    apply_overrides(cfg, [part for pair in released["keys"].items() for part in pair])
    cfg.OUTPUT_DIR, cfg.MODEL.TIMM.VERSION = "run", 1
    train(cfg)
    assert_same_losses(stored / "run", released["losses"])
