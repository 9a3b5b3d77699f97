import shutil

import numpy as np
import pytest

from contreg_d2.errors import UserError
from contreg_d2.files import write_json
from contreg_d2.report.comparison import FRACTION_KEY, Arm, Comparison
from contreg_d2.report.findings import cautions, findings
from contreg_d2.report.pages import write_report
from contreg_d2.report.statistics import detectable_gain, seeds_needed
from contreg_d2.report.tables import overview_table
from contreg_d2.runs.finished import Run
from tests.report.fabricated import make_detections, make_truth, write_run

TRUTH = make_truth()


@pytest.fixture
def arm(tmp_path_factory):
    def make(name, scores, condition=(), truth=TRUTH, detections=(), **options):
        folder = tmp_path_factory.mktemp("arm")
        runs = {
            seed: Run(write_run(folder / str(seed), truth, detections, seed, {"test": score}, **options))
            for seed, score in scores.items()
        }
        return Arm(name, runs, condition)

    return make


def test_runs_pair_by_seed_so_a_small_gain_shows_through_large_seed_noise(arm):
    arms = [arm("base", {0: 30, 1: 50, 2: 70, 3: 10}), arm("new", {2: 71.1, 0: 31, 1: 50.9, 9: 99})]
    (gain,) = Comparison("", arms, "base").gains
    assert sorted(gain.differences) == pytest.approx([0.9, 1, 1.1])
    assert gain.estimate.verdict == "helps"


def test_each_condition_has_its_baseline_and_averages_keep_one_value_a_seed(arm):
    arms = []
    for detector, fraction, level, gains in [
        ("a", 1.0, 70, (1, 2)),
        ("b", 1.0, 40, (3, 6)),
        ("a", 0.5, 50, (7, 9)),
        ("b", 0.5, 20, (1, 1)),
    ]:
        condition = (("detector", detector), (FRACTION_KEY, fraction))
        arms.append(arm("base", {0: level, 1: level}, condition))
        arms.append(arm("new", {seed: level + gain for seed, gain in enumerate(gains)}, condition))
    comparison = Comparison("", arms, "base")
    assert [gain.differences for gain in comparison.gains] == [[1, 2], [3, 6], [7, 9], [1, 1], [2, 4], [4, 5]]
    table = overview_table(comparison)
    assert table.header == ["", "100 %: base", "100 %: new", "50 %: base", "50 %: new"]
    assert table.rows[1] == ["b", "40.0 / 0.0", "44.5 / 0.0", "20.0 / 0.0", "21.0 / 0.0"]


def test_runs_scored_on_other_boxes_are_not_compared(arm):
    arms = [arm("base", {0: 1, 1: 2, 2: 3}), arm("new", {0: 51, 1: 52.1, 2: 53}, truth=make_truth(seed=1))]
    comparison = Comparison("", arms, "base")
    assert comparison.gains[0].estimate.verdict == "no verdict"
    assert any("different images or boxes: new" in note for note in cautions(comparison))


def test_without_a_test_split_the_report_says_that_val_runs_high(arm):
    comparison = Comparison("", [arm(name, {0: 1}, splits=("val",)) for name in ("base", "new")], "base")
    assert any("no test split" in note for note in cautions(comparison))
    assert "no verdict from one seed" in findings(comparison)[0]


def test_the_interval_over_images_is_paired_and_follows_the_size_of_the_test_set(arm):
    widths = []
    for images in (30, 270):
        truth = make_truth(images)
        weak, strong = make_detections(truth, 0.5, seed=1), make_detections(truth, 0.9, seed=2)
        found = {"base": weak, "twin": weak, "new": strong}
        arms = [arm(name, {0: 0}, truth=truth, detections=found[name]) for name in found]
        twin, new = Comparison("", arms, "base").gains
        assert twin.image_interval == (0, 0)
        base_ap, _, new_ap = (one.scores("val", "AP50")[0] for one in arms)
        assert new.image_interval[0] < new_ap - base_ap < new.image_interval[1]
        widths.append(np.ptp(new.image_interval))
    assert 2 < widths[0] / widths[1] < 4.5


