"""Augmented samples, from images whose defects can be read off their pixels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from contreg_d2.data.formats.shapes import painted
from contreg_d2.data.records import ImageRecord
from contreg_d2.data.sampling.augment import FILL
from contreg_d2.data.sampling.stream import Augmentation, ImageCache, TrainingStream, epoch_sources
from contreg_d2.runtime.outlines import Mask

SURFACE = 20
LAYOUTS = [[(6, 4, 26, 14, 0), (50, 22, 62, 44, 1)], [(30, 10, 54, 30, 1)], []]


@pytest.fixture
def stream(tmp_path):
    """Class 0 is red and class 1 is green, on a dark surface."""

    def build(
        layouts=LAYOUTS,
        extent=(64, 48),
        tiled=False,
        seed=0,
        reads=None,
        at=1.0,
        outlines=None,
        **augmentation,
    ):
        def read(path):
            if reads is not None:
                reads.append(path)
            pixels = np.full((*extent[::-1], 3), SURFACE, np.uint8)
            for x0, y0, x1, y1, label in layouts[int(path.name)]:
                pixels[y0:y1, x0:x1, label] = 250
            return pixels

        tables = [np.array(layout, np.int64).reshape(-1, 5) for layout in layouts]
        records = [
            ImageRecord(
                i, Path(str(i)), str(i), *extent, rows[:, :4] * 1.0, rows[:, 4], rows[:, 4] < 0, outlines
            )
            for i, rows in enumerate(tables)
        ]
        return TrainingStream(
            records=records,
            images=ImageCache(records, read, None, tmp_path, at),
            subjects=epoch_sources(records, tiled, 0.25),
            size=64,
            tiled=tiled,
            min_visible=0.3,
            augmentation=Augmentation(**augmentation),
            length=100,
            seed=seed,
            scale=at,
            outlines=outlines is not None,
        )

    return build


def mask_of(boxes, shape):
    mask = np.zeros(shape, bool)
    for x0, y0, x1, y1 in boxes.round().int().tolist():
        mask[y0:y1, x0:x1] = True
    return mask


AUGMENTATIONS = [
    {"horizontal_flip": 0.5},
    {"vertical_flip": 0.5},
    {"quarter_turn": 0.7},
    {"scale": (0.5, 2.0)},
    {"crop": 1.0},
    {"stretch": 0.5},
    {"brightness": 0.2},
    {"contrast": 0.2},
    {"mosaic": 1.0},
    {"mixup": 1.0, "quarter_turn": 0.5},
    {"copy_paste": 1.0},
]
EVERYTHING = {key: value for chances in AUGMENTATIONS for key, value in chances.items()}


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(
    "augmentation", [*AUGMENTATIONS, EVERYTHING], ids=lambda chances: "+".join(chances)[:30]
)
def test_boxes_follow_the_pixels_and_fill_is_marked(stream, augmentation, tiled):
    extent = (150, 100) if tiled else (64, 48)
    samples, plain = stream(extent=extent, tiled=tiled, **augmentation), stream(extent=extent, tiled=tiled)
    assert any(not torch.equal(samples[i]["image"], plain[i]["image"]) for i in range(20))
    for index in range(20):
        item = samples[index]
        pixels, valid = item["image"].numpy().astype(int), item["valid"].numpy()
        assert max(valid.shape) <= 64
        assert (pixels[:, ~valid] == FILL).all() and (pixels[2, valid] < 60).all()
        coloured, boxed = pixels[:2] - pixels[2] > 40, mask_of(item["region_boxes"], valid.shape)
        # Resizing blurs an outline by a pixel.
        assert coloured.any(0)[ndimage.binary_erosion(boxed, iterations=2)].all()
        assert coloured.any(0)[~ndimage.binary_dilation(boxed, np.ones((3, 3)), iterations=2)].sum() <= 24
        for label in (0, 1):
            targets = item["instances"].gt_boxes.tensor[item["instances"].gt_classes == label]
            assert coloured[label][ndimage.binary_erosion(mask_of(targets, valid.shape), iterations=2)].all()


def test_a_sample_depends_on_the_seed_and_its_number_alone(stream):
    first, again, other = stream(**EVERYTHING), stream(**EVERYTHING), stream(seed=1, **EVERYTHING)
    images = [first[index]["image"] for index in range(9)]
    assert all(torch.equal(images[index], again[index]["image"]) for index in reversed(range(9)))
    assert not any(torch.equal(images[index], other[index]["image"]) for index in range(9))


def test_an_epoch_shows_each_image_once_in_an_order_that_follows_the_seed(stream):
    def epochs(samples):
        return [[len(samples[3 * epoch + i]["instances"]) for i in range(3)] for epoch in range(6)]

    assert all(sorted(epoch) == [0, 1, 2] for epoch in epochs(stream()))
    assert epochs(stream()) != epochs(stream(seed=1))


def bent_bar(stream):
    """A red bar that starts at the left edge and has an outline, and a green box that has none."""
    bar = np.array([[0, 10], [36, 10], [36, 18], [0, 18]], float)
    samples = stream(
        [[(0, 10, 36, 18, 0), (42, 24, 58, 40, 1)]], outlines=[[bar], []], warp=1.0, vertical_flip=0.5
    )
    return replace(samples, masks=True, outlines=False)


def test_a_warp_bends_outlines_with_their_pixels_and_keeps_every_defect_in_its_box(stream):
    samples, heights = bent_bar(stream), []
    for index in range(30):
        item = samples[index]
        targets, (red, green, _) = item["instances"], item["image"].numpy() > (250 + SURFACE) / 2
        (outline,), (bar, bare) = targets.gt_masks.polygons[0], targets.gt_boxes.tensor
        mask = Mask.of_outline([outline.reshape(-1, 2)], *red.shape).pixels(*red.shape)
        assert (mask & red).sum() / (mask | red).sum() > 0.9
        for box, pixels in ((bar, red), (bare, green)):
            assert box.tolist() == pytest.approx(Mask.of_pixels(pixels).box, abs=2)
        assert bar[0] == 0 and item["valid"].all()
        heights.append(float(bar[3] - bar[1]))
    assert np.ptp(heights) > 4, "the bar did not change its shape"


def test_a_warp_follows_outlines_for_its_boxes_without_masks_too(stream):
    samples = bent_bar(stream)
    wedge = np.array([[0, 10], [36, 18], [0, 18]], float)
    samples.records = [replace(samples.records[0], outlines=[[wedge], []])]
    for index in range(10):
        assert torch.equal(
            replace(samples, masks=False)[index]["region_boxes"], samples[index]["region_boxes"]
        )


def test_a_warp_takes_a_picture_of_one_row(stream):
    item = stream([[(10, 0, 30, 1, 0)]], (64, 1), warp=1.0)[0]
    assert item["instances"].gt_boxes.tensor[0, 1::2].tolist() == [0, 1]


def test_mosaic_closes_for_the_last_share_of_the_run(stream):
    samples = stream(mosaic=1.0, close_mosaic=0.2)
    assert [samples[index]["image"].shape[1] for index in (78, 79, 80, 81)] == [64, 64, 48, 48]


def test_zoom_and_stretch_close_for_the_last_share_of_the_run(stream):
    samples = stream(LAYOUTS[1:2], scale=(0.5, 0.9), stretch=0.3, close_scale=0.2)
    whole = [samples[index]["region_boxes"].tolist() == [[30, 10, 54, 30]] for index in range(76, 84)]
    assert whole == [False] * 4 + [True] * 4


def test_tiles_are_native_a_set_share_is_empty_and_each_image_is_decoded_once(stream):
    reads, layouts = [], [[(100, 60, 110, 70, 0)], [(0, 0, 10, 10, 1), (290, 190, 300, 200, 0)]]
    samples = stream(layouts, extent=(300, 200), tiled=True, reads=reads)
    items = [samples[index] for index in range(80)]
    assert sum(not len(item["region_boxes"]) for item in items) == 20
    assert all(item["image"].shape == (3, 64, 64) for item in items)
    assert torch.cat([item["instances"].gt_boxes.area() for item in items]).median() == 100
    assert len(reads) == 2


def test_a_remnant_is_no_target_but_still_lowers_the_weight(stream):
    samples = stream([[(100, 60, 120, 80, 0), (135, 60, 155, 80, 1)]], extent=(300, 200), tiled=True)
    remnants = 0
    for index in range(100):
        item = samples[index]
        areas = (item["region_boxes"][:, 2:] - item["region_boxes"][:, :2]).prod(1)
        assert torch.equal(item["instances"].gt_boxes.tensor, item["region_boxes"][areas >= 0.3 * 400])
        remnants += (areas < 0.3 * 400).sum()
    assert remnants > 5


@pytest.mark.parametrize("scale", [0.25, 0.5, 2.0])
def test_tiles_are_cut_at_the_given_scale(stream, scale):
    samples = stream([[(200, 160, 216, 172, 0)]], extent=(640, 480), tiled=True, at=scale)
    whole = 0
    for index in range(12):
        item = samples[index]
        assert item["image"].shape == (3, 64, 64)
        for x0, y0, x1, y1 in item["instances"].gt_boxes.tensor.round().int().tolist():
            assert item["image"][0, y0:y1, x0:x1].float().mean() > 220
            whole += (x1 - x0, y1 - y0) == (16 * scale, 12 * scale)
    assert whole


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_the_region_mask_follows_the_outline(stream, augmentation):
    """The outline is the left half of a red box."""
    half = np.array([[10, 8], [25, 8], [25, 36], [10, 36]], float)
    samples = stream([[(10, 8, 40, 36, 0)]], outlines=[[half]], **augmentation)
    inside = boxed = 0
    for index in range(20):
        item = samples[index]
        mask, boxes = item["region_mask"].numpy(), mask_of(item["region_boxes"], item["valid"].shape)
        assert not (mask & ~ndimage.binary_dilation(boxes, np.ones((3, 3)), 2)).any()
        inside, boxed = inside + mask.sum(), boxed + boxes.sum()
    assert 0.4 < inside / boxed < 0.75


@pytest.mark.parametrize("tiled", [False, True])
def test_each_box_keeps_its_certainty_among_real_labels(stream, tiled):
    samples = stream(tiled=tiled, scale=(0.7, 1.8), mosaic=0.5, mixup=0.5, copy_paste=0.5)
    first, *others = samples.records
    samples.records = [replace(first, certainties=np.array([0.25, 0.5])), *others]
    pairs = set()
    for index in range(60):
        targets = samples[index]["instances"]
        certainties = targets.get_fields().get("gt_certainties", torch.ones(len(targets)))
        pairs |= set(zip(targets.gt_classes.tolist(), certainties.tolist(), strict=True))
    assert pairs == {(0, 0.25), (1, 0.5), (1, 1.0)}


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize(
    "augmentation", [{}, *AUGMENTATIONS, EVERYTHING], ids=lambda each: "+".join(each)[:30]
)
def test_masks_follow_the_pixels_and_a_bare_box_has_none(stream, augmentation, tiled):
    """Class 0 is a red ring and class 1 a green box without a shape."""
    extent = (150, 100) if tiled else (64, 48)
    y, x = np.mgrid[: extent[1], : extent[0]]
    ring = abs(np.hypot(x - 21 + (y - 22) / 3, y - 22) - 12) < 4
    shape = painted(ring, "")
    samples = stream([[(*map(int, shape.corners), 0), (48, 8, 60, 30, 1)]], extent, tiled, **augmentation)
    pixels = np.array(samples.images[0])
    pixels[..., 0] = np.where(ring, 250, SURFACE)
    record = replace(samples.records[0], outlines=[shape.outline, []])
    samples = replace(samples, records=[record], images=[pixels], masks=True, min_visible=1e-6)
    seen = 0
    for index in range(12):
        item = samples[index]
        targets, planes = item["instances"], item["image"].numpy().astype(int)
        assert torch.equal(targets.gt_masks.nonempty(), targets.gt_classes == 0)
        polygons = [points.reshape(-1, 2) for own in targets.gt_masks for points in own]
        mask, red = (
            Mask.of_outline(polygons, *planes.shape[1:]).pixels(*planes.shape[1:]),
            planes[0] - planes[2],
        )
        if augmentation.keys() & {"scale", "crop", "stretch"}:  # resizing blurs the edge
            assert (red[ndimage.binary_erosion(mask)] > 40).all()
            assert not (red[~ndimage.binary_dilation(mask, np.ones((3, 3)))] > 100).any()
        else:
            assert np.array_equal(mask, red > 40)
        seen += mask.any()
    assert seen > 5
