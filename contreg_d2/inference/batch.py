"""Predicting a folder of images into predictions.json, verdicts.csv and pictures."""

import csv
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from contreg_d2.errors import UserError
from contreg_d2.files import replacing, spreadsheet_text
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.drawing import class_colour, draw_boxes
from contreg_d2.runtime.images import find_images
from contreg_d2.runtime.windows import rescale

from .predictor import Predictor

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PICTURE_SIDES = (512, 2048)


class _Row(NamedTuple):
    image: str
    verdict: str
    defects: int | None = None
    top_score: float | None = None
    classes: str = ""
    error: str = ""


def list_inputs(source: Path, output: Path) -> dict[str, Path]:
    """The images by their names in the results."""
    if source.is_file():
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"{source}: no such file or folder")
    own_pictures = (output / "pictures").resolve()
    paths = [path for path in find_images(source) if own_pictures not in path.resolve().parents]
    if not paths:
        raise UserError(f"{source}: holds no images")
    return {path.relative_to(source).as_posix(): path for path in paths}


def predict_files(
    predictor: Predictor, inputs: dict[str, Path], output: Path, threshold: float, pictures: str
) -> Counter[str]:
    """Returns the count of each verdict. `pictures` is "all", "failed" or "none"."""
    rows: dict[str, _Row] = {}
    images: list[dict[str, Any]] = []

    def picture_of(name: str) -> Path:
        return output / "pictures" / f"{name}.jpg"

    def readable() -> Iterator[tuple[tuple[dict[str, Any], np.ndarray | None], np.ndarray]]:
        for number, (name, path) in enumerate(tqdm(inputs.items(), desc="predicting", unit="image"), 1):
            picture_of(name).unlink(missing_ok=True)  # an earlier call's would contradict this one's verdict
            try:
                pixels = predictor.read(path)
            except UserError as error:
                logger.error(f"Unreadable: {error}")
                rows[name] = _Row(name, "unreadable", error=str(error))
                continue
            image = {"id": number, "file_name": name, "width": pixels.shape[1], "height": pixels.shape[0]}
            # A shrunk copy, so that a batch of large images need not stay in memory for its pictures.
            scale = min(1, _PICTURE_SIDES[1] / max(pixels.shape[:2]))
            yield (image, None if pictures == "none" else rescale(pixels, scale)), pixels

    # Detections go to the file as they come, so memory does not grow with their number.
    with replacing(output / "predictions.json") as stream:
        stream.write(b'{"annotations": [')
        written = 0
        for (image, preview), found in predictor.pipeline.detect(predictor.model, readable()):
            for result in found.to_coco(image["id"]):
                written += 1
                annotation = {
                    "id": written,
                    **result,
                    "area": result["bbox"][2] * result["bbox"][3],
                    "iscrowd": 0,
                }
                stream.write((b",\n" if written > 1 else b"\n") + json.dumps(annotation).encode())
            name, defects = image["file_name"], found.above(threshold)
            images.append(image)
            classes = "; ".join(dict.fromkeys(defects.names))
            rows[name] = _Row(
                name, "fail" if defects else "pass", len(defects), found.scores.max(initial=0), classes
            )
            if preview is not None and (defects or pictures == "all"):
                _save_picture(preview, defects, image, picture_of(name))
        rest = {
            "images": images,
            "categories": [asdict(category) for category in predictor.categories],
            "info": {"format_version": FORMAT_VERSION, "threshold": threshold},
        }
        stream.write(b"],\n" + json.dumps(rest).encode().removeprefix(b"{") + b"\n")
    _write_verdicts([rows[name] for name in inputs], output / "verdicts.csv")
    return Counter(row.verdict for row in rows.values())


def _save_picture(preview: np.ndarray, defects: Detections, image: dict[str, Any], path: Path) -> None:
    boxes = defects.boxes * np.tile(
        [preview.shape[1] / image["width"], preview.shape[0] / image["height"]], 2
    )
    labels = [f"{name} {score:.2f}" for name, score in zip(defects.names, defects.scores, strict=True)]
    colours = [class_colour(label) for label in defects.labels]
    picture = draw_boxes(preview, boxes, labels, colours, max(_PICTURE_SIDES[0], *preview.shape[:2]))
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=90)


def _write_verdicts(rows: list[_Row], path: Path) -> None:
    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(_Row._fields)
    for row in rows:
        score = None if row.top_score is None else f"{row.top_score:.4f}"
        texts = [spreadsheet_text(value) for value in (row.image, row.classes, row.error)]
        writer.writerow([texts[0], row.verdict, row.defects, score, *texts[1:]])
    with replacing(path) as stream:
        # Excel needs the byte-order mark to read names that are not ASCII.
        stream.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))
