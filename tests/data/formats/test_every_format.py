"""The same defects, drawn as polygons or painted, give the same records in every format."""

import base64
import shutil
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from contreg_d2.data.dataset.folder import load_dataset
from tests.data import exports
from tests.data.exports import Sample, class_names, filled, records, write, write_images, write_pixels

CELL = 12


@st.composite
def samples(draw):
    """Defects in separate cells of a grid, since a mask cannot hold overlapping ones."""
    result = []
    for index in range(draw(st.integers(1, 6))):
        columns, rows = draw(st.integers(2, 4)), draw(st.integers(1, 3))
        boxes = []
        for cell in draw(st.sets(st.integers(0, columns * rows - 1), min_size=index == 0, max_size=3)):
            x, y = CELL * (cell % columns) + draw(st.integers(0, 2)), CELL * (cell // columns)
            name = draw(st.sampled_from(["<b>x</b>", "=1+1", "oil spot", "긁힘"]))
            boxes.append((name, x, y, x + draw(st.integers(3, 7)), y + draw(st.integers(3, 9))))
        stem = draw(st.sampled_from(["a", "part 7.v2", "부품", "é&"]))
        suffix = draw(st.sampled_from([".png", ".JPG", ".bmp"]))
        result.append(Sample(f"{stem}{index}{suffix}", boxes, (CELL * columns, CELL * rows)))
    return result


def polygons(sample, scale=None):
    """Each box as an L, in pixels or as `scale` times shares of the image."""
    for name, x0, y0, x1, y1 in sample.boxes:
        points = np.array([[x0, y0], [x0 + 2, y0], [x0 + 2, y1 - 1], [x1, y1 - 1], [x1, y1], [x0, y1]])
        yield name, (points * scale / sample.size if scale else points).tolist()


def label_of(root, sample, suffix, folder="labels"):
    return (root / folder / sample.name).with_suffix(suffix)


def coco(root, samples):
    content = exports.coco(samples)
    for annotation, (_, points) in zip(
        content["annotations"], (p for s in samples for p in polygons(s)), strict=True
    ):
        annotation["segmentation"] = [np.ravel(points).tolist()]
    write(root / "instances.json", content)


def voc(root, samples):
    for sample in samples:
        objects = "".join(
            f"<object><name>{escape(name)}</name><polygon>"
            + "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in points)
            + "</polygon></object>"
            for name, points in polygons(sample)
        )
        write(label_of(root, sample, ".xml"), f"<annotation>{objects}</annotation>")


def yolo(root, samples):
    names = class_names(samples)
    write(root / "classes.txt", "\n".join(names))
    for sample in samples:
        lines = [" ".join(map(str, [names.index(n), *np.ravel(points)])) for n, points in polygons(sample, 1)]
        write(label_of(root, sample, ".txt"), "\n".join(lines))


def labelme(root, samples, embedded=False):
    for sample in samples:
        image = root / "images" / sample.name
        content = exports.labelme(sample)
        content["shapes"] = [{"label": name, "points": points} for name, points in polygons(sample)]
        if embedded:
            content["imageData"] = base64.b64encode(image.read_bytes()).decode()
            image.unlink()
        write(label_of(root, sample, ".json", "images"), content)


def cvat(root, samples):
    images = {
        f'name={quoteattr(sample.name)} width="{sample.size[0]}" height="{sample.size[1]}"': "".join(
            f'<polygon label={quoteattr(name)} points="{";".join(f"{x},{y}" for x, y in points)}"/>'
            for name, points in polygons(sample)
        )
        for sample in samples
    }
    write(root / "annotations.xml", exports.cvat(images))


def labelstudio(root, samples):
    tasks = []
    for sample in samples:
        values = [{"points": points, "polygonlabels": [name]} for name, points in polygons(sample, 100)]
        tasks.append(exports.task(sample.name, *values, size=sample.size))
    write(root / "export.json", tasks)


def masks(root, samples):
    names = ["background", *class_names(samples)]
    write(root / "class_names.txt", "\n".join(names))
    for sample in samples:
        pixels = np.zeros(sample.size[::-1], np.uint8)
        for name, points in polygons(sample):
            pixels[filled([points], sample.size)] = names.index(name)
        write_pixels(label_of(root, sample, ".png", "masks"), pixels)


def embedded(root, samples):
    labelme(root, samples, embedded=True)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield tmp_path_factory.mktemp("formats") / "set"


@settings(max_examples=15)
@given(samples=samples())
def test_boxes_outlines_classes_and_splits_agree(scratch, samples):
    def defect(name, box, outline, size):
        return name, np.round(box, 6).tolist(), np.flatnonzero(filled(outline, size)).tolist()

    wanted = {
        f"images/{s.name}": sorted(
            defect(name, box[1:], [points], s.size)
            for box, (name, points) in zip(s.boxes, polygons(s), strict=True)
        )
        for s in samples
    }
    splits = []
    for writer in (coco, voc, yolo, labelme, embedded, cvat, labelstudio, masks):
        shutil.rmtree(scratch, ignore_errors=True)
        write_images(scratch / "images", samples)
        writer(scratch, samples)
        dataset = load_dataset(scratch)
        assert dataset.format == writer.__name__.replace("embedded", "labelme")
        names = [category.name for category in dataset.categories]
        assert names == class_names(samples)
        assert wanted == {
            name: sorted(
                defect(names[label], box, outline, (record.width, record.height))
                for label, box, outline in zip(
                    record.classes, record.boxes, record.outlines or [], strict=True
                )
            )
            for name, record in records(dataset).items()
        }
        splits.append(exports.split_names(dataset))
        assert splits[-1] == splits[0]