def test_folds_pair_by_seed_and_repeats_of_a_fold_count_once(arm, tmp_path):
    def folded(name, scores, shift=0):
        runs = {}
        for seed, score in enumerate(scores):
            fold = (seed + shift) % 3
            runs |= arm(name, {seed: score}, truth=make_truth(seed=fold), fold=fold).runs
        return Arm(name, runs)

    arms = [
        folded("base", [10, 40, 70] * 2),
        folded("new", [11, 44, 72, 13, 44, 74]),
        folded("off", [9] * 6, 1),
    ]
    comparison = Comparison("", arms, "base")
    gain, other = comparison.gains
    assert (gain.differences, gain.seeds) == ([2, 4, 3], 6)
    assert gain.estimate.error == pytest.approx((1 / 3 + 1 / 1) ** 0.5)
    assert comparison.mismatched == [arms[2]] and not other.differences
    page = write_report(comparison, tmp_path).read_text(encoding="utf-8")
    assert "95 % over folds" in page and "over seeds</th>" not in page and "would need at least" in page


def test_seeds_that_all_test_one_fold_are_no_cross_validation(arm):
    comparison = Comparison("", [arm("base", {0: 1, 1: 2}, fold=1), arm("new", {0: 2, 1: 5}, fold=1)], "base")
    assert (comparison.folds, comparison.gains[0].differences) == (0, [1, 3])


def test_the_report_says_what_it_could_detect_and_what_luck_would_give(arm, tmp_path):
    scores = {"base": (50, 50, 50), "a": (50, 51, 52), "b": (48, 49, 50)}
    comparison = Comparison("", [arm(name, dict(enumerate(own))) for name, own in scores.items()], "base")
    smallest, seeds = detectable_gain(3**-0.5, 3, 2), seeds_needed(1, 1, 2)
    *_, power, luck = findings(comparison)
    assert f"gain of {smallest:+.1f} AP50" in power and f"+1 would need {seeds} seeds" in power
    # The larger of two normal values averages 1/√π of their spread, which is 1/√6 here.
    assert "best of 2 gains would be +0.2 on average" in luck and luck.endswith("The best here is +1.0.")
    write_report(comparison, tmp_path)
    assert f"{smallest:.6g}" in (tmp_path / "summary.csv").read_text()


@pytest.mark.parametrize(("minutes", "warned"), [((5, 5.5), False), ((5, 8), True), ((5, None), False)])
def test_arms_with_a_time_budget_should_have_used_it_alike(arm, minutes, warned):
    arms = [arm(name, {0: 1}, minutes=own) for name, own in zip("ab", minutes, strict=True)]
    assert any("equally long" in note for note in cautions(Comparison("", arms, "a"))) == warned


def test_a_report_replaces_its_own_files_and_keeps_those_of_one_without_a_record(arm, tmp_path):
    def report(score):
        write_report(Comparison("", [arm("base", {0: 1}), arm(f"new{score}", {0: score})], "base"), folder)

    folder = tmp_path / "report"
    report(2)
    report(3)
    assert "new3" in (folder / "tables.tex").read_text()
    assert '">../../arm' in (folder / "report.html").read_text(encoding="utf-8")
    (folder / "tables.tex").write_text("mine")
    with pytest.raises(UserError, match=r"would overwrite your tables\.tex"):
        report(4)
    assert "new3" in (folder / "summary.csv").read_text()
    shutil.rmtree(folder / ".contreg")
    report(4)
    assert (folder / "kept/tables.tex").read_text() == "mine" and "new4" in (
        folder / "tables.tex"
    ).read_text()


def test_images_are_drawn_by_the_parts_that_a_run_stored(arm):
    def parts(*arms):
        return next(iter(Comparison("", arms, "base").test_sets.values())).tolist()

    base, new = arm("base", {0: 30}), arm("new", {0: 31})
    names = base.runs[0].evaluation("test").image_names
    assert parts(base, new) == list(range(12))
    assert len(set(parts(arm("base", {0: 30}, group=r"part\d")))) == 3
    stored = {"format_version": 1, "splits": {"test": names}, "parts": dict.fromkeys(names[:5], names[0])}
    write_json(new.runs[0].files.splits, stored)
    assert parts(base, new) == [0, 0, 0, 0, 0, *range(1, 8)]


def test_runs_whose_test_split_leaks_are_counted_in_a_caution(arm):
    arms = [arm("base", {0: 30, 1: 31}), arm("new", {0: 31, 1: 33})]
    files = arms[1].runs[0].files
    results, figures = files.read_results(), ("AP", "AP50", "escape_rate", "stopped_rate", "auroc")
    results["test"]["without_leaks"] = {"leaked": 2, "images": 10, **dict.fromkeys(figures)}
    write_json(files.results, results)
    assert any("In 1 of 4 runs, test shows parts" in note for note in cautions(Comparison("", arms, "base")))
