#!/usr/bin/env python
"""Generate a small defect set, train a tiny DETR with and without each loss, and compare the three."""

import sys
from pathlib import Path

from tabulate import tabulate

from contreg_d2.commands import log_to_console
from contreg_d2.config import load_config
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.report import write_comparison
from contreg_d2.runtime.drawing import class_colour, contact_sheet, draw_boxes

OUTPUT = Path("output/demo")
ARMS = ("baseline", "mc", "diff")
COLUMNS = ("AP", "AP50", "precision", "recall")
SHOWN_IMAGES = 5


def draw_detections(data: Path, path: Path) -> None:
    """A row of true boxes on test images, then a row for each arm."""
    dataset = load_dataset(data)
    records = dataset.splits["test"][:SHOWN_IMAGES]
    predictors = {arm: Predictor(OUTPUT / arm / "model_best.pth") for arm in ARMS}
    images = [predictors["baseline"].read(record.path) for record in records]
    rows = {"truth": [(r.boxes, r.classes, [dataset.categories[c].name for c in r.classes]) for r in records]}
    for arm, predictor in predictors.items():
        rows[arm] = [
            (
                found.boxes,
                found.labels,
                [f"{n} {s:.2f}" for n, s in zip(found.names, found.scores, strict=True)],
            )
            for found in map(predictor, images)
        ]
    pictures = [
        draw_boxes(image, boxes, texts, [class_colour(label) for label in labels], longest_side=288)
        for row in rows.values()
        for image, (boxes, labels, texts) in zip(images, row, strict=True)
    ]
    contact_sheet(pictures, [name for name in rows for _ in images], columns=len(images)).save(path)


def main() -> None:
    log_to_console()
    data = OUTPUT / "data"
    write_surface_dataset(data)
    table = []
    for arm in ARMS:
        print(f"\n=== {arm} ===")
        cfg = load_config(f"quick/{arm}.yaml", ["DATASETS.PATH", data, "OUTPUT_DIR", OUTPUT / arm])
        test = train(cfg, resume=True)["test"]
        table.append([arm, *(test[column] for column in COLUMNS)])
    draw_detections(data, OUTPUT / "detections.png")
    report = write_comparison({arm: [OUTPUT / arm] for arm in ARMS}, OUTPUT, baseline="baseline")
    print("\n" + tabulate(table, ["on test", *COLUMNS], floatfmt=".1f"))
    print("\nOne seed cannot tell these arms apart. `contreg ablate` can: see docs/studies.md.")
    print(f"Detections: {OUTPUT / 'detections.png'}\nReport: {report}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}\nTo start the demo afresh, delete {OUTPUT}.")
