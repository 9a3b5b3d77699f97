"""Small data sets, written the way labelling tools write them."""

import json
import zlib
from dataclasses import dataclass, field
from urllib.parse import quote
from xml.sax.saxutils import escape

import numpy as np
import pytest
from matplotlib.path import Path as Outline
from PIL import Image

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError


@dataclass
class Sample:
    name: str
    boxes: list = field(default_factory=list)  # (class name, x0, y0, x1, y1)
    size: tuple = (40, 20)


SAMPLES = [
    Sample("a.png", [("pit", 4, 2, 12, 10), ("scratch", 20, 5, 40, 15)]),
    Sample("b.png", [("scratch", 0, 0, 10, 5)]),
    Sample("c.png"),
]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content, indent=1, ensure_ascii=False)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image(path, size=(40, 20), **options):
    """Noise that differs from one file name and folder to the next."""
    random = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    return write_pixels(path, random.integers(0, 256, size[::-1], np.uint8), **options)


def write_pixels(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


SHOT_SIZE = (96, 72)


def shot(part, number=0):
    """A picture of a part with a surface of its own. Each `number` has another exposure, place and noise."""
    coarse = Image.fromarray(np.random.default_rng(part).integers(60, 200, (20, 26), np.uint8))
    surface = np.array(coarse.resize((104, 80), Image.BICUBIC))[number:, number:][:72, :96]
    noise = np.random.default_rng([part, number]).normal(0, 2, surface.shape)
    return (surface * (1 - 0.1 * number) + noise).astype(np.uint8)


def write_images(folder, samples):
    for sample in samples:
        write_image(folder / sample.name, sample.size)


def class_names(samples):
    return sorted({box[0] for sample in samples for box in sample.boxes})


def coco(samples, ids=None):
    ids = ids or {name: id for id, name in enumerate(class_names(samples), 1)}
    return {
        "images": [
            {"id": id, "file_name": sample.name, "width": sample.size[0], "height": sample.size[1]}
            for id, sample in enumerate(samples, 1)
        ],
        "annotations": [
            {"id": 0, "image_id": id, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for id, sample in enumerate(samples, 1)
            for name, x0, y0, x1, y1 in sample.boxes
        ],
        "categories": [{"id": id, "name": name} for name, id in ids.items()],
    }


def voc(sample):
    objects = "".join(
        f"<object>\n<name>{escape(name)}</name><difficult>1</difficult>\n<bndbox>\n"
        f"<xmin>{x0}</xmin><ymin>{y0}</ymin>\n<xmax>{x1}</xmax><ymax>{y1}</ymax>\n</bndbox></object>\n"
        for name, x0, y0, x1, y1 in sample.boxes
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*sample.size)
    return f"<annotation>\n<filename>{escape(sample.name)}</filename>{size}\n{objects}</annotation>\n"


def yolo(sample, names):
    width, height = sample.size
    return "".join(
        f"{names.index(name)} {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} "
        f"{(x1 - x0) / width} {(y1 - y0) / height}\n"
        for name, x0, y0, x1, y1 in sample.boxes
    )


def labelme(sample):
    return {
        "shapes": [
            {"label": name, "points": [[x0, y0], [x1, y1]], "shape_type": "rectangle"}
            for name, x0, y0, x1, y1 in sample.boxes
        ],
        "imagePath": f"..\\images\\{sample.name}",
        "imageData": None,
        "imageWidth": sample.size[0],
        "imageHeight": sample.size[1],
    }


def cvat(images):
    """`images` maps the attributes of each <image> to what it holds."""
    body = "".join(f"<image {attributes}>\n{shapes}</image>\n" for attributes, shapes in images.items())
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<meta></meta>\n{body}</annotations>'


def task(name, *values, size=(40, 20)):
    """A task of Label Studio, with one annotation."""
    results = [
        {"id": f"r{index}", "original_width": size[0], "original_height": size[1], "value": value}
        for index, value in enumerate(values)
    ]
    address = f"/data/upload/3/0a1b2c3d-{quote(name)}"
    return {"id": 1, "annotations": [{"result": results, "was_cancelled": False}], "data": {"image": address}}


def write_mask(path, *boxes, size=(40, 20), background=0, dtype=np.uint8):
    """Each box is (value, x0, y0, x1, y1)."""
    pixels = np.full((*size[::-1], *np.shape(background)), background, dtype)
    for value, x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = value
    return write_pixels(path, pixels)


def records(dataset):
    return {record.name: record for split in dataset.splits.values() for record in split}


def filled(polygons, size=(40, 20)):
    """H×W bools: the pixels whose centres lie in any polygon, by Matplotlib."""
    centres = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1).reshape(-1, 2) + 0.5
    return np.any([Outline(points).contains_points(centres) for points in polygons], 0).reshape(size[::-1])


FORMATS = {"coco": ".json", "voc": ".xml", "yolo": ".txt", "labelme": ".json"}


def export(root, format, samples=SAMPLES):
    """Write `root/images` and `root/labels`."""
    write_images(root / "images", samples)
    names = class_names(samples)
    if format == "coco":
        write(root / "labels/a.json", coco(samples))
        return root
    if format == "yolo":
        write(root / "classes.txt", "\n".join(names))
    for sample in samples:
        label = {"voc": voc(sample), "yolo": yolo(sample, names), "labelme": labelme(sample)}[format]
        write((root / "labels" / sample.name).with_suffix(FORMATS[format]), label)
    return root


def contents(dataset):
    """Boxes by image path, in the form that `Sample` has them."""
    return {
        record.name: [
            (dataset.categories[label].name, *np.round(box, 6).tolist())
            for label, box in zip(record.classes, record.boxes, strict=True)
        ]
        for records in dataset.splits.values()
        for record in records
    }


def expected(samples=SAMPLES, folder="images/"):
    return {folder + sample.name: sample.boxes for sample in samples}


def split_names(dataset):
    return {split: [record.path.name for record in records] for split, records in dataset.splits.items()}


def note(dataset, words):
    """The one note that has `words`."""
    (found,) = [note for note in dataset.notes if words in note]
    return found


def refusal(root, **options):
    with pytest.raises(UserError) as caught:
        load_dataset(root, **options)
    return str(caught.value)


def record(name, boxes=(), classes=None, size=(100, 100), id=1, path=None):
    """A record with no file behind it, unless `path` is one."""
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    classes = np.zeros(len(boxes), np.int64) if classes is None else np.array(classes, np.int64)
    return ImageRecord(id, path, name, *size, boxes, classes, np.zeros(len(boxes), bool))
