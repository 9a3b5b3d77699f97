import numpy as np
import pytest
from pycocotools import mask as coco
from scipy import ndimage

from contreg_d2.runtime.outlines import Mask, signed_area

HEIGHT, WIDTH = 23, 31
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own


def speckles(seed):
    random = np.random.default_rng(seed)
    return random.random((HEIGHT, WIDTH)) < random.choice([0, 0.1, 0.5, 0.9, 1])


def test_polygons_cover_the_pixels_that_pycocotools_gives():
    random = np.random.default_rng(0)
    for trial in range(300):
        polygons = [random.uniform(-8, 40, (random.integers(3, 9), 2)).round(trial % 3) for _ in range(2)]
        theirs = coco.merge(coco.frPyObjects([each.ravel().tolist() for each in polygons], HEIGHT, WIDTH))
        assert (Mask.of_outline(polygons, HEIGHT, WIDTH).pixels(HEIGHT, WIDTH) == coco.decode(theirs)).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_mask_behaves_like_its_array(seed):
    first, second = speckles(seed), speckles(seed + 100)
    a, b = Mask.of_pixels(first), Mask.of_pixels(second)
    box = Mask.of_box((3.4, 2.6, 20.5, 11.51)).pixels(HEIGHT, WIDTH)
    assert box[3:12, 3:20].all() and box.sum() == 9 * 17
    for mask, expected in [
        (a, first),
        (a & b, first & second),
        (a - b, first & ~second),
        (Mask.union([a, b]), first | second),
        (a.within((3.4, 2.6, 20.5, 11.51)), first & box),
    ]:
        assert (mask.pixels(HEIGHT, WIDTH) == expected).all()
        assert (mask.area, bool(mask)) == (expected.sum(), expected.any())
        assert (
            mask.to_rle(HEIGHT, WIDTH)["counts"].encode()
            == coco.encode(np.asfortranarray(expected))["counts"]
        )
    assert (a.moved(7, 2).pixels(5, 6, left=10, top=4) == first[2:7, 3:9]).all()
    assert (a.contains(np.argwhere(np.ones_like(first))[:, ::-1] + 0.9) == first.ravel()).all()


@pytest.mark.parametrize("seed", range(12))
def test_polygons_give_back_each_piece_and_hole(seed):
    pixels = speckles(seed)
    rings = Mask.of_pixels(pixels).polygons()
    signs = [np.sign(signed_area(ring)) for ring in rings]
    filled = [Mask.of_outline([ring], HEIGHT, WIDTH).pixels(HEIGHT, WIDTH) for ring in rings]
    assert (sum(sign * each for sign, each in zip(signs, filled, strict=True)) == pixels).all()
    assert signs.count(1) == ndimage.label(pixels, np.ones((3, 3)))[1]


def test_a_scratch_across_a_huge_image_takes_little_memory():
    corners = np.array([[0, 0], [4, 0], [50_000, 49_996], [49_996, 49_996]])
    mask = Mask.of_outline([corners], 50_000, 50_000)
    assert mask.area == pytest.approx(4 * 49_996, rel=0.01)
    assert mask.runs.nbytes <= 16 * 50_000
