import numpy as np
import pytest
from scipy import stats

from contreg_d2.errors import UserError
from contreg_d2.evaluation.calibration import (
    RuleSettings,
    aimed_score,
    bounding_score,
    calibrate_rule,
    choose_rule,
    parts_needed,
    with_review_band,
)
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.runtime.acceptance import AcceptanceRule
from tests.evaluation.made_up import CATEGORIES, NAMES, defective, good, judged, of_part, predicted, square


def calibrated(predictions, rule, folds=(), **settings):
    return calibrate_rule(rule, RuleSettings(**settings), predictions, "test", folds=folds)


@pytest.mark.parametrize("count", [3, 10, 19, 28, 29, 60, 400])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2)])
def test_the_default_band_lets_five_per_cent_escape_at_most_on_average_and_seldom_ten(count, shape):
    samples = np.random.default_rng(0).beta(*shape, (300, count))
    escapes = stats.beta(*shape).cdf([aimed_score(sample, 0.05) for sample in samples])
    assert escapes.mean() < 0.053
    assert (escapes > 0.1).mean() < 0.085
    assert escapes.mean() > 0.045 or count < 400


def test_the_default_band_counts_parts_and_leaves_the_threshold_that_fails():
    scores = np.linspace(0.2, 0.9, 10)
    shots = [of_part(defective(s + gain), f"part{n}") for n, s in enumerate(scores) for gain in (0, 0.05) * 5]
    rule = with_review_band(AcceptanceRule(0.6), shots, "val")
    # The lowest of ten scores bounds 25.9 %, so 10 % takes 0.386 of it.
    assert (rule.threshold, rule.review_threshold) == pytest.approx((0.6, 0.2 * 0.386), abs=1e-3)
    assert "10 defective parts" in rule.basis
    assert judged(shots, rule).parts.escape_rate == 0


@pytest.mark.parametrize(
    ("predictions", "remedy"),
    [
        ([defective(0.9)] * 2, "Label more parts"),
        ([defective(0.9)] * 20 + [defective(0)], "more steps"),
        ([predicted([(square(0), 0)], [(square(100), 0, 0.9)])] * 40, "on a label in only 0 of the 40"),
    ],
)
def test_a_model_that_cannot_earn_a_pass_gives_none(predictions, remedy):
    rule = with_review_band(AcceptanceRule(0.5), predictions, "val")
    assert remedy in rule.basis
    outcomes = [verdict.outcome for verdict in judged([good(0), good(0.1), good(0.5)], rule).verdicts]
    assert outcomes == ["review", "review", "fail"]


def test_a_threshold_lies_between_scores_however_close_they_are():
    scores = [0.8, 0.8 - 1e-7, 0.8 - 2e-7, 0.7999]
    rule = calibrated([defective(0.8)] * 59 + [*map(good, scores)], AcceptanceRule(0.5), escape_rate=0.05)
    assert 0.7999 + 1e-5 < rule.threshold < 0.8 - 1e-5


def test_folds_set_the_threshold_and_the_model_s_own_parts_can_only_lower_it():
    folds = [[defective(0.6)] * 10] * 3
    sure, faint = (
        calibrated([defective(s)] * 14, AcceptanceRule(0.5), folds, escape_rate=0.1) for s in (0.9, 0.3)
    )
    assert (sure.threshold, faint.threshold) == pytest.approx((0.6, 0.3), abs=1e-3)
    assert "30 defective parts" in sure.basis
    assert "no bound" in sure.basis


@pytest.mark.parametrize(("count", "wanted"), [(59, 0.05), (29, 0.1), (100, 0.1), (1000, 0.02)])
def test_on_simulated_scores_the_bound_fails_at_most_one_time_in_twenty(count, wanted):
    scores, trials = stats.beta(3, 2), 3000
    samples = np.random.default_rng(0).beta(3, 2, (trials, count))
    rank = np.argmax(np.sort(samples[0]) == bounding_score(samples[0], wanted))
    thresholds = np.sort(samples)[:, rank : rank + 2]
    assert [bounding_score(sample, wanted) for sample in samples[:20]] == thresholds[:20, 0].tolist()
    failures, with_the_next_score = (scores.cdf(thresholds) > wanted).mean(0)
    print(f"{count} parts, {wanted:.0%} wanted: the bound fails in {failures:.1%} of {trials} trials")
    # The exact chance is known, and the simulation must agree with it to three standard errors.
    exact = stats.beta(rank + 1, count - rank).sf(wanted)
    assert exact <= 0.05 < with_the_next_score
    assert failures == pytest.approx(exact, abs=3 * (0.05 / trials) ** 0.5)


