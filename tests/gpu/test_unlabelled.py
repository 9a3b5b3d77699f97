"""Pseudo-labels and masked prediction, with the defaults of a GPU."""

import numpy as np
import pytest

from tests.gpu.device import DEVICE, needs_device
from tests.tiny import StopAt, logged, tiny_run


@pytest.mark.gpu
@needs_device
@pytest.mark.parametrize("method", ["none", "masked"])
def test_a_taught_run_trains_and_resumes(method, surfaces, unlabelled, finished_run, tmp_path):
    keys = {
        "MODEL.DEVICE": DEVICE,
        "MODEL.WEIGHTS": finished_run / "model_best.pth",
        "MODEL.CONTINUITY.METHOD": method,
        "DATASETS.UNLABELLED": unlabelled,
        "TEACHER.SURVEYS": [0, 0.5],
        "SOLVER.AMP.ENABLED": True,
        "SOLVER.BASE_LR": 1e-4,
        "SOLVER.MAX_ITER": 6,
    }
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path / "run", keys, "dense/r18_teacher.yaml", hooks=[StopAt(2)])
    tiny_run(surfaces, tmp_path / "run", keys, "dense/r18_teacher.yaml", resume=True)
    lines = logged(tmp_path / "run")
    assert any(line.get("teacher/boxes_per_image") for line in lines)
    (last,) = (line for line in lines if line["iteration"] == 5)
    assert np.isfinite(last["total_loss"])
