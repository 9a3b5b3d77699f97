"""Real runs, in which the continuity loss collapses in either way or stays alive."""

import pytest

from tests.tiny import StopAt, logged, read_json, tiny_run

RUN = {"SOLVER.MAX_ITER": 80, "SOLVER.BASE_LR": 0.02, "MODEL.CONTINUITY.SOURCES": ["p3"]}


def figures(folder):
    lines = [line for line in logged(folder) if "embedding_rank/p3" in line]
    return {line["iteration"]: (line["embedding_rank/p3"], line["gradient_ratio/p3"]) for line in lines}


@pytest.mark.parametrize(
    ("changes", "has_rank", "has_gradient"),
    [
        ({"WEIGHT": 0.3}, None, False),
        ({"NORMALIZE": True}, False, True),
        ({"WEIGHT": 0.3, "VICREG_WEIGHT": 1}, True, True),
    ],
    ids=["published", "normalised", "alive"],
)
def test_either_kind_of_collapse_is_noticed(surfaces, tmp_path, caplog, changes, has_rank, has_gradient):
    changes = {f"MODEL.CONTINUITY.{key}": value for key, value in changes.items()}
    tiny_run(surfaces, tmp_path, RUN | changes, "dense/r18_diff.yaml")
    assert list(figures(tmp_path)) == [0, 19, 39, 59, 79]
    rank, ratio = figures(tmp_path)[79]
    assert has_rank in (None, rank > 3) and has_gradient == (ratio > 0.01)
    alive = bool(has_rank and has_gradient)
    assert read_json(tmp_path / "run.json")["collapsed"] == ([] if alive else ["p3"])
    assert caplog.text.count("has collapsed") == (not alive)


def test_a_resumed_run_has_the_same_figures_and_a_loss_that_is_switched_off_has_none(surfaces, tmp_path):
    changes = RUN | {"SOLVER.MAX_ITER": 60, "MODEL.CONTINUITY.STOP_ITER": 40, "MODEL.CONTINUITY.WEIGHT": 1e-3}
    tiny_run(surfaces, tmp_path / "unbroken", changes)
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path / "run", changes, hooks=[StopAt(30)])
    tiny_run(surfaces, tmp_path / "run", changes, resume=True)
    assert figures(tmp_path / "run") == figures(tmp_path / "unbroken")
    assert list(figures(tmp_path / "run")) == [0, 19, 39]
    assert read_json(tmp_path / "run/run.json")["collapsed"] == ["p3"]  # which takes all three
    losses = {line["iteration"]: line["loss_continuity_1d"] for line in logged(tmp_path / "run")}
    assert losses[39] > 0 == losses[59]
