import numpy as np
import pytest
from scipy import stats

from contreg_d2.report.statistics import holm, judge

STUDIES = 2000


def simulate(seeds, effects, spreads=1.0, studies=STUDIES):
    """Verdicts, studies × arms. The arms share one noisy baseline, and each seed lifts or sinks them all."""
    rng = np.random.default_rng(0)
    luck = rng.normal(60, 3, (studies, 1, seeds))
    baseline = luck + rng.normal(0, 1, (studies, 1, seeds))
    noise = rng.normal(0, 1, (studies, len(effects), seeds)) * np.reshape(spreads, (-1, 1))
    arms = luck + np.reshape(effects, (-1, 1)) + noise
    return np.array([[estimate.verdict for estimate in judge(study)] for study in arms - baseline])


def test_interval_and_p_are_those_of_a_paired_t_test():
    arm, baseline = np.array([61.0, 58.5, 63.2, 60.1]), np.array([59.0, 58.9, 60.0, 57.7])
    (estimate,) = judge([arm - baseline])
    reference = stats.ttest_rel(arm, baseline)
    assert estimate.interval == pytest.approx(tuple(reference.confidence_interval()))
    assert estimate.adjusted_p == pytest.approx(reference.pvalue)


def test_holm_steps_down_and_stays_in_order():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize(
    ("seeds", "arms", "spreads"), [(2, 2, 1), (3, 1, 1), (3, 12, 1), (5, 4, 1), (5, 4, [0.2, 1, 3, 10])]
)
def test_with_no_effect_about_one_study_in_twenty_at_most_finds_any(seeds, arms, spreads):
    rate = (simulate(seeds, [0] * arms, spreads) != "cannot tell").any(1).mean()
    print(f"{seeds} seeds, {arms} arms, spreads {spreads}: false findings in {rate:.1%} of studies")
    assert 0.025 < rate < 0.05 + 2.5 * (0.05 * 0.95 / STUDIES) ** 0.5


@pytest.mark.parametrize(("seeds", "least"), [(3, 0.15), (5, 0.7), (10, 0.99)])
def test_real_effects_are_found_and_bring_no_false_ones(seeds, least):
    verdicts = simulate(seeds, [3, -3, 0, 0], studies=1000)
    helps, hurts = (verdicts[:, 0] == "helps").mean(), (verdicts[:, 1] == "hurts").mean()
    print(f"{seeds} seeds: +3 is found in {helps:.0%} of studies, -3 in {hurts:.0%}")
    assert min(helps, hurts) > least
    assert (verdicts[:, 2:] != "cannot tell").any(1).mean() < 0.06


def test_one_seed_gives_no_verdict_however_large_the_gain():
    one, none = judge([[40.0], []])
    assert (one.mean, one.interval, one.verdict) == (40, None, "no verdict")
    assert (none.mean, none.verdict) == (None, "no verdict")


def test_equal_differences_are_not_certainty():
    assert [estimate.verdict for estimate in judge([[0.0, 0.0], [2.5, 2.5, 2.5]])] == ["cannot tell"] * 2


def test_a_comparison_whose_runs_failed_still_raises_the_bar():
    borderline = [1.0, 1.5, 2.1]
    assert judge([borderline])[0].verdict == "helps"
    assert judge([borderline, []])[0].verdict == "cannot tell"
