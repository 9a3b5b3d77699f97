from dataclasses import replace

import numpy as np
import pytest

from contreg_d2.data.dataset.advice import Advice, advise
from tests.data.exports import record


@pytest.mark.parametrize(
    ("image", "box", "size", "tiled"),
    [
        ((200, 200), 80, 160, False),
        ((400, 300), 10, 384, False),
        ((2000, 1000), 100, 288, False),
        ((15_260, 5_453), 19, 192, True),
        ((15_260, 5_453), 200, 320, True),
        ((60_000, 5_453), 600, 640, True),
        ((18_000, 5_453), 600, 416, False),
    ],
)
def test_size_and_tiling_at_the_images_own_scale(image, box, size, tiled):
    advice = advise([record("a", [0, 0, box, box], size=image)])
    assert (advice.size, advice.tiled, advice.scale) == (size, tiled, 1)


@pytest.mark.parametrize(
    ("image", "box", "expected"),
    [
        ((200, 200), (80, 150), Advice(160, False, 20, 1, 1.0, (8, 16, 32))),
        ((640, 640), (30, 30), Advice(160, True, 20, 1, 0.5, (8, 16))),
        ((640, 640), (5, 5), Advice(160, True, 20, 1, 1.0, (4, 8, 16))),
        ((2048, 512), (2000, 3), Advice(256, True, 20, 1, 1.0, (4, 8, 16, 32), boxes_fit=False)),
    ],
)
def test_scale_crop_and_levels_follow_the_shorter_side(image, box, expected):
    assert advise([record("a", [0, 0, *box], size=image)], scale=0) == expected


def network_sides(advice, records):
    """The shorter side of each record's first box, as the network sees it."""
    factors = [advice.scale if advice.tiled else advice.size / max(r.width, r.height) for r in records]
    return np.array([min(r.boxes[0, 2:]) * factor for r, factor in zip(records, factors, strict=True)])


@pytest.mark.parametrize("scale", [0, 1])
def test_each_box_is_judged_against_its_own_image(scale):
    records = [record("a", [0, 0, 24, 24], size=(side, side)) for side in [200] * 6 + [3000] * 4]
    assert network_sides(advise(records, scale=scale), records).min() >= 14


@pytest.mark.parametrize("scale", [0, 1])
def test_a_rare_thin_class_stays_visible(scale):
    common = [record("a", [0, 0, 300, 300], size=(2048, 512)) for _ in range(30)]
    records = [*common, replace(record("b", [0, 0, 2000, 3], size=(2048, 512)), classes=np.array([1]))]
    assert network_sides(advise(records, scale=scale), records).min() >= 2.8


def test_no_boxes():
    assert advise([record("a", size=(5000, 300))]) == Advice(512, False, 20, 0)
    assert advise([]) == Advice(160, False, 20, 0)


def test_queries_outnumber_the_boxes():
    advice = advise([record("a", [[0, 0, 30, 30]] * 150)])
    assert (advice.most_boxes, advice.queries) == (150, 300)


@pytest.mark.parametrize("seed", range(3))
def test_the_fullest_tile_is_the_one_that_trying_every_place_finds(seed):
    corners = np.random.default_rng(seed).integers(0, 590, (60, 2))
    advice = advise([record("a", np.hstack([corners, corners + 8]), size=(600, 600))])
    places = np.arange(-advice.size, 600, 0.5)[:, None]
    across, down = (((places < starts + 8) & (starts < places + advice.size)) * 1.0 for starts in corners.T)
    assert advice.tiled
    assert advice.most_boxes == (across @ down.T).max()


def test_masks_keep_a_slanted_scratch_as_thick_as_a_mask_needs():
    scratch = np.array([[0, 0], [200, 200], [196, 204], [-4, 4]], float) + 4  # 5.5 px thick
    records = [replace(record("a", [0, 4, 204, 208], size=(4000, 4000)), outlines=[[scratch]])]
    assert advise(records, scale=0, tiled=True).scale < 0.2
    assert 3 <= 5.5 * advise(records, scale=0, tiled=True, masks=True).scale < 3.5
