"""What each tool reaches on test in the same training time, at the same input size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from contreg_d2.config import load_config
from contreg_d2.config.resolve import resolve
from contreg_d2.data.records import Dataset
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.report.plots import arm_styles, as_svg
from contreg_d2.runs.folder import RunFolder
from contreg_d2.scoring.evaluating import evaluate

from .peers import write_yolo_folder
from .timed_peers import PeerRun, train_transformers, train_ultralytics

Figures = dict[str, Any]
_CONFIG = "dense/r18_baseline.yaml"


def accuracy(
    data: Path,
    dataset: Dataset,
    seconds: float | Sequence[float],
    scratch: Path,
    device: str = "cpu",
    yolo_weights: Path | None = None,
    backbone: str = "",
) -> dict[str, Figures]:
    """For each tool, a `curve` of one run for each budget in `seconds`, and the longest run's `AP50`."""
    if not dataset.splits["test"]:
        raise UserError(f"{data}: comparing accuracy needs a test split")
    backbone = backbone or load_config(_CONFIG).MODEL.TIMM.NAME
    tools: dict[str, Figures] = {}
    for index, budget in enumerate(sorted(seconds) if isinstance(seconds, Sequence) else [seconds]):
        folder = scratch / str(index)
        runs = {
            "contreg": contreg(data, dataset, budget, folder / "contreg", device, backbone),
            "ultralytics": ultralytics(
                dataset, budget, folder / "ultralytics", device, yolo_weights, backbone
            ),
            "transformers": transformers(dataset, budget, folder / "transformers", device),
        }
        for name, run in runs.items():
            point = {"minutes": budget / 60, "AP50": run["AP50"], "AP": run["AP"]}
            tools[name] = run | {"curve": [*tools.get(name, {}).get("curve", ()), point]}
    return tools


def contreg(
    data: Path, dataset: Dataset, seconds: float, folder: Path, device: str, backbone: str
) -> Figures:
    """One run of the README's recipe, under a time budget.

    Our budget covers scoring and the peers' does not. So the run gets one image to validate on, and its
    last weights are scored afterwards, as theirs are.
    """
    token = [record for record in dataset.splits["val"] if len(record.boxes)][:1]
    names = [category.name for category in dataset.categories]
    copy = write_yolo_folder({"train": dataset.splits["train"], "val": token}, names, folder / "data").parent
    run = RunFolder(folder / "run")
    settings = ["DATASETS.PATH", copy, "OUTPUT_DIR", run.path, "MODEL.DEVICE", device]
    settings += ["MODEL.TIMM.NAME", backbone, "SOLVER.MAX_MINUTES", seconds / 60]
    train(load_config(_CONFIG, [*settings, "MODEL.SURFACE.ENABLED", False]))
    scores = evaluate(run.final, folder / "scores", ["DATASETS.PATH", data, "MODEL.DEVICE", device])
    return _figures("dense/r18", "ImageNet", scores["test"])


def ultralytics(
    dataset: Dataset, seconds: float, folder: Path, device: str, weights: Path | None, backbone: str
) -> Figures:
    """One run of Ultralytics' trainer."""
    run = PeerRun(dataset, whole_image_size(dataset), seconds, folder, device)
    model, start = ("YOLO11n", weights.name) if weights else ("YOLO11n on ResNet-18", "ImageNet")
    scores = train_ultralytics(run, weights, backbone)
    return _figures(model, start, scores) | {"size": run.size}


def transformers(dataset: Dataset, seconds: float, folder: Path, device: str = "cpu") -> Figures:
    """One run of transformers' DETR."""
    run = PeerRun(dataset, whole_image_size(dataset), seconds, folder, device)
    return _figures("DETR-R50", "COCO", train_transformers(run)) | {"size": run.size}


def whole_image_size(dataset: Dataset) -> int:
    """The longer side at which a tool that takes whole images sees the defects as large as we do."""
    keys = resolve(load_config(_CONFIG), dataset).INPUT
    if keys.TILING.MODE == "off":
        return keys.SIZE
    longest = max(max(record.width, record.height) for record in dataset.splits["train"])
    return 32 * max(round(longest * keys.TILING.SCALE / 32), 2)


@as_svg
def plot_accuracy(tools: dict[str, Figures]) -> Figure:
    """Test AP50 against minutes, with a line for each tool."""
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    panel, styles = figure.subplots(), arm_styles(list(tools))
    for name, own in tools.items():
        minutes, scores = ([point[key] for point in own["curve"]] for key in ("minutes", "AP50"))
        label = f"{name}: {own['model']}, from {own['pretrained_on']}"
        panel.plot(minutes, scores, marker="o", label=label, **styles[name])
    panel.set(xlabel="Minutes of training", ylabel="Test AP50", xlim=(0, None), ylim=(0, None))
    figure.legend(loc="outside upper center")
    return figure


def _figures(model: str, start: str, scores: Figures) -> Figures:
    figures = {"model": model, "pretrained_on": start, "threads": torch.get_num_threads()}
    return figures | {"AP50": scores["AP50"], "AP": scores["AP"]}
