"""What a plug-in registers, in runs and studies: data sets, a matcher and a criterion."""

import sys
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from contreg_d2 import plugins
from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.config.stored import portable_config
from contreg_d2.engine import evaluate
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.modeling import CRITERION_REGISTRY, MATCHER_REGISTRY, HungarianMatcher, SetCriterion
from contreg_d2.study.plan import Plan
from contreg_d2.study.spec import load_study
from tests.modeling.shipped import mixed_batch, small_config, small_model
from tests.study.studies import write_study
from tests.tiny import read_json, tiny_run

PLUGIN = """
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

for split in ("train", "val", "test"):
    register_coco_instances(f"line/{{split}}", {{}}, f"{data}/annotations/instances_{{split}}.json", "{data}")
"""
SETS = {"DATASETS.TRAIN": ["line/train"], "DATASETS.TEST": ["line/val", "line/test"]}


def forget_plugin():
    sys.modules.pop("line_data", None)
    for name in [name for name in DatasetCatalog if name.startswith("line/")]:
        DatasetCatalog.remove(name), MetadataCatalog.remove(name)


@pytest.fixture
def plugin(surfaces, tmp_path, monkeypatch):
    (tmp_path / "line_data.py").write_text(PLUGIN.format(data=surfaces.as_posix()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_named", [])
    plugins.load_plugins(["line_data"])
    yield
    forget_plugin()


def test_each_test_set_is_scored_by_itself(plugin, finished_run, tmp_path):
    weights, own = finished_run / "model_best.pth", read_json(finished_run / "results.json")
    data = ["DATASETS.PATH", "", "DATASETS.TRAIN", ["line/train"], "DATASETS.TEST"]
    results = evaluate(weights, "scores", [*data, ["line/val", "line/test", "line/val"]])
    assert list(results) == ["val", "test_line_val", "test"]
    assert results["test"]["AP50"] == own["test"]["AP50"] != own["val"]["AP50"]
    assert results["test_line_val"] == results["val"]
    assert read_json(tmp_path / "scores/test_line_val/coco_instances_results.json")
    with pytest.raises(UserError, match="names a set twice"):
        evaluate(weights, "scores", [*data, ["line/val", "line/test", "line/val", "line/val"]])


def test_no_image_of_a_further_test_set_is_trained_on(plugin, surfaces):
    sets = ["DATASETS.TRAIN", ["line/train"], "DATASETS.TEST", ["line/val", "line/val", "line/test"]]
    cfg = load_config("quick/baseline.yaml", [*sets, "DATASETS.UNLABELLED", surfaces / "images/test"])
    with pytest.raises(UserError, match="val or test has them too"):
        load_data(cfg, None, training=True)


def test_a_run_names_the_plugin_of_its_data_and_predicts_without_it(plugin, tmp_path, capsys):
    tiny_run("", "run", SETS | {"DATASETS.TEST": ["line/val", "line/test", "line/val"]})
    assert main(["evaluate", "--weights", "run/model_best.pth", "--output", "scores"]) == 0
    assert "test_line_val" in (tmp_path / "scores/report.html").read_text(encoding="utf-8")
    forget_plugin()
    assert Predictor("run/model_best.pth").categories
    again = ["train", "--config-file", "run/config.yaml", "--eval-only"]
    assert main(again) == 1
    assert "pass --plugin line_data" in capsys.readouterr().err
    assert main([*again, "--plugin", "line_data"]) == 0
    assert read_json(tmp_path / "run/eval/results.json") == read_json(tmp_path / "run/results.json")


def test_a_study_trains_on_registered_sets_and_notices_their_change(plugin, tmp_path, capsys):
    study = write_study(tmp_path, "", {"a": {"CONFIG": "quick/baseline.yaml", "SET": SETS}})

    def states():
        plan = Plan(load_study(study))
        return [job.state for job in plan.reported_jobs(plan.arms[0]).values()]

    assert main(["ablate", "--config-file", study]) == 0
    assert states() == ["finished"]
    fewer = DatasetCatalog.get("line/train")[1:]
    DatasetCatalog.remove("line/train"), DatasetCatalog.register("line/train", lambda: fewer)
    assert states() == ["to do"]
    forget_plugin()
    assert states() == ["finished"]  # enough for its report
    assert main(["ablate", "--config-file", study, "--dry-run", "SEEDS", "4"]) == 1
    assert "line/train is not registered" in capsys.readouterr().err


@MATCHER_REGISTRY.register()
class DearestMatcher(HungarianMatcher):
    def cost(self, *predictions_and_truth):
        return -super().cost(*predictions_and_truth)


@CRITERION_REGISTRY.register()
class ClassesOnly(SetCriterion):
    def __call__(self, *predictions_and_truth):
        return {"loss_ce": super().__call__(*predictions_and_truth)["loss_ce"]}


def test_the_config_chooses_the_matcher_its_costs_and_the_criterion():
    def losses(*keys):
        return small_model("detr", overrides=keys).train()(mixed_batch())

    usual, matcher = losses(), ["MODEL.DETR.MATCHER", "DearestMatcher"]
    assert losses(*matcher)["loss_bbox"] > usual["loss_bbox"]
    assert losses("MODEL.DETR.COST_WEIGHTS", [1, 0, 0])["loss_ce"] < usual["loss_ce"]
    assert losses("MODEL.DETR.CRITERION", "ClassesOnly") == {"loss_ce": usual["loss_ce"]}
    assert [__name__] == portable_config(small_config("detr", overrides=matcher)).PLUGINS
    with pytest.raises(UserError, match="MATCHER must be one of HungarianMatcher"):
        losses("MODEL.DETR.MATCHER", "Greedy")
