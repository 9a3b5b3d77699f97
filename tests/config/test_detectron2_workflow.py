"""Detectron2's own loader, builder, checkpointer, predictor and trainer, on this project's files."""

import json
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model

from contreg_d2.config import add_contreg_config, load_config
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from tests.modeling.shipped import CONFIGS, SMALL
from tests.tiny import tiny_run

ROOT = Path(__file__).parents[2]


def stock_config(path, *overrides):
    cfg = get_cfg()
    add_contreg_config(cfg)
    cfg.merge_from_file(str(path))
    cfg.merge_from_list(list(overrides))
    return cfg


def stock_predictor(run, *overrides):
    weights = str(run / "model_best.pth")
    return DefaultPredictor(stock_config(run / "config.yaml", "MODEL.WEIGHTS", weights, *overrides))


@pytest.fixture(scope="module")
def image(surfaces):
    """Of another size and shape than the model's, as BGR."""
    return cv2.resize(cv2.imread(surfaces / "images/test/test_0001.png"), (100, 77))


def test_every_shipped_config_merges_to_what_load_config_gives():
    paths = [path for path in CONFIGS.glob("*/*.yaml") if path.parent.name not in ("base", "studies")]
    assert len(paths) >= 57
    for path in paths:
        ours = load_config(path, ["OUTPUT_DIR", "run"])
        assert json.dumps(stock_config(path, "OUTPUT_DIR", "run")) == json.dumps(ours), path


def test_default_predictor_gives_our_detections(finished_run, image):
    ours = Predictor(finished_run / "model_best.pth")(image, threshold=0.0)
    theirs = stock_predictor(finished_run)(image)["instances"]
    assert len(ours) == len(theirs) > 0
    assert theirs.pred_classes.tolist() == ours.labels.tolist()
    np.testing.assert_allclose(theirs.scores, ours.scores, atol=1e-4)
    np.testing.assert_allclose(theirs.pred_boxes.tensor, ours.boxes, atol=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["INPUT.TILING.MODE", "on"], "in tiles"),
        (["INPUT.INTENSITY_RANGE", [0.0, 4095.0]], "deeper than 8 bits"),
        (["MODEL.CONTINUITY.DETECTOR", "MambaYolo"], "of another detector"),
    ],
)
def test_what_default_predictor_cannot_do_is_refused(finished_run, image, overrides, message):
    with pytest.raises(UserError, match=message):
        stock_predictor(finished_run, *overrides)(image)


def test_a_shipped_config_that_leaves_the_classes_to_the_data_is_refused():
    with pytest.raises(UserError, match="NUM_CLASSES is not set"):
        build_model(stock_config(CONFIGS / "retinanet/r50_mc.yaml", "MODEL.DEVICE", "cpu"))


@pytest.mark.parametrize("family", ["retinanet/r50", "fast_detr/r18"])
def test_a_runs_config_builds_loads_and_trains(surfaces, tmp_path, family):
    small = {key: value for key, value in SMALL.items() if key != "MODEL.NUM_CLASSES"}
    automatic = {"MODEL.DEVICE": "auto", "SOLVER.MAX_ITER": 0, "SOLVER.MIN_ITER": 0, "SOLVER.EPOCHS": 0.5}
    tiny_run(surfaces, tmp_path / "run", small | automatic, f"{family}_diff.yaml")
    name = f"stock_{family}"
    register_coco_instances(name, {}, surfaces / "annotations/instances_train.json", surfaces)
    cfg = stock_config(tmp_path / "run/config.yaml", "DATASETS.TRAIN", (name,), "OUTPUT_DIR", str(tmp_path))

    model = build_model(cfg)
    DetectionCheckpointer(model).load(str(tmp_path / "run/model_best.pth"))
    stored = torch.load(tmp_path / "run/model_best.pth")["model"]
    torch.testing.assert_close(model.detector.state_dict(), stored, rtol=0, atol=0)

    trainer = DefaultTrainer(cfg)
    trainer.train()
    assert trainer.iter == 2
    assert trainer.storage.latest()["loss_continuity_first"][0] > 0


def test_a_runs_config_comes_back_with_its_automatic_keys(finished_run, surfaces, tmp_path):
    text = (finished_run / "config.yaml").read_text()
    cfg = load_config(finished_run / "config.yaml")
    assert "MIN_SIZE_TEST: 0" in text
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.DATALOADER.NUM_WORKERS, cfg.DERIVED) == (800, -1, [])
    (tmp_path / "edited.yaml").write_text(text.replace("NUM_WORKERS: 0", "NUM_WORKERS: 3"))
    assert load_config(tmp_path / "edited.yaml").DATALOADER.NUM_WORKERS == 3

    merged = stock_config(
        finished_run / "config.yaml", "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", str(tmp_path / "run")
    )
    assert "AP" in train(merged)["test"]


def test_the_example_trains_and_scores(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/with_default_trainer.py"))
    example["main"](tmp_path, ["SOLVER.MAX_ITER", "3"])
    last = json.loads((tmp_path / "metrics.json").read_text().splitlines()[-1])
    assert "bbox/AP50" in last
    assert len(DatasetCatalog.get("surface_val")) == 30
