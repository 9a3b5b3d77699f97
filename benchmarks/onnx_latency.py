"""ONNX prediction on generated 640 px images with 30 px defects: our default recipe against YOLO11n.

Ours takes the scale, levels and window that it chooses for such data. YOLO11n sees the whole image at 640 px,
once through this project's runtime and once through Ultralytics'. They take turns, from pixels to boxes.
Untrained networks have next to nothing to suppress; --weights times a trained model of ours in their place.

example:
  OMP_NUM_THREADS=2 python -m benchmarks.onnx_latency
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tabulate import tabulate

from contreg_d2.config import load_config
from contreg_d2.config.resolve import resolve
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.data.records import Dataset
from contreg_d2.inference.export import export
from contreg_d2.modeling import build_model
from contreg_d2.runs.checkpoint import Checkpoint, save_checkpoint
from contreg_d2.runtime import Inspector
from contreg_d2.runtime.imaging.images import read_image

from .peers import offline_yolo

_SIDE, _ROUNDS = 640, 3
_SETTLING_SECONDS = 0.1  # the idle threads of the last contestant spin for a while


def untrained(config: str, overrides: list[Any], dataset: Dataset, path: Path) -> Path:
    """A checkpoint of a shipped config, resolved against the data."""
    cfg = resolve(load_config(config, ["MODEL.DEVICE", "cpu", *overrides]), dataset)
    weights = build_model(cfg, pretrained=False).detector.state_dict()
    save_checkpoint(Checkpoint(cfg, dataset.categories, weights, threshold=0.25), path)
    return path


def through_runtime(weights: Path, scratch: Path) -> Callable[[np.ndarray], object]:
    """`Inspector.judge` of the checkpoint's ONNX file, frame check included."""
    (scratch / f"{weights.stem}.onnx").unlink(missing_ok=True)  # two runs may name their weights alike
    export(weights, scratch / f"{weights.stem}.onnx")
    inspector = Inspector(scratch / f"{weights.stem}.onnx")
    windows, zoom = inspector.pipeline.windows(_SIDE, _SIDE), inspector.pipeline.zoom(_SIDE, _SIDE)
    print(f"{weights.stem}: {len(windows)} window(s) at scale {zoom:g}")
    return inspector.judge


def through_ultralytics(scratch: Path) -> Callable[[np.ndarray], object]:
    """`YOLO.predict` of Ultralytics' own export."""
    model = offline_yolo("yolo11n.yaml", scratch)
    model.save(scratch / "peer.pt")
    exported = offline_yolo(str(scratch / "peer.pt"), scratch).export(format="onnx", simplify=False)
    return partial(offline_yolo(exported, scratch).predict, imgsz=_SIDE, device="cpu", verbose=False)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", type=Path, help="a checkpoint that was trained on such images")
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_surface_dataset(scratch / "data", (40, 4, 20), _SIDE, defect_sides=(29, 46))
        dataset = load_dataset(scratch / "data")
        ours = args.weights or untrained("dense/r18_baseline.yaml", [], dataset, scratch / "dense.pth")
        whole = ["INPUT.SIZE", _SIDE, "INPUT.TILING.MODE", "off"]
        yolo = untrained("yolo11/n_baseline.yaml", whole, dataset, scratch / "yolo11n.pth")
        contestants = {
            "dense/r18": through_runtime(ours, scratch),
            "YOLO11n, our runtime": through_runtime(yolo, scratch),
            "YOLO11n, Ultralytics": through_ultralytics(scratch),
        }
        images = [read_image(record.path).repeat(3, 2) for record in dataset.splits["test"]]
        seconds = np.zeros((len(contestants), _ROUNDS * len(images)))
        for index, pixels in enumerate(images * _ROUNDS):
            for own, predict in zip(seconds, contestants.values(), strict=True):
                time.sleep(_SETTLING_SECONDS)
                started = time.perf_counter()
                predict(pixels)
                own[index] = time.perf_counter() - started
    rows = [
        [name, 1000 * np.median(own), *np.percentile(seconds[0] / own, [50, 25, 75])]
        for name, own in zip(contestants, seconds, strict=True)
    ]
    print(tabulate(rows, ["", "ms", "dense/r18 takes × this", "quartile", "quartile"], "github", ".2f"))


if __name__ == "__main__":
    main()
