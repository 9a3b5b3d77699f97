"""What was painted comes back pixel for pixel, in every format that can hold it."""

import base64
import io
from itertools import groupby

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import clip_polygon, to_coco
from contreg_d2.runtime.outlines import Mask
from tests.data import exports
from tests.data.exports import filled, records, refusal, write, write_image, write_pixels
from tests.data.formats.test_labelstudio import bitmask, brush

Y, X = np.mgrid[:20, :40]
RADIUS = np.hypot(X - 20, Y - 10)
PAINTED = {
    "rings": (RADIUS < 9) & (RADIUS // 2 % 2 == 0),
    "crack": (X == 2 * Y + 1) | (X == 2 * Y),
    "hairline": X - 5 == Y,
    "crazing": (X % 5 == 0) | ((X + Y) % 7 == 0),
    "sponge": np.random.default_rng(0).random(X.shape) < 0.6,
}


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def runs(marked):
    return [0] * int(marked.flat[0]) + [len(list(run)) for _, run in groupby(marked.ravel())]


def coco(root, marked, counts=None):
    content = exports.coco([exports.Sample("a.png", [("cut", 0, 0, 1, 1)], (40, 20))])
    segmentation = {"size": [20, 40], "counts": counts or runs(marked.T)}
    content["annotations"][0] |= {"bbox": [], "segmentation": segmentation}
    write(root / "instances.json", content)


def compressed_coco(root, marked):
    coco(root, marked, pycocotools.mask.encode(np.asfortranarray(marked, np.uint8))["counts"].decode())


def cvat(root, marked):
    shape = f'<mask label="cut" rle="{str(runs(marked))[1:-1]}" left="0" top="0" width="40" height="20"/>'
    write(root / "annotations.xml", exports.cvat({'name="a.png" width="40" height="20"': shape}))


def labelme_mask(root, points, mask):
    shape = {"label": "cut", "shape_type": "mask", "points": points, "mask": mask}
    write(root / "images/a.json", {"imagePath": "a.png", "shapes": [shape]})


def labelme(root, marked):
    x0, y0, x1, y1 = Mask.of_pixels(marked).box
    labelme_mask(root, [[x0, y0], [x1 - 1, y1 - 1]], png(np.uint8(marked[y0:y1, x0:x1])))


def labelstudio_brush(root, marked):
    write(root / "export.json", [exports.task("a.png", {"rle": brush(marked), "brushlabels": ["cut"]})])


def labelstudio_bitmask(root, marked):
    value = {"imageDataURL": bitmask(marked), "bitmasklabels": ["cut"]}
    write(root / "export.json", [exports.task("a.png", value)])


def mask_file(root, marked):
    write_pixels(root / "masks/a.png", np.uint8(255 * marked))


def pixels_of(record):
    return Mask.of_outline([points for own in record.outlines for points in own], 20, 40).pixels(20, 40)


@pytest.mark.parametrize(
    "writer", [coco, compressed_coco, cvat, labelme, labelstudio_brush, labelstudio_bitmask, mask_file]
)
@pytest.mark.parametrize("name", PAINTED)
def test_a_mask_comes_back_whole_and_so_it_does_from_our_coco_file(tmp_path, writer, name):
    write_image(tmp_path / "images/a.png")
    writer(tmp_path, PAINTED[name])
    dataset = load_dataset(tmp_path)
    (record,) = records(dataset).values()
    assert np.array_equal(pixels_of(record), PAINTED[name])
    annotations = to_coco([record], dataset.categories, polygons=True)["annotations"]
    parts = pycocotools.mask.frPyObjects(
        [own for each in annotations for own in each["segmentation"]], 20, 40
    )
    assert np.array_equal(pycocotools.mask.decode(pycocotools.mask.merge(parts)), PAINTED[name])


def test_a_labelme_mask_is_stretched_to_its_corners(tmp_path):
    write_image(tmp_path / "images/a.png")
    labelme_mask(tmp_path, [[4, 2], [9, 7]], png(np.eye(3, dtype=bool)))
    (record,) = records(load_dataset(tmp_path)).values()
    assert record.boxes.tolist() == [[4, 2, 10, 8]]
    assert np.array_equal(pixels_of(record)[2:8, 4:10], np.kron(np.eye(3), np.ones((2, 2))))


@pytest.mark.parametrize(
    "mask", ["AAAA", "é", [[0, 1]], png(np.uint8(PAINTED["sponge"]))[:100]], ids=range(4)
)
def test_a_broken_labelme_mask_is_named(tmp_path, mask):
    write_image(tmp_path / "images/a.png")
    labelme_mask(tmp_path, [[0, 0], [39, 19]], mask)
    assert "a.json: shapes[0]: a mask must be a whole PNG" in refusal(tmp_path)


def test_a_clipped_polygon_covers_the_same_pixels():
    for points in np.random.default_rng(0).uniform(-30, 60, (40, 6, 2)):
        clipped = clip_polygon(points, 40, 20)
        assert ((clipped >= 0) & (clipped <= [40, 20])).all()
        assert np.array_equal(filled([clipped]), filled([points]))
