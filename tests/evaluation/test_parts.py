import json
from dataclasses import asdict

import numpy as np
import pytest
from scipy.stats import binom

from contreg_d2.evaluation.paired import paired_rates
from contreg_d2.evaluation.parts import Parts, rate
from contreg_d2.evaluation.wording import part_cautions, part_findings
from contreg_d2.runtime.acceptance import AcceptanceRule
from tests.evaluation.made_up import defective, good, judged, of_part, predicted, square


def test_rates_on_a_worked_example():
    crowd = predicted([(square(0), 0)], crowd=True)
    bad = [
        defective(0.9),
        defective(0.4),
        defective(0.1, 1),
        defective(0, 2),
        defective(0, fault="blank"),
        crowd,
    ]
    fine = [good(0.6, 1), good(0.35), good(0), good(0.9, fault="blank")]
    parts = judged(bad + fine, AcceptanceRule(0.5, review_threshold=0.3)).parts
    assert (parts.escape_rate, parts.reject_rate, parts.stopped_rate) == pytest.approx((60, 100 / 3, 75))
    # Of the 5 × 3 pairs that were judged, the defective image scores higher in 6, and 2 are tied.
    assert parts.auroc == pytest.approx(100 * 7 / 15)
    assert parts.defective.verdicts == {"pass": 3, "review": 1, "fail": 1, "unreadable": 1}
    assert parts.good.verdicts == dict.fromkeys(parts.good.verdicts, 1)
    by_class = {name: tuple(asdict(own).values()) for name, own in parts.per_class.items()}
    assert by_class == {"pit": (4, 1, 0), "scratch": (1, 1, 1), "dent": (1, 1, 0)}
    assert "1 fail (scratch 1); 1 go to review; 1 are unreadable" in part_findings(parts, "test")[1]
    assert Parts.from_json(json.loads(json.dumps(asdict(parts)))) == parts


@pytest.mark.parametrize(("count", "total"), [(1, 7), (25, 60), (3, 500)])
def test_each_end_of_an_interval_leaves_the_count_a_chance_of_one_in_forty(count, total):
    low, high = np.divide(rate(count, total, total)[1], 100)
    assert [binom.sf(count - 1, total, low), binom.cdf(count, total, high)] == pytest.approx([0.025] * 2)


def test_each_point_of_the_curve_is_what_that_rule_gives():
    rng = np.random.default_rng(0)
    predictions = [
        kind(rng.uniform(0, 0.5), int(rng.integers(2)), "blank" * (rng.random() < 0.1))
        for kind in [defective, good] * 12
    ]
    curve = judged(predictions, AcceptanceRule(0.25, {"scratch": 0.5})).parts.curve
    assert len(curve) > 8
    for point in curve:
        threshold = point.threshold - 1e-9
        parts = judged(predictions, AcceptanceRule(threshold, {"scratch": 2 * threshold})).parts
        assert (point.escape_rate, point.reject_rate) == pytest.approx((parts.escape_rate, parts.reject_rate))


def test_without_good_images_the_reject_rate_is_unknown_and_the_remedy_is_named():
    parts = judged([defective(0.9)], AcceptanceRule(0.5)).parts
    assert (parts.escape_rate, parts.reject_rate, parts.reject_interval) == (0, None, None)
    assert "DATASETS.GOOD" in part_findings(parts, "test")[1]


def test_further_shots_of_the_same_parts_do_not_narrow_an_interval():
    once = [of_part(defective(score), f"part{number}") for number, score in enumerate([0.1, *[0.9] * 9])]
    single, repeated = (judged(once * shots, AcceptanceRule(0.5)).parts for shots in (1, 6))
    assert (repeated.defective.images, repeated.defective.distinct, repeated.escape_rate) == (60, 10, 10)
    assert repeated.escape_interval == pytest.approx(single.escape_interval)
    assert "60 defective images of 10 parts" in part_findings(repeated, "test")[0]


def test_frames_that_cannot_be_judged_give_no_rate_of_zero_and_count_as_stopped():
    parts = judged([defective(0, fault="too dark"), good(0, fault="too dark")], AcceptanceRule(0.5)).parts
    assert (parts.escape_rate, parts.reject_rate, parts.auroc, parts.stopped_rate) == (None, None, None, 100)


def test_a_rule_that_stops_most_good_parts_says_what_would_help():
    predictions = [defective(0.9), good(0.2), good(0.2), good(0)]
    loose, strict = (judged(predictions, AcceptanceRule(0.5, review_threshold=r)).parts for r in (0.3, 0.1))
    assert part_cautions(loose, "test") == []
    assert "more steps" in part_cautions(strict, "test")[0]


@pytest.mark.parametrize("chances", [(0.02, 0.0, 0.1), (0.05, 0.2, 0.1)])
def test_the_interval_of_a_paired_difference_covers_the_truth(chances):
    only_a, only_b, _ = chances
    kinds = np.random.default_rng(0).choice(4, (400, 50), p=[*chances, 1 - sum(chances)])
    intervals = np.array([paired_rates(k % 2 == 0, (k == 1) | (k == 2), 50).interval for k in kinds])
    truth = 100 * (only_b - only_a)
    assert ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() >= 0.93
    assert np.diff(intervals).mean() < 30
