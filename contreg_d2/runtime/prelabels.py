"""Detections as label files for a person to correct, and which images most need that."""

import json
import os
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np

from contreg_d2.errors import UserError

from .acceptance import AcceptanceRule, Observation, Verdict
from .detections import Category, Detections
from .folders import LABELS, OutputFolder
from .outlines import Mask, box_polygon, signed_area

SUFFIXES = {"yolo": ".txt", "voc": ".xml", "labelme": ".json"}
# LabelImg needs the first beside each YOLO label, and rewrites it. The second shows what it was.
CLASSES, MODEL_CLASSES = "classes.txt", "model_classes.txt"
_MARK = "model-labelled"
_IMAGE_FOLDERS = ("images", "jpegimages")
_LABEL_FOLDERS = ("labels", "annotations", "Annotations", "ANNOTATIONS")


class LabelWriter:
    """Writes one file an image, in the format `kind`, below the output's folder `model_labelled`.

    Attributes:
        written: how many it wrote.
        kept: how many images it left alone, as a label of their name was there or lay beside them.
    """

    def __init__(self, output: OutputFolder, kind: str, categories: list[Category]) -> None:
        self._output, self._kind, self.written, self.kept = output, kind, 0, 0
        self._classes = [" ".join(category.name.split()) for category in categories]
        self._listed: set[PurePosixPath] = set()
        for record in sorted((output.path / LABELS).rglob(MODEL_CLASSES)) if kind == "yolo" else ():
            _require_classes(record.with_name(CLASSES), _classes_in(record))

    def write(self, name: str, image: Path, shape: tuple[int, ...], defects: Detections) -> None:
        """The label of the H×W×C file `image`, whose name in the results is `name`."""
        label = PurePosixPath(LABELS, name).with_suffix(SUFFIXES[self._kind])
        path = self._output.path / label
        if self._kind == "yolo":
            self._list_classes(label.parent)
        if has_label(image) or os.path.lexists(path):
            self.kept += 1
            return
        if self._kind == "yolo":
            content = _yolo(shape, defects)
        elif self._kind == "voc":
            content = _voc(image, shape, defects)
        else:
            content = _labelme(image, path, shape, defects)
        self._output.write(str(label), content)
        self.written += 1

    def _list_classes(self, folder: PurePosixPath) -> None:
        if folder in self._listed:
            return
        names = [folder / CLASSES, folder / MODEL_CLASSES]
        for name in names:
            _require_classes(self._output.path / name, self._classes)
        for name in names:
            if not (self._output.path / name).exists():
                self._output.write(str(name), "".join(line + "\n" for line in self._classes).encode())
        self._listed.add(folder)


def _classes_in(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").strip().splitlines()]


def _require_classes(path: Path, classes: list[str]) -> None:
    """A person may add classes at the end of a list. Any other change gives the numbers a new meaning."""
    if path.exists() and _classes_in(path)[: len(classes)] != classes:
        raise UserError(
            f"{path} does not start with the classes {', '.join(classes)}: another model wrote it, or "
            "LabelImg rewrote it and renumbered the files that it saved. Choose another --output."
        )


def has_label(image: Path) -> bool:
    """Whether a YOLO, VOC or LabelMe file of the image's name lies beside it, or in a label folder."""
    parts = image.absolute().parts
    places = [
        Path(*parts[:depth], folder, *parts[depth + 1 :])
        for depth, name in enumerate(parts[:-1])
        if name.lower() in _IMAGE_FOLDERS
        for folder in _LABEL_FOLDERS
    ]
    names = (place.with_suffix(suffix) for place in (image, *places) for suffix in SUFFIXES.values())
    return any(map(os.path.exists, names))


def doubt(seen: Observation, verdict: Verdict, rule: AcceptanceRule) -> float:
    """How much a label would teach: about the number of an image's detections that lie at their threshold.

    Each adds the square of its nearness, which is 1 at the threshold and falls to 0 at scores of 0 and 1.
    A place that only the surface model finds adds up to 2, since the detector may not know its kind.
    """
    found = rule.large_enough(seen.found)
    thresholds = rule.thresholds(found).clip(1e-6, 1 - 1e-6)
    nearness = np.minimum(found.scores / thresholds, (1 - found.scores) / (1 - thresholds))
    return float(np.sum(nearness**2) + 2 * verdict.regions.scores.sum())


def _polygons(defects: Detections) -> list[list[np.ndarray]]:
    """For each defect with a fit mask, K×2 points around each of its pieces: few enough to correct."""

    def simplified(mask: Mask) -> list[np.ndarray]:
        import shapely  # only a bundle with masks has it

        pieces = (shapely.Polygon(ring) for ring in mask.polygons() if signed_area(ring) > 0)
        return [shapely.get_coordinates(piece.simplify(1))[:-1] for piece in pieces]

    pairs = zip_longest(defects.masks or (), defects.measured_on)
    return [simplified(mask) if mask and source == "mask" else [] for mask, source in pairs]


def _yolo(shape: tuple[int, ...], defects: Detections) -> bytes:
    lines = []
    for label, box, pieces in zip(defects.labels, defects.boxes, _polygons(defects), strict=True):
        if pieces:  # a line holds one polygon, so it goes on to each piece and comes back the same way
            loops = [np.vstack([piece, piece[:1]]) for piece in pieces]
            points = np.vstack([*loops, *(piece[:1] for piece in pieces[-2::-1])])[:-1]
        elif defects.masks:  # Ultralytics misreads a file that mixes boxes and polygons
            points = box_polygon(box)
        else:
            points = np.array([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])
        lines.append(f"{label} {' '.join(f'{value:.8f}' for value in (points / shape[1::-1]).ravel())}\n")
    return "".join(lines).encode()


def _voc(image: Path, shape: tuple[int, ...], defects: Detections) -> bytes:
    def add(parent: ElementTree.Element, tag: str, **texts: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for name, text in texts.items():
            ElementTree.SubElement(element, name).text = str(text)
        return element

    root = ElementTree.Element("annotation")
    ElementTree.SubElement(root, "filename").text = image.name
    add(root, "source", annotation=_MARK)
    add(root, "size", width=shape[1], height=shape[0], depth=shape[2])
    for name, box in zip(defects.names, defects.boxes, strict=True):
        # Whole pixels, as the tools expect, and outwards, so that a thin box keeps an area.
        (x0, y0), (x1, y1) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        defect = add(root, "object", name=name, truncated=0, difficult=0)
        add(defect, "bndbox", xmin=x0, ymin=y0, xmax=x1, ymax=y1)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8") + b"\n"


def _labelme(image: Path, label: Path, shape: tuple[int, ...], defects: Detections) -> bytes:
    image, folder = image.absolute(), label.parent.resolve()
    link = os.path.relpath(image, folder) if image.drive == folder.drive else image
    drawn = zip(defects.names, defects.boxes, defects.scores, _polygons(defects), strict=True)
    shapes = [
        {
            "label": name,
            "points": points.round(2).tolist(),
            "group_id": number if len(pieces) > 1 else None,
            "description": f"{_MARK}, score {score:.2f}",
            "shape_type": "polygon" if pieces else "rectangle",
            "flags": {},
        }
        for number, (name, box, score, pieces) in enumerate(drawn, 1)
        for points in pieces or [box.reshape(2, 2)]
    ]
    content = {
        "version": "5.0.1",
        "flags": {_MARK: True},
        "shapes": shapes,
        "imagePath": Path(link).as_posix(),
        "imageData": None,
        "imageHeight": shape[0],
        "imageWidth": shape[1],
    }
    return json.dumps(content, indent=2).encode() + b"\n"
