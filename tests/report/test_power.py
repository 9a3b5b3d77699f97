import numpy as np
import pytest
from scipy import stats

from contreg_d2.data.dataset.splits import Fold
from contreg_d2.report.statistics import best_by_luck, detectable_gain, judge, seeds_needed, standard_error


def found(gain, seeds, comparisons):
    """The share of simulated studies, with a spread of 2, whose one real gain clears Holm's first bar."""
    test = stats.ttest_1samp(np.random.default_rng(0).normal(gain, 2, (20_000, seeds)), 0, axis=1)
    return ((test.pvalue < 0.05 / comparisons) & (test.statistic > 0)).mean()


@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (2, 500), (3, 2), (5, 1), (30, 12)])
def test_the_detectable_gain_is_found_four_times_in_five(seeds, comparisons):
    gain = detectable_gain(2 / seeds**0.5, seeds, comparisons)
    assert found(gain, seeds, comparisons) == pytest.approx(0.8, abs=0.01)


def test_that_holds_for_the_reports_own_verdict():
    studies = np.random.default_rng(0).normal(0, 2, (500, 3, 5))
    studies[:, 0] += detectable_gain(2 / 5**0.5, 5, 3)
    assert np.mean([judge(study)[0].verdict == "helps" for study in studies]) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("gain", "comparisons"), [(4, 1), (2, 1), (2, 4), (1.5, 2)])
def test_the_seeds_needed_suffice_and_one_fewer_does_not(gain, comparisons):
    seeds = seeds_needed(gain, 2, comparisons)
    assert found(gain, seeds - 1, comparisons) < 0.795 < found(gain, seeds, comparisons)


def test_the_seeds_needed_have_a_floor_and_a_ceiling():
    assert [seeds_needed(gain, 1, 1) for gain in (1e4, 1, 0.01)] == [2, 10, None]


@pytest.mark.parametrize(("baselines", "arms", "seeds"), [(1, 2, 5), (1, 12, 3), (4, 2, 5)])
def test_luck_is_what_the_best_arm_gains_in_studies_without_an_effect(baselines, arms, seeds):
    scores = np.random.default_rng(1).normal(60, 1.5, (4000, baselines, 1 + arms, seeds))
    differences = scores[:, :, 1:] - scores[:, :, :1]
    best = differences.mean(-1).max((1, 2))
    errors = differences.std(-1, ddof=1) / seeds**0.5
    told = [best_by_luck(study.tolist(), seeds) for study in errors[:300]]
    assert np.mean([luck.expected for luck in told]) == pytest.approx(best.mean(), rel=0.12)
    assert 0.015 < np.mean(best[:300] > [luck.rare for luck in told]) < 0.085


def least_squares(x, y, new):
    turned = x.transpose(0, 2, 1)
    return (new @ np.linalg.solve(turned @ x, turned @ y[..., None]))[..., 0]


def nearest_neighbour(x, y, new):
    return np.take_along_axis(y, abs(new[:, :, None, 0] - x[:, None, :, 0]).argmin(-1), 1)


@pytest.mark.parametrize(
    ("learner", "folds", "fraction"),
    [
        (least_squares, 3, 1),
        (least_squares, 5, 1),
        (least_squares, 5, 0.25),
        (nearest_neighbour, 3, 1),
        (nearest_neighbour, 10, 1),
    ],
)
def test_the_interval_over_folds_covers_the_true_gain_of_a_real_learner(learner, folds, fraction):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 90, 5))
    y = np.sign(0.3 * x[..., 0] + rng.normal(size=x.shape[:2]))

    def gain(fold):
        """The learner's accuracy on each data set, less that of the true rule."""
        splits = np.array([Fold(fold, folds).split_of(image % folds) for image in range(90)])
        train, test = rng.permutation(np.flatnonzero(splits == "train")), splits == "test"
        train = train[: round(fraction * len(train))]
        guess = np.sign(learner(x[:, train], y[:, train], x[:, test]))
        return ((guess - np.sign(x[:, test, 0])) * y[:, test] / 2).mean(1)

    studies = np.transpose([gain(fold) for fold in range(folds)])

    def coverage(estimates):
        low, high = np.transpose([estimate.interval for estimate in estimates if estimate.interval])
        return ((low < studies.mean()) & (studies.mean() < high)).mean()

    plain, corrected = coverage(judge(studies)), coverage(judge(studies, folds))
    print(f"{learner.__name__}, {folds} folds, {fraction:.0%}: plain {plain:.1%}, corrected {corrected:.1%}")
    # The correction errs on the wide side, and most where as many images test as train.
    assert 0.95 < corrected < (0.999 if folds == 3 else 0.995)


def test_folds_that_correlate_by_their_share_of_the_images_get_95_per_cent():
    rng = np.random.default_rng(0)
    # Of five folds, one is test and three are train.
    studies = 0.25**0.5 * rng.normal(size=(4000, 1)) + 0.75**0.5 * rng.normal(size=(4000, 5))
    plain, corrected = (np.mean([np.prod(e.interval) < 0 for e in judge(studies, folds)]) for folds in (0, 5))
    print(f"correlated folds: plain {plain:.1%}, corrected {corrected:.1%}")
    assert plain < 0.9 and corrected == pytest.approx(0.95, abs=0.01)


def test_missing_folds_widen_the_interval_but_leave_the_overlap():
    assert standard_error([1, 3], folds=5) == pytest.approx((2 * (1 / 2 + 1 / 3)) ** 0.5)
