import numpy as np
import pytest

from contreg_d2.errors import UserError
from contreg_d2.runtime import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Category, Detections

FOUND = Detections(
    np.array([[0, 0, 2, 3], [10, 10, 30, 30], [11, 10, 31, 30], [50, 50, 52, 90]], float),
    np.array([0.9, 0.6, 0.5, 0.2]),
    np.array([0, 0, 1, 1]),
    [Category(4, "pit"), Category(9, "scratch")],
)


@pytest.mark.parametrize(
    ("rule", "outcome", "defects", "doubts"),
    [
        (AcceptanceRule(0.5), "fail", [0.9, 0.6, 0.5], []),
        (AcceptanceRule(0.95), "pass", [], []),
        (AcceptanceRule(0.7, min_size=4), "pass", [], []),
        (AcceptanceRule(0.95, {"scratch": 0.1}, min_size=30), "fail", [0.2], []),
        (AcceptanceRule(0.5, one_per_place=True), "fail", [0.9, 0.6], []),
        (AcceptanceRule(0.95, review_threshold=0.6), "review", [], [0.9, 0.6]),
        # The better box of that place is only a doubt, and must not hide the defect.
        (AcceptanceRule(1, {"scratch": 0.4}, 4, True, 0.3), "fail", [0.5], []),
        (AcceptanceRule(1, min_size=99, review_threshold=0), "review", [], []),
    ],
)
def test_a_rule_gives_its_verdict(rule, outcome, defects, doubts):
    verdict = AcceptanceRule.from_json(rule.to_json()).judge(Observation(FOUND))
    assert (verdict.outcome, verdict.passed) == (outcome, outcome == "pass")
    assert (verdict.defects.scores.tolist(), verdict.doubts.scores.tolist()) == (defects, doubts)


@pytest.mark.parametrize("seed", range(20))
def test_a_part_passes_exactly_if_its_score_is_below_the_rule_s_limit(seed):
    common, of_pit, review = np.random.default_rng(seed).uniform(0.1, 1, 3)
    rule = AcceptanceRule(common, {"pit": of_pit}, 4, review_threshold=review if seed % 2 else None)
    for first in range(len(FOUND) + 1):
        seen = Observation(FOUND[first:])
        assert rule.judge(seen).passed == (rule.score(seen) < rule.passes_below)


def test_a_fault_of_the_frame_is_no_pass_and_a_verdict_is_no_boolean():
    verdict = AcceptanceRule(1).judge(Observation(FOUND, "too dark"))
    assert (verdict.outcome, verdict.passed, verdict.reason) == ("unreadable", False, "too dark")
    with pytest.raises(TypeError, match="passed"):
        bool(verdict)


@pytest.mark.parametrize(
    "changes",
    [
        *({"threshold": value} for value in (50, -0.1, np.nan, "0.5", None, True)),
        {"class_thresholds": {"pit": 2}},
        {"class_thresholds": [0.5]},
        {"min_size": np.inf},
        {"one_per_place": "false"},
        {"review_treshold": 0.1},
    ],
)
def test_a_senseless_rule_is_refused(changes):
    with pytest.raises(UserError):
        AcceptanceRule.from_json({"threshold": 0.5} | changes)
