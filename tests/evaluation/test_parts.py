import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.stats import binom

from contreg_d2.evaluation.near_duplicates import signature
from contreg_d2.evaluation.paired import paired_rates
from contreg_d2.evaluation.parts import Parts, rate
from contreg_d2.evaluation.wording import part_cautions, part_findings
from contreg_d2.runtime.acceptance import AcceptanceRule
from tests.evaluation.made_up import defective, good, judged, predicted, square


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
    assert (parts.escape_rate, parts.reject_rate) == (50, 25)
    assert parts.defective.verdicts == {"pass": 3, "review": 1, "fail": 1, "unreadable": 1}
    assert parts.good.verdicts == dict.fromkeys(parts.good.verdicts, 1)
    by_class = {name: tuple(asdict(own).values()) for name, own in parts.per_class.items()}
    assert by_class == {"pit": (4, 1, 0), "scratch": (1, 1, 1), "dent": (1, 1, 0)}
    assert "1 to review; 1 unreadable" in part_findings(parts, "test")[1]
    assert Parts.from_json(json.loads(json.dumps(asdict(parts)))) == parts


@pytest.mark.parametrize(("count", "total"), [(1, 7), (25, 60), (3, 500)])
def test_each_end_of_an_interval_leaves_the_count_a_chance_of_one_in_forty(count, total):
    low, high = np.divide(rate(count, total)[1], 100)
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


def test_other_exposures_of_one_part_are_noticed_and_other_parts_are_not():
    rng = np.random.default_rng(0)
    surfaces = [120 + 150 * gaussian_filter(rng.normal(size=(96, 128, 1)), (2, 2, 0)) for _ in range(12)]
    for surface in surfaces:
        surface[:, :20] = 10  # the same outline on every part

    def parts_of(pictures):
        signatures = [
            signature((p + rng.normal(0, 2, p.shape)).clip(0, 255).astype(np.uint8)) for p in pictures
        ]
        return judged([replace(defective(0.9), signature=s) for s in signatures], AcceptanceRule(0.5)).parts

    assert part_cautions(parts_of(surfaces), "test") == []
    repeated = parts_of([surface * gain for surface in surfaces[:4] for gain in (0.5, 1, 1.3)])
    assert repeated.defective.distinct == 4
    assert "escape rate's interval is too narrow" in part_cautions(repeated, "test")[0]


@pytest.mark.parametrize("chances", [(0.02, 0.0, 0.1), (0.05, 0.2, 0.1)])
def test_the_interval_of_a_paired_difference_covers_the_truth(chances):
    only_a, only_b, _ = chances
    kinds = np.random.default_rng(0).choice(4, (400, 50), p=[*chances, 1 - sum(chances)])
    intervals = np.array([paired_rates(k % 2 == 0, (k == 1) | (k == 2), 50).interval for k in kinds])
    truth = 100 * (only_b - only_a)
    assert ((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])).mean() >= 0.93
    assert np.diff(intervals).mean() < 30
