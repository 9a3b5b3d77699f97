import pytest
import torch

from contreg_d2.engine.processes import process_group
from contreg_d2.errors import UserError
from contreg_d2.modeling.devices import training_device


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a build of PyTorch without CUDA")
@pytest.mark.parametrize(
    ("name", "listing", "warns"),
    [("auto", "GPU 0: A100", True), ("cpu", "GPU 0: A100", False), ("auto", "No devices found.", False)],
)
def test_a_gpu_that_this_build_cannot_use_is_pointed_out(tmp_path, monkeypatch, caplog, name, listing, warns):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert training_device(name).type == "cpu"
    assert ("has no CUDA" in caplog.text) == warns


def test_several_processes_are_not_started_on_one_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"), process_group("cuda:1"):
        pass
