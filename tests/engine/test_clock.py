"""Time budgets and forecasts, on made-up times."""

import re
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.config import load_config
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.engine.schedule import Clock, Schedule
from contreg_d2.engine.trainer import Trainer
from contreg_d2.runtime.pipeline import Pipeline
from tests.tiny import StopAt, logged, pairs, read_json, tiny_run


def simulate(step_seconds, validation, settings=None):
    """Ten minutes' budget. Returns the seconds used, with the test split, and each step's rate."""
    cfg = load_config("dense/r18_baseline.yaml", pairs({"SOLVER.MAX_MINUTES": 10} | (settings or {})))
    schedule = Schedule.from_config(cfg, 800, 100, 100)
    clock, used, pending, rates = Clock(schedule), 0.0, 0.0, []
    while clock.done < clock.length:
        rates.append(schedule.rate_factor(clock.done, clock.progress))
        seconds = step_seconds(used)
        clock.advance(seconds, pending)
        pending = validation * clock.validation_due
        used += seconds + pending
    assert pending == validation
    return used + validation, np.array(rates)


@given(st.floats(0.2, 3), st.floats(0.5, 2), st.floats(0.1, 30))
def test_the_whole_decay_fits_the_budget_though_the_pace_changes(pace, change, validation):
    used, rates = simulate(lambda now: pace * (change if now > 200 else 1), validation)
    assert 590 - validation < used < 610
    assert rates.max() > 0.7 and rates[-1] < 0.02
    assert np.all(np.diff(rates[rates.argmax() :]) <= 0)


def test_max_iter_still_ends_a_run_that_has_time_left():
    _, rates = simulate(lambda now: 0.1, 1, {"SOLVER.MAX_ITER": 300})
    assert len(rates) == 300 and rates[-1] < 0.02


class Pace:
    """Stands in for the time: it passes only in steps, and by 3 s for each image that is scored."""

    def __init__(self, monkeypatch, step_seconds):
        self.now, run_step, detect = 0.0, Trainer.run_step, Pipeline.detect

        def timed_detect(pipeline, *arguments):
            for found in detect(pipeline, *arguments):
                self.wait(3)
                yield found

        def timed_step(trainer):
            with trainer.model.register_forward_pre_hook(lambda *_: self.wait(step_seconds(trainer.done))):
                run_step(trainer)

        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(Trainer, "run_step", timed_step)
        monkeypatch.setattr(Pipeline, "detect", timed_detect)

    def wait(self, seconds):
        self.now += seconds


def test_a_budget_survives_a_resume(surfaces, tmp_path, monkeypatch):
    pace, budget = Pace(monkeypatch, lambda done: 20), {"SOLVER.MAX_MINUTES": 10, "SOLVER.MAX_ITER": 0}
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path, budget, hooks=[StopAt(12)])
    pace.wait(3600)
    tiny_run(surfaces, tmp_path, budget, resume=True)
    assert pace.now - 3600 == pytest.approx(600, abs=30)
    assert read_json(tmp_path / "run.json")["iterations"] > 20
    assert logged(tmp_path)[-1]["lr"] < 0.03 * load_config(tmp_path / "config.yaml").SOLVER.BASE_LR


@pytest.mark.parametrize(("minutes", "warned"), [(4, True), (10, False)])
def test_a_run_warns_if_scoring_takes_most_of_its_budget(tmp_path, monkeypatch, caplog, minutes, warned):
    write_surface_dataset(tmp_path / "data", counts=(8, 20, 40), size=64)
    Pace(monkeypatch, lambda done: 20)
    budget = {"SOLVER.MAX_MINUTES": minutes, "SOLVER.MAX_ITER": 0, "SOLVER.MIN_ITER": 1500}
    tiny_run(tmp_path / "data", tmp_path / "run", budget)
    assert ("left time for only" in caplog.text) == warned


def test_the_forecast_counts_a_costly_validation_and_follows_the_pace(tmp_path, monkeypatch, caplog):
    write_surface_dataset(tmp_path / "data", counts=(8, 40, 20), size=64)
    caplog.set_level("INFO", "contreg_d2")
    Pace(monkeypatch, lambda done: 1 if done < 10 else 30)
    with pytest.raises(KeyboardInterrupt):
        changes = {"SOLVER.MAX_ITER": 129, "SOLVER.IMS_PER_BATCH": 1}
        tiny_run(tmp_path / "data", tmp_path / "run", changes, "dense/r18_baseline.yaml", hooks=[StopAt(52)])
    first, second = map(int, re.findall(r"will take about (\d+):\d\d\b", caplog.text))
    assert first == (120 * 1 + 60 * 3) / 60
    assert second == pytest.approx((78 * 30 + 60 * 3) / 60, rel=0.3)
