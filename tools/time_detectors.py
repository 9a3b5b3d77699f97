#!/usr/bin/env python
"""Print each detector's parameters and CPU time on one thread, as a Markdown table. Nothing is downloaded.

example:
  python tools/time_detectors.py dense/r18_baseline.yaml yolo11/n_baseline.yaml --size 320
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from contreg_d2.config import load_config
from contreg_d2.errors import exit_status
from contreg_d2.modeling import build_model

CLASSES = 6
QUERIES = 100  # for the configs that would take the number from the data


def least_milliseconds(work: Callable[[], object], repeats: int) -> float:
    """In CPU time of this process, which other programs disturb less than the clock."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def measure(config: str, size: int, repeats: int) -> str:
    cfg = load_config(config, ["MODEL.DEVICE", "cpu", "MODEL.NUM_CLASSES", CLASSES, "INPUT.SIZE", size])
    cfg.MODEL.DETR.NUM_QUERIES = cfg.MODEL.DETR.NUM_QUERIES or QUERIES
    torch.manual_seed(0)
    model = build_model(cfg, pretrained=False)
    boxes = Boxes(size * torch.tensor([[0.2, 0.3, 0.6, 0.7]]))
    target = Instances((size, size), gt_boxes=boxes, gt_classes=torch.tensor([0]))
    images = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    batch = [{"image": image, "instances": target} for image in images]
    with torch.no_grad():
        model.eval()
        prediction = least_milliseconds(lambda: model(batch[:1]), repeats)
    with EventStorage():
        model.train()
        step = least_milliseconds(lambda: torch.autograd.backward([*model(batch).values()]), repeats)
    millions = sum(parameter.numel() for parameter in model.detector.parameters()) / 1e6
    return f"| {config} | {millions:.1f} | {prediction:.0f} | {step / len(batch):.0f} |"


def main() -> None:
    folder = Path(__file__).parents[1] / "configs"
    shipped = [path.relative_to(folder).as_posix() for path in sorted(folder.glob("*/*_baseline.yaml"))]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("configs", nargs="*", default=shipped, help="default: every shipped baseline")
    parser.add_argument("--size", type=int, default=160, help="the side of the input in pixels (default 160)")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts (default 3)")
    args = parser.parse_args()
    if min(args.size, args.repeats) < 1:
        parser.error("--size and --repeats must be above 0")
    torch.set_num_threads(1)
    print("| Config | Parameters (M) | Predict (ms an image) | Train (ms an image) |\n|---|---|---|---|")
    for config in args.configs:
        print(measure(config, args.size, args.repeats), flush=True)


if __name__ == "__main__":
    sys.exit(exit_status(main))