def test_too_few_parts_are_refused_with_the_number_needed():
    assert [parts_needed(rate) for rate in (0.1, 0.05, 0.01)] == [29, 59, 299]
    predictions = [defective(0.8)] * 59 + [good(0)] * 100
    assert calibrated(predictions, AcceptanceRule(0.5), escape_rate=0.05).threshold == pytest.approx(
        0.8, abs=1e-3
    )
    with pytest.raises(UserError, match=r"takes 59 defective parts.*has 58, which can bound 5\.1 %"):
        calibrated(predictions[1:], AcceptanceRule(0.5), escape_rate=0.05)


def test_pictures_of_one_part_count_once_by_the_one_nearest_to_passing():
    predictions = [of_part(defective(s), f"part{n // 2}") for n, s in enumerate((0.9, 0.3, *[0.8] * 8))]
    assert calibrated(predictions, AcceptanceRule(0.5), escape_rate=0.5).threshold == pytest.approx(
        0.3, abs=1e-3
    )
    with pytest.raises(UserError, match="has 5"):
        calibrated(predictions, AcceptanceRule(0.5), escape_rate=0.3)


def test_thresholds_move_together_or_a_review_band_opens():
    rng, rule = np.random.default_rng(1), AcceptanceRule(0.7, {"scratch": 0.35})
    predictions = [defective(rng.uniform(0.05, 1), int(rng.integers(2))) for _ in range(100)]
    moved, banded = (calibrated(predictions, rule, escape_rate=0.1, review=on) for on in (False, True))
    assert moved.class_thresholds["scratch"] == pytest.approx(moved.threshold / 2)
    assert (banded.threshold, banded.class_thresholds) == (0.7, {"scratch": 0.35})
    # Of 100, at most 4 may pass: Binomial(100, 0.1) is 4 or less with a chance of 2.4 %, 5 or less 5.8 %.
    assert [judged(predictions, own).parts.escape_rate for own in (moved, banded)] == [4, 4]
    assert "optimistic" not in moved.basis


def test_defects_that_the_rule_cannot_see_leave_no_bound():
    with pytest.raises(UserError, match="in 5 of the 5 defective parts"):
        calibrated([defective(0.9)] * 5, AcceptanceRule(0.5, min_size=41), escape_rate=0.5)


def test_each_class_gets_its_own_best_f1_unless_the_user_names_one():
    one = predicted(
        [(square(0), 0), (square(100), 1)],
        [(square(0), 0, 0.8), (square(200), 0, 0.5), (square(100), 1, 0.2), (square(300), 1, 0.1)],
    )
    matches = MatchedSplit([one.record], [one.found], CATEGORIES).matches
    assert choose_rule(RuleSettings(), 0.4, matches, NAMES[:2]) == AcceptanceRule(0.4)
    chosen = choose_rule(RuleSettings(per_class=True), 0.4, matches, NAMES[:2])
    assert chosen.class_thresholds == pytest.approx({"pit": 0.7995, "scratch": 0.1995})
    named = choose_rule(RuleSettings(per_class=True, class_thresholds={"pit": 0.3}), 0.4, matches, NAMES[:2])
    assert named.class_thresholds == pytest.approx({"pit": 0.3, "scratch": 0.1995})


def test_a_class_threshold_of_zero_survives_a_bound():
    predictions = [defective(0.3)] * 59
    rule = calibrated(predictions, AcceptanceRule(0.5, {"pit": 0}), escape_rate=0.05)
    assert (rule.threshold, rule.class_thresholds) == (0.5, {"pit": 0})
    assert judged(predictions, rule).parts.escape_rate == 0
