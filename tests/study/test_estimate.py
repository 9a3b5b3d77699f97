import pytest

from contreg_d2.study import estimate
from contreg_d2.study.plan import Plan
from contreg_d2.study.spec import load_study
from tests.report.fabricated import make_truth, write_run
from tests.study.studies import write_study

ARMS = {
    "baseline": {"CONFIG": "quick/baseline.yaml"},
    "diff": {"CONFIG": "quick/diff.yaml", "SEARCH": {"MODEL.CONTINUITY.WEIGHT": [1, 2]}},
}


def plan_of(folder, data, *overrides):
    return Plan(load_study(write_study(folder, data, ARMS), overrides))


def test_one_timing_serves_every_length_and_fraction(surfaces, tmp_path):
    timer, request = estimate.Timer(), plan_of(tmp_path, surfaces).arms[0].candidates[0].request
    request |= {"SOLVER.MAX_ITER": 0, "SOLVER.EPOCHS": 40.0, "TEST.EVAL_PERIOD": 1000}
    half, whole = (timer.seconds(request | {"DATASETS.TRAIN_FRACTION": share}) for share in (0.5, 1.0))
    [pace] = timer.paces.values()
    assert 0 < 40 * pace.step_seconds == pytest.approx(whole - half)  # an epoch has two steps, and not one
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]


def test_a_time_budget_needs_no_data_and_finished_runs_do_not_count(tmp_path):
    plan = plan_of(tmp_path, "", "SOLVER.MAX_ITER", "0", "SOLVER.MAX_MINUTES", "120")
    assert "about 8 hours" in estimate.time_estimate(plan)
    write_run(plan.trials[0].folder, make_truth(), [])
    assert "about 6 hours" in estimate.time_estimate(plan)


def test_without_data_it_says_what_is_missing(tmp_path):
    assert "cannot be estimated: set DATASETS.PATH" in estimate.time_estimate(plan_of(tmp_path, ""))


def test_the_surface_model_alone_gets_no_estimate(surfaces, tmp_path):
    study = load_study(write_study(tmp_path, surfaces, {"surface": {"CONFIG": "surface/baseline.yaml"}}))
    assert "has no steps to time" in estimate.time_estimate(Plan(study))
