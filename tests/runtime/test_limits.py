"""Sizes in millimetres, and the rule's limits and zones."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from contreg_d2.data.records import ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.parts import JudgedSplit, Prediction
from contreg_d2.runtime import AcceptanceRule, Inspector, Observation
from contreg_d2.runtime.detections import Detections
from contreg_d2.runtime.limits import Limits
from contreg_d2.runtime.model_file import Description
from contreg_d2.runtime.outlines import Mask
from contreg_d2.runtime.pipeline import Pipeline
from tests.runtime.test_masks import CATEGORIES, Tracer

SIZE = HEIGHT, WIDTH = 200, 300
NAMES = [category.name for category in CATEGORIES]
SPECIFICATION = {
    "mm_per_pixel": 0.1,
    "min_length_mm": {"scratch": 5},
    "image_width": WIDTH,
    "image_height": HEIGHT,
    "zones": [
        {"name": "seal", "polygon": [[200, 0], [300, 0], [300, 110], [200, 110]]},
        {"name": "fixture", "polygon": [[150, 100], [300, 100], [300, 200], [150, 200]], "ignore": True},
    ],
}
RULE = AcceptanceRule(0.5, limits=Limits.from_json(SPECIFICATION))


def stroke(*points, width=4):
    return np.array(shapely.LineString(points).buffer(width / 2, cap_style="flat").exterior.coords)


def scratches(*polygons, masks=True):
    boxes = np.array([[*each.min(0), *each.max(0)] for each in polygons]).reshape(-1, 4)
    shapes = np.array([Mask.of_outline([each], *SIZE) for each in polygons], object) if masks else None
    return Detections(
        boxes, np.full(len(boxes), 0.9), np.ones(len(boxes), int), CATEGORIES, shapes, SIZE, 0.1
    )


def outcome(found, rule=RULE):
    return rule.judge(Observation(found)).outcome


TURN = np.linspace(0, np.pi, 100)


@pytest.mark.parametrize(
    "points",
    [
        [(20, 50), (220, 50)],
        [(20, 20), (180, 130)],
        np.column_stack([150 + 60 * np.cos(TURN), 30 + 60 * np.sin(TURN)]),
        np.column_stack([20 + 70 * TURN, 100 + 25 * np.sin(3 * TURN)]),
    ],
    ids=["straight", "slanted", "curved", "wavy"],
)
def test_a_scratch_is_measured_along_its_curve_even_with_gaps(points):
    found, length = scratches(stroke(*points)), shapely.LineString(points).length / 10
    assert found.measured_on == ["mask"]
    assert found.length_mm == pytest.approx([length], rel=0.015)
    assert (*found.width_mm, *found.area_mm2) == pytest.approx((0.4, 0.4 * length), rel=0.03)
    gaps = Mask.union(Mask.of_box((x, 0, x + 12, HEIGHT)) for x in (110, 150))
    [broken] = replace(found, shapes=np.array([found.masks[0] - gaps])).length_mm
    assert 0.99 * length <= broken < 1.05 * length


def test_a_round_pit_has_its_diameter():
    found = scratches(np.array(shapely.Point(90, 90).buffer(30).exterior.coords))
    assert (*found.length_mm, *found.width_mm) == pytest.approx((6, 6), rel=0.04)


def test_a_ragged_edge_does_not_lengthen_a_pit():
    angles = np.linspace(0, 2 * np.pi, 400)
    radii = 45 + 5 * np.cos(14 * angles)
    found = scratches(90 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))
    assert found.length_mm == pytest.approx([10], rel=0.02)


@pytest.mark.parametrize("mask", [None, Mask.union([]), Mask.of_box((20, 49, 24, 51))])
def test_without_a_fit_mask_the_box_is_measured_and_says_so(mask):
    found = replace(scratches(stroke((20, 50), (120, 50))), shapes=None if mask is None else np.array([mask]))
    [entries] = found.size_entries()
    assert entries == pytest.approx({"length_mm": 10, "width_mm": 0.4, "area_mm2": 4, "measured_on": "box"})
    with pytest.raises(UserError, match="need a scale"):
        replace(found, mm_per_pixel=0).length_mm  # noqa: B018


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param([[(20, 50), (60, 50)]], "pass", id="short"),
        pytest.param([[(20, 50), (67, 50)]], "fail", id="within the margin"),
        pytest.param([[(20, 50), (50, 50), (50, 65), (20, 65)]], "fail", id="long, in a small box"),
        pytest.param([[(0, 50), (20, 50)]], "fail", id="leaves the image"),
        pytest.param([[(20, 50), (50, 50)], [(51, 50), (80, 50)]], "fail", id="found in two pieces"),
        pytest.param([[(20, 50), (50, 50)], [(70, 50), (100, 50)]], "pass", id="two short ones"),
        pytest.param([[(190, 50), (202, 50)]], "fail", id="touches the seal"),
        pytest.param([[(185, 5), (198.4, 25)]], "fail", id="ends at the seal"),
        pytest.param([[(160, 150), (300, 150)]], "pass", id="on the fixture"),
        pytest.param([[(145, 150), (290, 150)]], "fail", id="reaches past the fixture"),
        pytest.param([[(220, 105), (230, 105)]], "fail", id="where seal and fixture overlap"),
        pytest.param([[(180, 103), (210, 130)]], "pass", id="only its box touches the seal"),
    ],
)
def test_what_counts(lines, expected):
    assert outcome(scratches(*(stroke(*line) for line in lines))) == expected


def test_a_class_without_a_limit_always_counts_and_either_limit_suffices():
    short = scratches(stroke((20, 50), (60, 50)))
    assert outcome(replace(short, labels=np.array([0]))) == "fail"
    limits = [replace(RULE.limits, min_area_mm2=area) for area in (1.6, 2.4)]
    assert [outcome(short, replace(RULE, limits=own)) for own in limits] == ["fail", "pass"]


def test_a_doubtful_measurement_counts():
    slanted = stroke((20, 20), (58, 58))
    assert outcome(scratches(slanted, masks=False)) == "fail"
    faint = replace(scratches(slanted), shapes=scratches(stroke((20, 20), (45, 45))).shapes)
    assert faint.length_mm < 4 and outcome(faint) == "fail"


def test_ignored_points():
    assert RULE.limits.ignores(np.array([[160, 150], [220, 105], [20, 20]])).tolist() == [True, False, False]


def inspector(rule, **settings):
    pipeline = Pipeline(categories=CATEGORIES, size=WIDTH, tiled=False, **settings)
    own = Inspector.around(Tracer(WIDTH), Description(pipeline, 0.5, 0.5, rule, None, ""))
    own.check_frames = False
    return own


def test_an_image_of_another_size_never_passes():
    assert inspector(RULE).judge(np.zeros(SIZE, np.uint8)).passed
    verdict = inspector(RULE).judge(np.zeros((WIDTH, HEIGHT), np.uint8), threshold=0.9)
    assert verdict.outcome == "unreadable" and "the zones are for 300 × 200 px" in verdict.reason


def test_ignored_detections_do_not_crowd_out_a_doubt():
    pixels = np.zeros(SIZE, np.uint8)
    pixels[120, 160:200:4] = pixels[180, 20:120] = 255
    rule = replace(RULE, threshold=0.95, review_threshold=0.5)
    verdict = inspector(rule, max_detections=3).judge(pixels)
    assert verdict.outcome == "review" and verdict.doubts.length_mm == pytest.approx([10], rel=0.01)


def test_edited_limits_lose_the_claim_but_a_scale_alone_does_not():
    for limits, change, claims in [
        (RULE.limits, {}, True),
        (RULE.limits, {"mm_per_pixel": 0.09}, False),
        (RULE.limits, {"zones": RULE.limits.zones[1:]}, False),
        (Limits(), {"mm_per_pixel": 0.09}, True),
    ]:
        own = inspector(AcceptanceRule(0.5, basis="An escape rate of 5 %.", limits=limits))
        own.check_frames = True
        stored = json.loads(json.dumps(replace(own.rule, limits=replace(limits, **change)).to_json()))
        own.rule = AcceptanceRule.from_json(stored)
        assert own.rule.claims == claims


def test_a_part_whose_labels_are_within_the_limits_is_good():
    predictions = []
    for line in [(20, 50), (67, 50)], [(160, 150), (290, 150)], [(20, 20), (58, 58)]:
        labels, outlines = scratches(stroke(*line)), [[stroke(*line)]]
        record = ImageRecord(1, Path("a"), "a", WIDTH, HEIGHT, labels.boxes, labels.labels, np.zeros(1, bool))
        predictions.append(Prediction(replace(record, outlines=outlines), Observation(scratches())))
    parts = JudgedSplit([each.under(RULE.limits) for each in predictions], RULE, NAMES).parts
    assert (parts.good.images, parts.defective.images, parts.per_class["scratch"].escapes) == (2, 1, 1)
    with pytest.raises(UserError, match="a: wrong size"):
        replace(predictions[0], record=replace(record, width=301)).under(RULE.limits)


def test_a_zone_from_a_mask_image_is_stored_whole(tmp_path):
    pixels = np.zeros(SIZE, np.uint8)
    pixels[20:120, 30:90], pixels[50:60, 40:50] = 255, 0
    Image.fromarray(pixels).save(tmp_path / "zone.png")
    (tmp_path / "limits.json").write_text(json.dumps({"zones": [{"mask": "zone.png", "ignore": True}]}))
    rule = AcceptanceRule(0.5, limits=Limits.read(tmp_path / "limits.json", NAMES))
    again = AcceptanceRule.from_json(json.loads(json.dumps(rule.to_json())))
    assert again == rule and (again.limits.zone_masks[0].pixels(*SIZE) == (pixels > 0)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mm_per_pixel": 0}, "needs a scale"),
        ({"min_length_mm": {"dent": 1}}, "no class 'dent'"),
        ({"min_length_mm": "2 mm"}, "must be a number"),
        ({"min_area_mm2": float("nan")}, "must be a number"),
        ({"min_lenght_mm": 2}, "unknown entry"),
        ({"margin": 10}, "must be a share"),
        ({"image_width": 0}, "need the image_width"),
        ({"image_width": 250}, "zone 1 reaches outside"),
        ({"zones": [{"polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}]}, "must be in pixels"),
        ({"zones": [{"polygon": [0, 0, 9, 0, 9, 9]}]}, "zone 1: its polygon must list"),
        ({"zones": [{"ignore": True}]}, "either a polygon or a mask"),
        (
            {"zones": [{"mask": "small.png", "ignore": "no"}], "image_width": 40, "image_height": 30},
            "true or false",
        ),
        ({"zones": [{"mask": "small.png"}]}, "has 40 × 30 px, but the zones are for 300 × 200"),
        ({"zones": [{"mask": "photo.png"}]}, "must be white in the zone"),
        ({"zones": [{"mask": "missing.png"}]}, "missing.png"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, change, message):
    Image.fromarray(np.eye(30, 40, dtype=bool)).save(tmp_path / "small.png")
    Image.linear_gradient("L").resize((WIDTH, HEIGHT)).save(tmp_path / "photo.png")
    (tmp_path / "limits.json").write_text(json.dumps(SPECIFICATION | change))
    with pytest.raises(UserError, match=f"limits.json: .*{message}"):
        Limits.read(tmp_path / "limits.json", NAMES)
