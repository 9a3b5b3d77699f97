import cv2
import numpy as np
import pytest

from contreg_d2.data.dataset.likeness import (
    SIGNATURE_BYTES,
    find_alike,
    group_alike,
    signature,
)
from contreg_d2.runtime.imaging.images import read_image
from tests.data.exports import write_pixels
from tests.data.shots import shot, texture


@pytest.fixture(scope="module")
def many():
    return [signature(texture(key, 32).astype(np.uint8)) for key in range(1101)]


def groups(images):
    return group_alike([signature(image) for image in images]).tolist()


def shots_of(parts, count, **changes):
    random = np.random.default_rng(0)
    return [shot(part, random, **changes) for part in parts for _ in range(count)]


def in_fixture(key, side):
    pixels = texture("fixture", 160, contrast=30)
    middle = slice(80 - side // 2, 80 + side // 2)
    pixels[middle, middle] = texture(key, side, contrast=6)
    return pixels


def board(defect):
    """Parts that are all the same, but for the place of a spot."""
    pixels = 90 + 100 * cv2.GaussianBlur((texture("board", 160) > 128).astype(np.float32), (0, 0), 1)
    return cv2.circle(pixels, (30 + 25 * (defect % 5), 30 + 25 * (defect // 5)), 4, 0, -1)


def test_shots_are_grouped_through_exposure_noise_shifts_turns_and_jpeg():
    images = shots_of(map(texture, range(8)), 4, shift=0.04, degrees=3)
    for index, image in enumerate(images):
        turned = np.ascontiguousarray(np.rot90(image[:, :: 1 if index % 8 < 4 else -1], index))
        images[index] = cv2.imdecode(cv2.imencode(".jpg", turned[:: 1 if index % 3 else -1])[1], 0)
    assert groups(images) == np.repeat(range(8), 4).tolist()


@pytest.mark.parametrize("noise", [1, 8])
def test_more_shots_of_a_part_than_neighbours_are_searched(noise):
    assert groups(shots_of(map(texture, "ab"), 30, noise=noise)) == [0] * 30 + [1] * 30


def test_crops_of_one_view_are_one_part():
    whole, other = shots_of([texture(key, 200) for key in "ab"], 1)
    crops = [whole, whole[:, 55:], other, other[20:170, 5:]]
    assert group_alike(list(map(signature, crops)), suspects=[(0, 1), (1, 2), (2, 3)]).tolist() == [
        0,
        0,
        1,
        1,
    ]


def test_bursts_of_one_part_find_each_other():
    poses = shots_of([texture("a")], 2, shift=0.04)
    assert groups(shots_of([*poses, texture("b")], 20, shift=0, degrees=0)) == [0] * 40 + [1] * 20


@pytest.mark.parametrize(("side", "parts", "count"), [(80, 16, 2), (40, 16, 2), (60, 5, 1)])
def test_different_parts_in_one_fixture_stay_apart(side, parts, count):
    images = shots_of([in_fixture(key, side) for key in range(parts)], count, shift=0.01, degrees=0.3)
    assert groups(images) == np.repeat(range(parts), count).tolist()


def test_parts_of_one_design_differ_by_their_defects():
    assert groups(shots_of(map(board, range(15)), 2, shift=0, degrees=0)) == np.repeat(range(15), 2).tolist()


def test_a_part_that_changes_slowly_is_one_part_among_others_of_its_design():
    def worn(key, step):
        wear = np.cos(step / 8) * texture((key, "new")) + np.sin(step / 8) * texture((key, "old"))
        return 128 + texture("design", contrast=15) - 128 + wear - wear.mean()

    images = shots_of([worn(key, step) for key in range(6) for step in range(10)], 1)
    assert groups(images) == np.repeat(range(6), 10).tolist()


def flat(level, noise, square):
    random = np.random.default_rng(level)
    pixels = 100 + level + random.normal(0, noise, (64, 64))
    pixels[10 + level % 4 :, 12 + level % 3 :][:square, :square] = 30
    return pixels.round().astype(np.uint8)


@pytest.mark.parametrize(
    "image",
    [
        lambda n: flat(n, 0, 0),
        lambda n: flat(n, 2, 0),
        lambda n: flat(n, 2, 12),
        lambda n: texture(n).astype(np.uint8),
        lambda n: np.random.default_rng(n).integers(0, 256, (20, 40), np.uint8),
        lambda n: np.random.default_rng(n).integers(0, 256, (1 + n % 9, 4), np.uint8),
    ],
    ids=["flat", "noise", "one mark", "texture", "small", "tiny"],
)
def test_unrelated_images_stay_apart(image):
    assert groups(map(image, range(40))) == list(range(40))


def test_find_alike_tells_copies_from_other_shots(tmp_path):
    parts = shots_of([texture(key, 160) for key in range(6)], 1)
    known = [signature(part) for part in parts[:5]]
    asked = [
        signature(read_image(write_pixels(tmp_path / "a.jpg", parts[3]))),
        signature(cv2.resize(parts[1], (100, 120), interpolation=cv2.INTER_AREA)),
        signature(np.dstack([parts[4]] * 3)),
        signature(shots_of([parts[2] * 0.7], 1)[0]),
        signature(parts[0].astype(np.uint16) * 16),
        signature(parts[0][::-1]),
        signature(parts[5]),
    ]
    assert {(each.shape, each.dtype.name) for each in asked} == {((SIGNATURE_BYTES,), "uint8")}
    assert find_alike(asked, known).tolist() == [3, 1, 4, 2, 0, 0, -1]
    assert find_alike(asked, np.array(known), copies_only=True).tolist() == [3, 1, 4, -1, -1, -1, -1]


@pytest.mark.parametrize("count", [1, 5, 16, 17, 1100])
def test_any_number_of_known_images_can_be_searched(count, many):
    assert find_alike(many[-1:], many[:count], copies_only=True).tolist() == [-1]
    again = signature(texture(count - 1, 32).astype(np.uint8) + 1)
    assert find_alike([again], many[:count], copies_only=True).tolist() == [count - 1]


def test_a_part_with_a_spot_is_no_copy_of_it_without():
    spotted = cv2.circle(texture("a").astype(np.uint8), (40, 50), 2, 30, -1)
    assert find_alike([signature(spotted)], [signature(texture("a").astype(np.uint8))], True).tolist() == [-1]


def test_nothing_to_compare():
    one = [signature(np.zeros((1, 1), np.uint8))]
    assert [group_alike(each).tolist() for each in ([], one, one * 3)] == [[], [0], [0, 0, 0]]
    assert [find_alike(*pair).tolist() for pair in (([], one), (one, []), (one, one))] == [[], [-1], [0]]
