"""How a surface map joins the detections in a verdict."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import logistic

from contreg_d2.errors import UserError
from contreg_d2.runtime.acceptance import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.limits import Limits, Zone
from contreg_d2.runtime.surface import Surface, SurfaceMap, cells_in

TAILS = {"detector": [-4.0, -3.0], "Memory": [0.0, 1.0], "Probe": [0.0, 1.0]}
RULE = AcceptanceRule(0.5, review_suspicion=4.0)


def seen(memory=0.0, probe=0.0, score=0.0, box=(50, 30, 60, 40)):
    """A 100 px image whose cell from (50, 30) to (60, 40) has these scores, and a detection."""
    scores = {name: np.zeros((10, 10)) for name in ("Memory", "Probe")}
    scores["Memory"][3, 5], scores["Probe"][3, 5] = memory, probe
    found = Detections(np.array([box], float), np.array([score]), np.array([0]), [Category(7, "pit")])
    found = replace(found.above(0.001), image_size=(100, 100))
    return Observation(found, surface=SurfaceMap(scores, (100, 100), TAILS))


def test_suspicion_is_that_of_the_product_of_tail_probabilities():
    tails = [logistic.sf(value, scale=1 / math.log(9)) for value in (1.0, 2.0, math.log(0.1 / 0.9) + 4)]
    assert tails[0] == pytest.approx(0.1)
    assert RULE.score(seen(1.0, 2.0, 0.1)) == pytest.approx(-math.log10(math.prod(tails)))


def test_three_weak_signs_stop_a_part_that_none_would_stop_alone():
    assert all(
        RULE.judge(seen(**{k: v})).passed for k, v in {"memory": 1.4, "probe": 1.4, "score": 0.1}.items()
    )
    verdict = RULE.judge(seen(1.4, 1.4, 0.1))
    assert verdict.outcome == "review" and verdict.doubts.names == ["pit"]


def test_the_memory_alone_stops_a_new_kind_and_names_its_place():
    assert RULE.judge(seen(probe=2.5)).passed
    verdict = RULE.judge(seen(memory=2.5))
    assert verdict.outcome == "review" and not verdict.defects
    assert verdict.doubts.to_coco(1)[0] | {"score": 0} == {
        "image_id": 1, "category_id": 8, "bbox": [50, 30, 10, 10], "score": 0
    }  # fmt: skip
    assert verdict.doubts.names == verdict.regions.names == ["unknown"]
    failed = replace(RULE, fail_suspicion=4.5).judge(seen(memory=2.5))
    assert failed.outcome == "fail" and failed.defects.names == ["unknown"]


def test_only_a_place_without_a_detection_is_unknown():
    assert not RULE.judge(seen(9, 9, 0.9)).doubts
    verdict = RULE.judge(seen(9, 9, 0.9, box=(0, 0, 10, 10)))
    assert (verdict.outcome, verdict.defects.names, verdict.doubts.names) == ("fail", ["pit"], ["unknown"])


@given(
    st.floats(-2, 6), st.floats(-2, 6), st.floats(0, 1), st.sampled_from([None, 0.0, 0.2]), st.floats(0, 9)
)
def test_a_part_passes_exactly_if_its_score_is_below_the_limit(memory, probe, score, band, limit):
    own, rule = seen(memory, probe, score), replace(RULE, review_threshold=band, review_suspicion=limit)
    assert rule.judge(own).passed == (rule.score(own) < rule.passes_below)
    assert rule.judge(own).passed <= replace(rule, review_suspicion=None).judge(own).passed


def test_an_ignored_zone_hides_only_cells_that_lie_wholly_in_it():
    def rule(right):
        zone = Zone(ignore=True, polygon=[[0, 0], [right, 0], [right, 100], [0, 100]])
        return replace(RULE, limits=Limits(image_width=100, image_height=100, zones=[zone]))

    assert rule(65).judge(seen(9, 9)).passed and not rule(55).judge(seen(9, 9)).passed


def test_a_sure_detection_that_is_too_small_to_count_explains_its_place():
    rule = replace(RULE, min_size=20)
    assert rule.judge(seen(9, 9, 0.9)).passed
    assert not rule.judge(seen(9, 9, 0.3)).passed
    assert not rule.judge(seen(9, 9, 0.9, box=(0, 0, 10, 10))).passed


def test_a_joined_rule_never_judges_without_the_surface():
    with pytest.raises(UserError, match="needs a surface model"):
        RULE.judge(replace(seen(), surface=None))
    with pytest.raises(UserError, match="review_suspicion must be a number"):
        replace(RULE, review_suspicion=math.nan)


@given(st.lists(st.integers(0, 60), min_size=4, max_size=4))
def test_the_covered_share_of_a_cell_is_that_of_its_pixels(edges):
    (x0, x1), (y0, y1) = sorted(edges[:2]), sorted(edge // 2 for edge in edges[2:])
    pixels = np.zeros((30, 60))
    pixels[y0:y1, x0:x1] = 1
    expected = pixels.reshape(3, 10, 5, 12).mean((1, 3))
    assert cells_in(np.array([x0, y0, x1, y1], float), (30, 60), (3, 5)) == pytest.approx(expected, abs=1e-6)


def brightest(planes):
    return planes[0].reshape(planes.shape[1] // 14, 14, -1, 14).max((1, 3)).reshape(1, -1)


def test_tiles_give_each_cell_of_a_large_image_its_own_score():
    cells = np.random.default_rng(0).integers(0, 256, (70, 45), np.uint8)
    image = np.kron(cells, np.ones((14, 14), np.uint8))[:, :, None]
    assert (Surface(brightest, ["Memory"], 1.0).look(image).scores["Memory"] == cells).all()


def test_a_large_image_does_not_dilute_a_small_defect():
    for side, (row, column) in product((40, 400), [(0, 0), (20, 35)]):
        scores = np.zeros((side, side))
        scores[row : row + 4, column : column + 3] = 5
        assert SurfaceMap({"Memory": scores}, (side, side), TAILS).levels(0)["Memory"] == 5


def test_scores_that_are_not_numbers_pass_nothing():
    with pytest.raises(UserError, match="not numbers"):
        Surface(lambda planes: brightest(planes) * np.nan, ["Memory"], 1.0).look(
            np.zeros((56, 56, 1), np.uint8)
        )
