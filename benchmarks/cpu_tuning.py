"""What each part of MODEL.CPU_TUNING saves: the CPU time of a forward and backward pass, in turns.

python -m benchmarks.cpu_tuning
"""

import copy
import time

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from contreg_d2.config import load_config
from contreg_d2.modeling import build_model
from contreg_d2.modeling.ops.cpu_tuning import speed_up_convolutions, tune_for_cpu

_SIZE, _BATCH, _ROUNDS = 160, 8, 9
_CONFIGS = {"detr/r50_paper_baseline.yaml": ["MODEL.DETR.NUM_QUERIES", 100], "dense/r18_baseline.yaml": []}


def measure(config: str, precision: torch.dtype) -> None:
    overrides = [
        "MODEL.DEVICE",
        "cpu",
        "MODEL.NUM_CLASSES",
        6,
        "INPUT.SIZE",
        _SIZE,
        "MODEL.CPU_TUNING",
        False,
    ]
    plain = build_model(load_config(config, overrides + _CONFIGS[config]), pretrained=False).detector
    models = {"plain": plain, "convolutions": copy.deepcopy(plain), "and dropout": copy.deepcopy(plain)}
    speed_up_convolutions(models["convolutions"].get_submodule("backbone"))
    tune_for_cpu(models["and dropout"])
    target = Instances(
        (_SIZE, _SIZE), gt_boxes=Boxes(torch.tensor([[20, 30, 90, 100]])), gt_classes=torch.tensor([0])
    )
    batch = [{"image": image, "instances": target} for image in torch.randint(256, (_BATCH, 3, _SIZE, _SIZE))]
    seconds = np.zeros((_ROUNDS + 1, len(models)))
    for row in seconds:
        for column, model in enumerate(models.values()):
            model.train().zero_grad()
            start = time.process_time()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
                losses = model(batch)
            torch.autograd.backward([*losses.values()])
            row[column] = time.process_time() - start
    for name, own in zip(models, seconds[1:].T, strict=True):  # the first round warms up
        median, low, high = np.percentile(seconds[1:, 0] / own, [50, 25, 75])
        speedup = f"{median:.2f} ({low:.2f} to {high:.2f})"
        print(f"{config}, {precision}, {name}: {np.median(own):.2f} s, speed-up {speedup}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in _CONFIGS:
        for precision in (torch.float32, torch.bfloat16):
            measure(name, precision)
