from dataclasses import replace

import numpy as np
import pytest

from contreg_d2.commands import main
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.inference.int8 import round_keeping_sums
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.runtime.backends import BACKENDS, Backend
from contreg_d2.scoring import quantising
from contreg_d2.scoring.quantising import Check, Trials

FLOAT, INT8 = Backend("OpenVINO"), Backend("OpenVINO", "INT8")


def export(weights, *flags):
    return main(["export", "--fastest", "--max-ap-loss", "3", "--weights", *map(str, [weights, *flags])])


def quickest(monkeypatch, *backends):
    """Which back end is quickest depends on the machine and its load."""
    seconds = dict.fromkeys(BACKENDS, 1.0) | {own: 0.1 * (1 + rank) for rank, own in enumerate(backends)}
    monkeypatch.setattr(Trials, "times", lambda _, inspectors: {own: seconds[own] for own in inspectors})


def test_every_back_end_is_timed_and_finds_much_the_same(surfaces, quick_bundle, tmp_path):
    trials = Trials(quick_bundle / "model.onnx", quick_bundle / "model.onnx", None, 3, tmp_path)
    inspectors = {backend: trials.inspector(backend) for backend in BACKENDS if not backend.obstacle()}
    assert len(inspectors) >= 4 and trials.times(inspectors).keys() == inspectors.keys()
    paths, scores = sorted(surfaces.glob("images/val/*")), {}  # one is brighter than any training image
    for backend, inspector in inspectors.items():
        assert inspector.model.graph.backend == backend
        scores[backend] = [seen.found.scores[0] for seen in inspector.observe_all(paths, None)]
        limit = {"float32": 1e-4, "bfloat16": 0.02, "INT8": 0.1}[backend.precision]
        assert scores[backend] == pytest.approx(scores[Backend()], abs=limit)


def test_the_choice_is_stored_with_the_bundle_and_followed(quick_bundle, tmp_path, monkeypatch, capsys):
    quickest(monkeypatch, FLOAT)
    assert export(quick_bundle / "model.onnx", "--bundle", tmp_path) == 0
    assert "Verdicts that differ: 0." in capsys.readouterr().out
    assert Inspector(tmp_path).model.graph.backend == Predictor(tmp_path).model.graph.backend == FLOAT
    assert Inspector(tmp_path).rule.decides_like(Inspector(quick_bundle).rule)
    assert "openvino" in (tmp_path / "requirements.txt").read_text()
    assert export(tmp_path / "model.onnx", "--output", tmp_path / "again.onnx") == 1
    assert "is converted already" in capsys.readouterr().err


def test_a_quicker_form_that_loses_defects_is_passed_over(quick_bundle, tmp_path, monkeypatch, capsys):
    quickest(monkeypatch, INT8)
    # Ranges that are measured on padding alone clip every real activation.
    padding = [(np.zeros((1, 3, 64, 64), np.uint8), np.zeros((1, 2), np.int64))]
    monkeypatch.setattr(quantising, "_network_inputs", lambda *_: padding)
    assert export(quick_bundle / "model.onnx", "--output", tmp_path / "a.onnx") == 0
    assert "refused: it loses more than --max-ap-loss 3" in capsys.readouterr().out
    assert (tmp_path / "a.onnx").read_bytes() == (quick_bundle / "model.onnx").read_bytes()


def test_images_of_too_many_shapes_are_not_compiled_one_by_one(quick_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "COMPILED_SHAPES", 0)
    trials = Trials(quick_bundle / "model.onnx", quick_bundle / "model.onnx", None, 3, tmp_path)
    with pytest.raises(UserError, match="too many sizes"):
        trials.inspector(INT8)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, ""),
        ({"new_escapes": 1}, "it passes defective parts that float stops"),
        ({"float_ap": 0.5, "ap": 0.5}, "the AP is too low to show a loss"),
        ({"rejects": (3, 5)}, "it stops 2 more of the 100 good parts"),
        ({"changed": 11}, "it changes 11 of 200 verdicts"),
    ],
)
def test_what_counts_as_keeping_the_verdicts(change, fault):
    barely = Check(INT8, "val", 200, 100, 50, 49, AcceptanceRule(0.5), 1, (2, 2), (3, 4), 0, 10)
    check = replace(barely, **change)
    assert (check.loss(1) or check.drift()) == fault


@pytest.mark.parametrize("side", [1, 3, 7])
def test_rounded_weights_keep_their_sums(side):
    weights = np.random.default_rng(0).uniform(-63, 63, (5, 32, side, side))
    errors = round_keeping_sums(weights) - weights
    assert np.abs(errors).max() < 1 and np.abs(errors.sum((2, 3))).max() < 1
    assert (
        np.abs(errors.sum((1, 2, 3))).max() <= 0.5 < np.abs((weights.round() - weights).sum((1, 2, 3))).max()
    )
