"""Every family through train, resume, predict and export, with the defaults of a GPU."""

import numpy as np
import pytest
import torch

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.engine import train
from contreg_d2.inference import Predictor
from contreg_d2.modeling import devices
from contreg_d2.modeling.detectors.mamba_yolo.network import SIZES, Size
from contreg_d2.schema.keys import detector_class
from tests.gpu.device import DEVICE, needs_device
from tests.modeling.shipped import FAMILIES, small_config
from tests.tiny import StopAt, logged, pairs


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory):
    """With shapes, for Mask R-CNN."""
    root = tmp_path_factory.mktemp("surfaces")
    write_surface_dataset(root, counts=(16, 7, 7), size=64, shapes=True)
    return root


def take_through(family, device, data, folder):
    settings = {
        "MODEL.DEVICE": device,
        "MODEL.WEIGHTS": "",
        "MODEL.NUM_CLASSES": 0,
        "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
        "INPUT.SIZE": 96,  # on a CPU, PyTorch's bfloat16 convolution of a 1 × 1 map has a wrong gradient
        "DATASETS.PATH": data,
        "OUTPUT_DIR": folder,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 4,
        "SOLVER.BASE_LR": 1e-4,
    }
    if device == "cpu":  # what a GPU gets unasked
        settings |= {"SOLVER.AMP.ENABLED": True, "DATALOADER.NUM_WORKERS": 1}
    cfg = small_config(family, "diff", pairs(settings))
    with pytest.raises(KeyboardInterrupt):
        train(cfg, hooks=[StopAt(2)])
    places = set()
    torch.load(folder / "checkpoint_0000002.pth", lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}

    train(cfg, resume=True)
    saved = load_config(folder / "config.yaml")
    assert saved.SOLVER.AMP.ENABLED is True
    assert f"DEVICE: {torch.device(device).type}" in (folder / "config.yaml").read_text()
    assert logged(folder)[-1]["iteration"] == 3 and np.isfinite(logged(folder)[-1]["total_loss"])

    weights, image = folder / "model_best.pth", data / "images/test/test_0001.png"
    on_device, on_cpu = (Predictor(weights, device=where)(image, 0.0) for where in (device, "cpu"))
    assert len(on_device) > 0
    assert on_device.scores[0] == pytest.approx(on_cpu.scores[0], abs=0.02)
    exported = folder / ("model.onnx" if getattr(detector_class(cfg), "exportable", False) else "model.pth")
    assert main(["export", "--weights", str(weights), "--output", str(exported)]) == 0
    assert Predictor(exported, device="cpu")(image, 0.0).scores[0] == pytest.approx(
        on_cpu.scores[0], abs=1e-3
    )


@pytest.mark.gpu
@needs_device
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_resumes_predicts_and_exports(family, surfaces, tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "t", Size((8, 16, 32, 32), (1, 1, 1, 1), 1))
    take_through(family, DEVICE, surfaces, tmp_path)


@pytest.mark.gpu
@needs_device
@pytest.mark.parametrize("family", ["dense", "fast_detr", "yolo11"])
def test_so_it_does_on_a_gpu_without_bfloat16(family, surfaces, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "half_dtype", lambda device: torch.float16)
    take_through(family, DEVICE, surfaces, tmp_path)


def test_the_same_steps_pass_on_the_cpu(surfaces, tmp_path):
    take_through("dense", "cpu", surfaces, tmp_path)
