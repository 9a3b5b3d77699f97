"""Gradient accumulation, and float16 with its loss scaler, which a CPU can run too."""

import pytest
import torch
from torch import nn

from contreg_d2.config import load_config
from contreg_d2.engine.optimizer import Updates
from contreg_d2.modeling import devices
from tests.tiny import StopAt, final_weights, pairs, same_tensors, tiny_run


def learn(batches, dtype=torch.float32, **solver):
    """The weights of a small convolution after learning from `batches`."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"detector": nn.Conv2d(2, 2, 2)}).to(memory_format=torch.channels_last)
    cfg = load_config("dense/r18_baseline.yaml", pairs({f"SOLVER.{k}": v for k, v in solver.items()}))
    updates = Updates(cfg, model, dtype, length=100)
    for batch in batches:
        updates.learn([0.01 * model.detector(batch).square().mean()], 1, 1)
    return model.state_dict()


IMAGES = torch.randn(16, 2, 3, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_accumulated_batches_give_the_update_of_one_large_batch(optimizer):
    common = {"OPTIMIZER": optimizer, "BASE_LR": 0.1}
    whole = learn(IMAGES.split(8), IMS_PER_BATCH=8, **common)
    torch.testing.assert_close(learn(IMAGES.split(2), IMS_PER_BATCH=2, NOMINAL_BATCH=8, **common), whole)
    assert not same_tensors(learn(IMAGES.split(2), IMS_PER_BATCH=2, **common), whole)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_scaler_skips_an_overflow_and_changes_nothing_else(optimizer):
    common = {"OPTIMIZER": optimizer, "BASE_LR": 0.1}
    scaled = learn([IMAGES * torch.inf, *IMAGES.split(8)], torch.float16, **common)
    torch.testing.assert_close(scaled, learn(IMAGES.split(8), **common))


def test_a_float16_run_that_stops_between_two_updates_resumes_exactly(
    surfaces, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "half_dtype", lambda device: torch.float16)
    caplog.set_level("INFO", "contreg_d2")
    changes = {"SOLVER.AMP.ENABLED": True, "SOLVER.NOMINAL_BATCH": 8, "SOLVER.MAX_ITER": 24}
    tiny_run(surfaces, tmp_path / "unbroken", changes)
    assert "in float16" in caplog.text
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path / "run", changes, hooks=[StopAt(20)])
    state = torch.load(tmp_path / "run/checkpoint_0000020.pth")["training"]
    assert state["updates"]["pending"] == 1
    assert any(own["step"] > 0 for own in state["optimizer"]["state"].values())
    tiny_run(surfaces, tmp_path / "run", changes, resume=True)
    assert same_tensors(final_weights(tmp_path / "unbroken"), final_weights(tmp_path / "run"))
