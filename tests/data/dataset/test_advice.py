import numpy as np
import pytest

from contreg_d2.data.dataset.advice import Advice, advise
from tests.data.exports import record


@pytest.mark.parametrize(
    ("image", "box", "size", "tiled"),
    [
        ((200, 200), 80, 160, False),
        ((400, 300), 10, 416, False),
        ((2000, 1000), 100, 416, False),
        ((15_260, 5_453), 19, 192, True),
        ((15_260, 5_453), 200, 320, True),
        ((30_000, 5_453), 600, 640, True),
        ((18_000, 5_453), 600, 608, False),
    ],
)
def test_size_and_tiling(image, box, size, tiled):
    assert advise([record("a", [0, 0, box, box], size=image)]) == Advice(size, tiled, 20, 1)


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
