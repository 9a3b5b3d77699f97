"""From an image file to the result: each export of a recipe against each of Ultralytics' YOLO11n.

Ours takes the scale, levels and window that it chooses for the data, and YOLO11n sees the image whole at that
scale. They take turns, on the test images of the commonest size. Without --data or --weights, the images are
generated, with defects of 29 to 46 px. Untrained networks time the same, but have nothing to suppress.
Only a checkpoint can bring a surface model.
YOLO11n's INT8 export needs nncf. It uses every core, so limit both sides with taskset and OMP_NUM_THREADS.

examples:
  python -m benchmarks.onnx_latency --data NEU-DET
  python -m benchmarks.onnx_latency --weights output/bsdata/model_best.pth
  python -m benchmarks.onnx_latency --side 4480 --images 2
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate

from contreg_d2.config import load_config
from contreg_d2.config.resolve import resolve
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.inference.export import export
from contreg_d2.modeling import build_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from contreg_d2.runtime import Inspector
from contreg_d2.runtime.backends import BACKENDS, import_extra
from contreg_d2.scoring.labelled import config_for, load_splits
from contreg_d2.scoring.quantising import Trials

from .peers import offline_yolo, write_yolo_folder

_SIDE, _ROUNDS = 640, 3
_SETTLING_SECONDS = 0.1  # the idle threads of the last contestant spin for a while
Contestants = dict[str, Callable[[Path], Any]]


def untrained(recipe: str, data: Path, overrides: list[str], path: Path) -> Path:
    """A checkpoint of the recipe, resolved against the data."""
    cfg = load_config(recipe, ["MODEL.DEVICE", "cpu", "DATASETS.PATH", str(data), *overrides])
    dataset = load_splits(cfg, cfg, path)
    cfg = resolve(cfg, dataset)
    weights = build_model(cfg, pretrained=False).detector.state_dict()
    for tensor in weights.values():
        if tensor.ndim == 1 and tensor.is_floating_point():  # export would merge equal ones, and hinder INT8
            tensor += 0.1 * torch.rand_like(tensor)
    save_checkpoint(Checkpoint(cfg, dataset.categories, weights, threshold=0.25), path)
    return path


def enlarged(record: ImageRecord, side: int, folder: Path) -> ImageRecord:
    """The image, mirrored on to a square JPEG of this side."""
    pixels = np.pad(np.asarray(Image.open(record.path)), (0, side - record.width), "symmetric")
    Image.fromarray(pixels).save(path := folder / f"{record.id}.jpg", quality=90)
    return replace(record, path=path, width=side, height=side)


def ours(weights: Path, scratch: Path) -> dict[str, Inspector]:
    """The checkpoint on each back end that runs here."""
    export(weights, scratch / "float.onnx")
    trials, inspectors = Trials(scratch / "float.onnx", weights, None, 0, scratch), {}
    for backend in BACKENDS:
        with suppress(UserError):
            inspectors[f"Ours, {backend}"] = trials.inspector(backend)
    return inspectors


def theirs(records: list[ImageRecord], names: list[str], scale: float, scratch: Path) -> Contestants:
    """`YOLO.predict` of Ultralytics' own exports."""
    import_extra("openvino")  # which turns its telemetry off, and nncf's
    model = offline_yolo("yolo11n.yaml", scratch)
    model.model = type(model.model)("yolo11n.yaml", nc=len(names), verbose=False)
    model.model.args = {}
    model.save(scratch / "peer.pt")
    size = [32 * math.ceil(side * scale / 32) for side in (records[0].height, records[0].width)]
    print(f"YOLO11n sees {size[1]} × {size[0]} px")
    exports: dict[str, dict[str, Any]] = {
        "onnxruntime": {"format": "onnx", "simplify": False},
        "OpenVINO": {"format": "openvino"},
    }
    if find_spec("nncf"):
        data = write_yolo_folder(dict.fromkeys(("train", "val"), records[:2]), names, scratch / "yolo")
        exports["OpenVINO in INT8"] = {"format": "openvino", "quantize": 8, "data": str(data)}
    contestants: Contestants = {}
    for name, settings in exports.items():
        exported = offline_yolo(str(scratch / "peer.pt"), scratch).export(imgsz=size, **settings)
        predict = offline_yolo(exported, scratch).predict
        contestants[f"YOLO11n, {name}"] = partial(predict, imgsz=size, device="cpu", verbose=False)
    return contestants


def race(contestants: Contestants, paths: list[Path]) -> np.ndarray:
    """For each contestant, the median milliseconds on the clock and on the processor."""
    seconds = np.zeros((len(contestants), 1 + _ROUNDS * len(paths), 2))
    for index, path in enumerate([paths[0], *paths * _ROUNDS]):
        for own, predict in zip(seconds, contestants.values(), strict=True):
            time.sleep(_SETTLING_SECONDS)
            started = time.perf_counter(), time.process_time()
            result = predict(path)
            own[index] = np.subtract((time.perf_counter(), time.process_time()), started)
            if getattr(result, "reason", ""):
                raise SystemExit(f"{path} did not reach the network: {result.reason}")
    return 1000 * np.median(seconds[:, 1:], 1)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group().add_argument
    source("--weights", type=Path, help="a checkpoint, to time on its own data")
    source("--data", type=Path, help="a labelled folder")
    source("--side", type=int, default=_SIDE, help="of the generated images, from 640")
    parser.add_argument("--config-file", default="dense/r18_baseline.yaml", help="without --weights")
    parser.add_argument("--images", type=int, default=8, help="how many to time")
    parser.add_argument("--peer-scale", type=float, help="in place of ours")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="for an untrained model of ours")
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        if not (args.weights or args.data):
            write_surface_dataset(scratch / "data", (24, 4, args.images), _SIDE, defect_sides=(29, 46))
        data = args.data or scratch / "data"
        weights = args.weights or untrained(args.config_file, data, args.overrides, scratch / "a.pth")
        cfg = load_checkpoint(weights).cfg
        records = load_splits(config_for(cfg, None, ()), cfg, weights).splits["test"]
        [(size, _)] = Counter((record.height, record.width) for record in records).most_common(1)
        records = [record for record in records if (record.height, record.width) == size][: args.images]
        if args.side > _SIDE:
            records, size = [enlarged(record, args.side, scratch) for record in records], (args.side,) * 2
        inspectors = ours(weights, scratch)
        pipeline = next(iter(inspectors.values())).pipeline
        names, zoom = [category.name for category in pipeline.categories], pipeline.zoom(*size)
        peers = theirs(records, names, args.peer_scale or zoom, scratch)
        contestants: Contestants = {name: own.judge for name, own in inspectors.items()} | peers
        times = race(contestants, [record.path for record in records])
    print(f"{size[1]} × {size[0]} px; ours sees {len(pipeline.windows(*size))} window(s) at scale {zoom:g}")
    ratios = times / times[-len(peers) :].min(0)
    rows = [
        [name, own[0], ratio[0], own[1], ratio[1]]
        for name, own, ratio in zip(contestants, times, ratios, strict=True)
    ]
    header = ["", "ms", "× YOLO11n's best", "CPU ms", "× YOLO11n's best"]
    print(tabulate(rows, header, "github", ".2f"))
    if not find_spec("nncf"):
        print("YOLO11n's INT8 export, usually its quickest, is missing: it needs nncf.")


if __name__ == "__main__":
    main()
