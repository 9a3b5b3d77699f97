"""Writes 2ae794a/ with the released code. In an empty folder, with a checkout of 2ae794a on PYTHONPATH:

python write_2ae794a.py
"""

import argparse
import importlib
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from contreg_d2.config.values import flatten

import contreg_d2
from contreg_d2.commands import COMMANDS, main
from contreg_d2.config import load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.engine import train
from contreg_d2.inference import Predictor
from tests.tiny import StopAt, logged, pairs, read_json

EARLIER, RELEASE = Path(__file__).with_name("6a64689"), Path(contreg_d2.__file__).parents[1]
TEACHER = """\
_BASE_: [config.yaml, base/teacher.yaml]
MODEL: {WEIGHTS: finished/model_best.pth}
DATASETS: {TRAIN_FRACTION: 0.5, REST_UNLABELLED: true}
TEACHER: {SURVEYS: [0.3]}
SOLVER: {MAX_ITER: 6, IMS_PER_BATCH: 2, BASE_LR: 0.001}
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


def write(name, content):
    Path(name).write_text(json.dumps(content))


def run(config, folder, **options):
    return train(load_config(config, ["DATASETS.PATH", "data", "OUTPUT_DIR", folder]), **options)


def command(line):
    assert main(line.split()) == 0, line


def logged_losses(folder):
    return [{name: value for name, value in line.items() if "loss" in name} for line in logged(Path(folder))]


def described(found):
    return {"boxes": found.boxes.tolist(), "scores": found.scores.tolist(), "names": found.names}


def write_inputs():
    """The inputs of the earlier release, and its images again in a folder without splits."""
    shutil.copytree(EARLIER / "data", "data")
    for name in ("config.yaml", "smallest.yaml", "study.yaml"):
        Path(name).write_text((EARLIER / name).read_text().replace("PATH: data", "PATH: unsplit"))
    Path("teacher.yaml").write_text(TEACHER)
    Path("unsplit").mkdir()
    images, annotations = [], []
    for path in sorted(Path("data/annotations").iterdir()):
        coco, first = read_json(path), len(images)
        for image in coco["images"]:
            number = first + image["id"]
            shutil.copy(Path("data", image["file_name"]), f"unsplit/{number}.png")
            images.append(image | {"id": number, "file_name": f"{number}.png"})
        for box in coco["annotations"]:
            annotations.append(box | {"id": len(annotations) + 1, "image_id": first + box["image_id"]})
    write("unsplit/annotations.json", coco | {"images": images, "annotations": annotations})


def write_models():
    run("config.yaml", "finished")
    command("calibrate --weights finished/model_best.pth --output calibrated.pth TEST.RULE.ESCAPE_RATE 0.7")
    command("export --weights finished/model_best.pth --output model.onnx")
    command("export --weights calibrated.pth --bundle bundle")
    shutil.rmtree("bundle/contreg_d2")  # the release's own source, which today's code does not read
    image, predictor = "data/images/test/test_0001.png", Predictor("finished/model_best.pth")
    [(_, found)] = predictor.pipeline.detect(predictor.model, [(None, predictor.read(image))])
    write("detections.json", described(found))
    verdicts = {}
    for weights in ("finished/model_best.pth", "calibrated.pth", "model.onnx", "bundle"):
        predictor = Predictor(weights)
        judged = {path.name: predictor.judge(path) for path in sorted(Path("unsplit").glob("*.png"))}
        verdicts[weights] = {
            name: {"outcome": v.outcome} | described(v.defects) for name, v in judged.items()
        }
    write("verdicts.json", verdicts)


def write_stopped(config, folder):
    with suppress(KeyboardInterrupt):
        run(config, folder, hooks=[StopAt(3)])
    shutil.copytree(folder, "resumed")
    run(config, "resumed", resume=True)
    write(f"{folder}_losses.json", logged_losses("resumed"))
    shutil.rmtree("resumed")


def write_losses():
    """Each config as its differences from the defaults, so that later recipes do not change the test."""
    defaults, cases = dict(flatten(default_config())), {}
    for detector in ("detr/r50", "fast_detr/r18", "dense/r18", "yolo11/n"):
        for arm in ("mc", "diff"):
            cfg = load_config(f"{detector}_{arm}.yaml", pairs(SHORT))
            keys = {key: value for key, value in flatten(cfg) if value != defaults[key]}
            cfg.OUTPUT_DIR = "scratch"
            train(cfg)
            cases[f"{detector}_{arm}"] = {"keys": keys, "losses": logged_losses("scratch")}
            shutil.rmtree("scratch")
    write("losses.json", cases)
    write("keys.json", defaults)


def write_interface():
    """The names that the manual shows, each with the parameters shown; the flags, configs and scripts."""
    names, flags = {}, {}
    pages = [RELEASE / "README.md", *RELEASE.glob("docs/*.md"), *RELEASE.glob("examples/**/*.py")]
    for page in sorted(pages):
        for module, imported in re.findall(r"from (contreg_d2\S*) import (.*)", page.read_text()):
            names |= {f"{module}.{name}": [] for name in imported.split(", ")}
    reference = (RELEASE / "docs/api.md").read_text()
    for module, table in re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", reference, re.M | re.S):
        first_column = "".join(re.findall(r"^\|(.*?)\|", table, re.M))
        for name, shown in re.findall(r"`@?(\w+)(.*?)`", first_column):
            names[f"{module}.{name}"] = re.findall(r"(?:\(|, )(\w+)", shown)
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"contreg_d2.commands.{name}").add_arguments(parser)
        flags[name] = sorted(set(re.findall(r"--[\w-]+", parser.format_usage())))
    paths = [*RELEASE.glob("configs/**/*.yaml"), *RELEASE.glob("tools/*.py"), *RELEASE.glob("examples/*.py")]
    files = sorted(str(path.relative_to(RELEASE)) for path in paths)
    write("interface.json", {"names": names, "flags": flags, "files": files})


def write_study():
    """Its last run is still to do."""
    command("ablate --config-file study.yaml")
    write("study_losses.json", logged_losses("study/runs/mc/seed1"))
    for pattern in ("study/runs/mc/seed1*", "study/**/*.pth", "study/tables.*", "study/summary.csv"):
        remove(pattern)


def remove(pattern):
    for path in list(Path().glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    write_inputs()
    write_interface()
    # Runs store their data's absolute path, which would mean nothing elsewhere.
    with patch("contreg_d2.config.resolve.Path", type("Relative", (Path,), {"resolve": lambda path: path})):
        write_models()
        write_stopped("smallest.yaml", "stopped")
        write_stopped("teacher.yaml", "stopped_teacher")
    write_losses()
    write_study()
    for pattern in ("**/tensorboard", "**/*.html", "**/*.svg", "**/*lock", "**/*.log", "*/model_final.pth"):
        remove(pattern)
    for path in [*Path().rglob("*.json"), *Path().rglob("*.yaml"), *Path().rglob("log.txt")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
