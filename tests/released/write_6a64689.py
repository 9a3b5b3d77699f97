"""Writes 6a64689/ with the released code. In an empty folder, with a checkout of 6a64689 on PYTHONPATH:

python write_6a64689.py
"""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from contreg_d2.data.synthetic import write_surface_dataset

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.config.loading import flatten
from contreg_d2.engine import train
from contreg_d2.engine.hooks import ProgressBar
from contreg_d2.inference import Predictor

CONFIG = """\
_BASE_: [dense/r18_baseline.yaml, base/diff.yaml]
MODEL:
  BACKBONE: {NAME: build_resnet_backbone, FREEZE_AT: 0}
  RESNETS: {NORM: BN, STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 8, WIDTH_PER_GROUP: 4, OUT_FEATURES: [res3]}
  DENSE: {WIDTH: 8}
  CONTINUITY: {SOURCES: [p3], DIM: 4, WEIGHT: 1}
INPUT:
  SIZE: 64
  TILING: {MODE: off}
SOLVER: {MAX_ITER: 150, BASE_LR: 1e-2, BACKBONE_LR_FACTOR: 1, AMP: {ENABLED: false}}
TEST: {DETECTIONS_PER_IMAGE: 5, EVAL_PERIOD: 150}
"""
SMALLEST = """\
MODEL:
  BACKBONE: {FREEZE_AT: 0}
  RESNETS: {NORM: BN, STEM_OUT_CHANNELS: 4, RES2_OUT_CHANNELS: 4, WIDTH_PER_GROUP: 2, OUT_FEATURES: [res2]}
  DETR: {IN_FEATURES: [res2], NUM_QUERIES: 0, HIDDEN_DIM: 8, NUM_HEADS: 2, FEEDFORWARD_DIM: 8,
         ENCODER_LAYERS: 1, DECODER_LAYERS: 1}
  CONTINUITY: {METHOD: mc, SOURCES: [res2], DIM: 4}
INPUT: {SIZE: 64}
SOLVER: {MAX_ITER: 6, IMS_PER_BATCH: 2, BASE_LR: 0.001, EMA_DECAY: 0.9, AMP: {ENABLED: false}}
TEST: {DETECTIONS_PER_IMAGE: 3}
"""
STUDY = """\
SEEDS: [0, 1]
CONFIG: smallest.yaml
SET: {DATASETS.PATH: data}
OUTPUT_DIR: study
ARMS:
  baseline: {SET: {MODEL.CONTINUITY.METHOD: none}}
  mc: {}
"""
SHORT = {
    "DATASETS.PATH": "data",
    "MODEL.WEIGHTS": "",
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.DETR.ENCODER_LAYERS": 1,
    "MODEL.DETR.DECODER_LAYERS": 2,
    "INPUT.SIZE": 64,
    "SOLVER.AMP.ENABLED": False,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 3,
    "TEST.EVAL_PERIOD": 3,
}


def run(config, folder):
    return train(load_config(config, ["DATASETS.PATH", "data", "OUTPUT_DIR", folder]))


def logged_losses(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.json").read_text().splitlines()]
    return [{name: value for name, value in line.items() if "loss" in name} for line in lines]


def write_runs():
    run("config.yaml", "finished")
    main(["export", "--weights", "finished/model_best.pth", "--output", "model.onnx"])
    found = Predictor("finished/model_best.pth")("data/images/test/test_0001.png", 0.0)
    detections = {"boxes": found.boxes.tolist(), "scores": found.scores.tolist(), "names": found.names}
    Path("detections.json").write_text(json.dumps(detections))

    def stop_at_three(hook):
        if hook.trainer.done == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with patch.object(ProgressBar, "after_step", stop_at_three), suppress(KeyboardInterrupt):
        run("smallest.yaml", "stopped")
    shutil.copytree("stopped", "resumed")
    train(load_config("smallest.yaml", ["DATASETS.PATH", "data", "OUTPUT_DIR", "resumed"]), resume=True)
    Path("stopped_losses.json").write_text(json.dumps(logged_losses("resumed")))
    shutil.rmtree("resumed")


def write_losses():
    """Each config as its differences from the defaults, so that later recipes do not change the test."""
    defaults, cases = dict(flatten(default_config())), {}
    for detector in ("detr/r50", "fast_detr/r18", "dense/r18", "yolo11/n"):
        for arm in ("mc", "diff"):
            cfg = load_config(f"{detector}_{arm}.yaml", [part for pair in SHORT.items() for part in pair])
            keys = {key: value for key, value in flatten(cfg) if value != defaults[key]}
            cfg.OUTPUT_DIR = "scratch"
            train(cfg)
            cases[f"{detector}_{arm}"] = {"keys": keys, "losses": logged_losses("scratch")}
            shutil.rmtree("scratch")
    Path("losses.json").write_text(json.dumps(cases))
    Path("keys.json").write_text(json.dumps(defaults))


if __name__ == "__main__":
    for name, text in {"config.yaml": CONFIG, "smallest.yaml": SMALLEST, "study.yaml": STUDY}.items():
        Path(name).write_text(text)
    write_surface_dataset(Path("data"), counts=(12, 4, 4), size=64)
    # Runs store their data's absolute path, which would mean nothing elsewhere.
    with patch("contreg_d2.engine.data.Path.resolve", lambda path: path):
        write_runs()
    write_losses()
    main(["ablate", "--config-file", "study.yaml"])
    for pattern in ("**/tensorboard", "**/*.html", "**/*.svg", "**/*lock", "**/*.log", "study/**/*.pth"):
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in [*Path("study").rglob("*.json"), *Path("study").rglob("*.yaml"), *Path().rglob("log.txt")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
