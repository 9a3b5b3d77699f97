"""From a network's logits to each detection's mask."""

import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.options import ReadOptions
from contreg_d2.evaluation.matching import label_masks
from contreg_d2.runtime import AcceptanceRule, Observation, outlines
from contreg_d2.runtime.detections import Cap, Category, Detections, merge_tiles
from contreg_d2.runtime.drawing import Preview, class_colour
from contreg_d2.runtime.folders import OutputFolder
from contreg_d2.runtime.outlines import Mask
from contreg_d2.runtime.pipeline import CandidateNetwork, Pipeline
from contreg_d2.runtime.prelabels import LabelWriter

CATEGORIES = [Category(1, "pit"), Category(2, "scratch")]


class Fixed(CandidateNetwork):
    """One box in the corner for each class, and the given logits."""

    def __init__(self, logits):
        super().__init__(64)
        self.logits = logits

    def candidates(self, images, sizes):
        return np.array([[[2.2, 3.1, 70, 70]]]), np.array([[[0.9, 0.8]]]), self.logits[None]


class Tracer(CandidateNetwork):
    """Finds each bright patch as a scratch, and outlines it to the pixel."""

    def candidates(self, images, sizes):
        boxes, scores = np.zeros((len(images), 20, 4)), np.zeros((len(images), 20, 2))
        for image, own_boxes, own_scores in zip(images, boxes, scores, strict=True):
            for i, (y, x) in enumerate(ndimage.find_objects(ndimage.label(image[0], np.ones((3, 3)))[0])):
                own_boxes[i], own_scores[i, 1] = (x.start, y.start, x.stop, y.stop), 0.9
        return boxes, scores, np.stack([-np.ones(images[:, 0].shape), images[:, 0] - 127.0], 1)


def detect(network, pixels, **settings):
    pipeline = Pipeline(categories=CATEGORIES, **{"size": 64, "tiled": False} | settings)
    [(_, found)] = pipeline.detect(network, [(None, pixels)])
    return found


@pytest.mark.parametrize(("height", "width"), [(64, 64), (320, 200), (96, 128), (8, 8)])
@pytest.mark.parametrize("level", [-9, -2.2, 0, 9])
def test_a_mask_is_the_resized_logits_above_zero_in_the_box(height, width, level, monkeypatch):
    monkeypatch.setattr(outlines, "_STRIP", 1000)
    logits = np.random.default_rng(height).normal(level, 1, (2, 16, 16)).astype(np.float32)
    found = detect(Fixed(logits), np.zeros((height, width, 1), np.uint8))
    y, x = np.mgrid[:height, :width] + 0.5
    cells = np.array([y, x]) * 16 / max(height, width) - 0.5
    assert len(found) == 2
    for (x0, y0, x1, y1), label, mask in zip(found.boxes, found.labels, found.masks, strict=True):
        above = ndimage.map_coordinates(logits[label], cells, order=1, mode="nearest") > 0
        assert (mask.pixels(height, width) == above & (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1)).all()


@pytest.mark.parametrize("path", [(690, 20), (690, 95), (480, 490), (25, 490), (130, 30, 10, 45)])
def test_a_long_scratch_is_joined_across_tiles(path):
    picture = Image.new("L", (700, 500))
    ImageDraw.Draw(picture).line([10, 20, *path], 255, 4)
    ImageDraw.Draw(picture).ellipse((600, 400, 612, 410), 255)
    pixels = np.asarray(picture)
    found = detect(Tracer(64), pixels[..., None], tiled=True)
    assert len(found) == 2
    assert (sum(mask.pixels(500, 700) for mask in found.masks) == (pixels > 0)).all()


def test_a_view_that_stops_short_of_its_seam_does_not_shorten_a_scratch():
    boxes, tiles = np.array([[10.0, 5, 59, 9], [44, 5, 90, 9]]), np.array([[0, 0, 64, 64], [44, 0, 108, 64]])
    found = merge_tiles(Detections(boxes, np.array([0.9, 0.8]), np.zeros(2, int)), tiles, (108, 64), Cap(9))
    assert found.boxes.tolist() == [[10, 5, 90, 9]]


def test_memory_follows_the_defects_and_not_the_image():
    pixels = np.zeros((512, 512, 1), np.uint8)
    pixels[10:20, 10:30] = 255
    assert len(pickle.dumps(detect(Tracer(512), pixels, size=512))) < pixels.size / 30


def three_pieces_and_a_bare_box():
    pieces = Mask.union(map(Mask.of_box, [(10, 10, 30, 16), (40, 20, 60, 26), (70, 40, 90, 46)]))
    boxes, shapes = np.array([[10.0, 10, 90, 46], [5, 50, 25, 60]]), np.array([pieces, Mask.union([])])
    return Detections(boxes, np.array([0.9, 0.8]), np.array([1, 0]), CATEGORIES, shapes, (64, 128))


@pytest.mark.parametrize("format", ["yolo", "labelme"])
def test_prelabels_are_polygons_that_read_back_as_the_masks(tmp_path, format):
    found, image = three_pieces_and_a_bare_box(), tmp_path / "a.png"
    Image.linear_gradient("L").resize((128, 64)).save(image)
    with (folder := OutputFolder(tmp_path / "out")).cleared([]):
        LabelWriter(folder, format, CATEGORIES).write("a.png", image, (64, 128, 1), found)
    splits = load_dataset(tmp_path, options=ReadOptions(accept_prelabels=True)).splits
    [record] = [record for records in splits.values() for record in records]
    assert set(label_masks(record)) == {found.masks[0], Mask.of_box(found.boxes[1])}


def test_a_picture_shows_the_outline():
    verdict = AcceptanceRule(0.5).judge(Observation(three_pieces_and_a_bare_box()))
    picture = Preview(np.zeros((64, 128, 1), np.uint8)).draw(verdict)
    assert [picture.getpixel((200, y)) for y in (80, 92, 104)] == [
        class_colour(1),
        (0, 0, 0),
        class_colour(1),
    ]
