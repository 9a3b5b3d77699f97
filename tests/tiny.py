"""Real training runs that take a second or two."""

import json
import signal
import subprocess
import sys
import time

import psutil
import torch
from detectron2.engine import HookBase

from contreg_d2.config import load_config
from contreg_d2.engine import train
from contreg_d2.runs.checkpoint import load_checkpoint

CONFIG = "dense/r18_mc.yaml"
TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.DENSE.WIDTH": 16,
    "MODEL.CONTINUITY.DIM": 8,
    "MODEL.SURFACE.ENABLED": False,
    "INPUT.SIZE": 64,
    "INPUT.AUGMENT.CLOSE_SCALE": 0.0,
    "SOLVER.AMP.ENABLED": False,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 2,
    "TEST.DETECTIONS_PER_IMAGE": 20,
}


def pairs(settings):
    return [str(part) for pair in settings.items() for part in pair]


def tiny_overrides(data, folder, changes=None):
    return pairs({**TINY, "DATASETS.PATH": data, "OUTPUT_DIR": folder, **(changes or {})})


def tiny_run(data, folder, changes=None, config=CONFIG, resume=False, hooks=()):
    return train(load_config(config, tiny_overrides(data, folder, changes)), resume=resume, hooks=hooks)


class StopAt(HookBase):
    """Presses Ctrl-C during the step that brings the run to `done` steps."""

    def __init__(self, done):
        self.done = done

    def before_step(self):
        if self.trainer.done + 1 == self.done:
            signal.raise_signal(signal.SIGINT)


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "contreg_d2", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def stop_when(process, pattern, folder, number, children=False):
    """Send a signal as soon as a file appears, and return all that the process printed."""
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)
    for each in [*(psutil.Process(process.pid).children(recursive=True) if children else ()), process]:
        each.send_signal(number)
    return process.communicate()[0]


def final_weights(folder):
    checkpoint = load_checkpoint(folder / "model_final.pth")
    return checkpoint.detector | checkpoint.regularizer


def same_tensors(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def read_json(path):
    return json.loads(path.read_bytes())


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]
