#!/usr/bin/env python
"""Generate a small defect set, train a tiny DETR with and without each loss, and compare the three."""

import sys
from pathlib import Path

import torch
from matplotlib import colormaps
from PIL import Image
from tabulate import tabulate

from contreg_d2.commands import log_to_console
from contreg_d2.config import load_config
from contreg_d2.continuity import region_weights
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.augment import touches
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.report import write_comparison
from contreg_d2.runs.output import Output
from contreg_d2.runtime.drawing import class_colour, contact_sheet, draw_boxes

OUTPUT = Path("output/demo")
ARMS = ("baseline", "mc", "diff")
COLUMNS = ("AP", "AP50", "precision", "recall")
SHOWN_IMAGES, SIDE = 5, 288


def draw_truth(record: ImageRecord, predictor: Predictor) -> Image.Image:
    """An image with its labels."""
    names = [predictor.categories[label].name for label in record.classes]
    colours = list(map(class_colour, record.classes))
    return draw_boxes(predictor.read(record.path), record.boxes, names, colours, SIDE)


def draw_found(record: ImageRecord, predictor: Predictor) -> Image.Image:
    """An image with its detections."""
    image = predictor.read(record.path)
    found = predictor(image)
    texts = [f"{name} {score:.2f}" for name, score in zip(found.names, found.scores, strict=True)]
    return draw_boxes(image, found.boxes, texts, list(map(class_colour, found.labels)), SIDE)


def draw_weights(record: ImageRecord) -> Image.Image:
    """The regulariser's weight map for an image, at stride 8."""
    size, cells = (record.height, record.width), (record.height // 8, record.width // 8)
    weights = region_weights([torch.tensor(record.boxes, dtype=torch.float32)], size, cells, gamma=0.3)
    colours = colormaps["cividis"](weights[0].numpy(), bytes=True)[..., :3]
    return Image.fromarray(colours).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def draw_pictures(data: Path, folder: Path) -> None:
    """detections.png has a row of labels and a row for each arm. overview.png is the README's picture."""
    records = load_dataset(data).splits["test"]
    predictors = {arm: Predictor(OUTPUT / arm / "model_best.pth") for arm in ARMS}
    shown, model = records[:SHOWN_IMAGES], predictors["diff"]
    pictures = [draw_truth(record, model) for record in shown]
    pictures += [draw_found(record, predictors[arm]) for arm in ARMS for record in shown]
    captions = [name for name in ("truth", *ARMS) for _ in shown]
    contact_sheet(pictures, captions, columns=len(shown)).save(folder / "detections.png")

    def is_legible(record: ImageRecord) -> bool:
        return len(set(record.classes)) == 3 and all(
            touches(record.boxes, b).sum() == 1 for b in record.boxes
        )

    record = next(filter(is_legible, records))
    pictures = [draw_truth(record, model), draw_weights(record), draw_found(record, model)]
    captions = ["Labels", "Weight map: normal surface counts most", "Detections"]
    contact_sheet(pictures, captions, columns=3).save(folder / "overview.png")


def main() -> None:
    log_to_console()
    data = OUTPUT / "data"
    if not data.exists():
        with Output(OUTPUT, "data").writing() as stage:
            write_surface_dataset(stage / data.name)
    table = []
    for arm in ARMS:
        print(f"\n=== {arm} ===")
        cfg = load_config(f"quick/{arm}.yaml", ["DATASETS.PATH", data, "OUTPUT_DIR", OUTPUT / arm])
        test = train(cfg, resume=True)["test"]
        table.append([arm, *(test[column] for column in COLUMNS)])
    with Output(OUTPUT, "demo", movable=lambda path: True).writing() as stage:
        draw_pictures(data, stage)
    report = write_comparison({arm: [OUTPUT / arm] for arm in ARMS}, OUTPUT, baseline="baseline")
    print("\n" + tabulate(table, ["on test", *COLUMNS], floatfmt=".1f"))
    print("\nOne seed cannot tell these arms apart. `contreg ablate` can: see docs/studies.md.")
    print(f"Detections: {OUTPUT / 'detections.png'}\nReport: {report}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}\nTo start the demo afresh, delete {OUTPUT}.")
