import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_convert

from contreg_d2.errors import UserError
from contreg_d2.modeling.detectors.yolo import import_ultralytics, ultralytics_labels
from contreg_d2.modeling.heads.dense import DenseHead
from contreg_d2.modeling.heads.dense_loss import dense_losses
from tests.modeling.shipped import mixed_batch, small_model, take_statistics

NAMES = {"yolov8": "yolov8n", "yolov10": "yolov10n", "yolo11": "yolo11n", "yolov12": "yolo12n"}


def native_model(name, classes=2):
    """The network as Ultralytics builds it, with the running statistics of a real batch."""
    ultralytics = import_ultralytics()
    torch.manual_seed(1)
    model = ultralytics.nn.tasks.DetectionModel(f"{name}.yaml", nc=classes, verbose=False)
    model.args = ultralytics.utils.DEFAULT_CFG
    take_statistics(model, lambda: model(native_batch()["img"]))
    return model


def native_batch():
    """`mixed_batch` as Ultralytics' loader would give it."""
    first, second = (item["image"] / 255 for item in mixed_batch())
    boxes = torch.tensor([[21, 23, 34, 34], [67.5, 39, 35, 38], [31, 26, 42, 36]])
    return {
        "img": torch.stack([F.pad(first, (0, 6)), F.pad(second, (0, 32, 0, 14))]),
        "batch_idx": torch.tensor([0.0, 0.0, 1.0]),
        "cls": torch.tensor([[0.0], [1.0], [1.0]]),
        "bboxes": boxes / torch.tensor([96, 64, 96, 64]),
    }


def saved(model, path):
    """As Ultralytics' trainer saves: whole modules in half precision, beside NumPy numbers."""
    content = {"model": None, "ema": copy.deepcopy(model).half(), "best_fitness": np.float64(0.5)}
    torch.save(content, path)
    return str(path)


@pytest.mark.parametrize("family", NAMES)
def test_loss_and_boxes_equal_ultralytics_own(family, tmp_path):
    native, detector = native_model(NAMES[family]), small_model(family).detector
    if family == "yolov12":  # as in files from earlier versions
        convolution = native.model[6].m[0][0].attn.pe.conv
        convolution.bias = torch.nn.Parameter(0.1 * torch.randn(convolution.out_channels))
    native.half().float()
    detector.load_pretrained(saved(native, tmp_path / "last.pt"))
    batch, sizes = native_batch(), torch.tensor([[64, 90], [50, 64]])
    with torch.no_grad():
        boxes, scores = detector.eval().candidates(batch["img"], sizes)
        native.end2end = family == "yolov10"
        expected = native.eval()(batch["img"])[0]
    if family == "yolov10":
        best, pairs = scores.flatten(1).topk(5)
        torch.testing.assert_close(best, expected[:, :5, 4], rtol=1e-2, atol=0)
        chosen = boxes.gather(1, (pairs // 2)[..., None].expand(-1, -1, 4))
        torch.testing.assert_close(chosen, expected[:, :5, :4], rtol=0, atol=0.1)
        assert detector.suppression is None
        native.criterion = import_ultralytics().utils.loss.E2EDetectLoss(native)
    else:
        torch.testing.assert_close(scores, expected.mT[..., 4:], rtol=1e-2, atol=0)
        torch.testing.assert_close(
            boxes, box_convert(expected.mT[..., :4], "cxcywh", "xyxy"), rtol=0, atol=0.1
        )

    losses = detector.train()(mixed_batch())
    ours = [sum(v for key, v in losses.items() if kind in key) for kind in ("box", "cls", "dfl")]
    torch.testing.assert_close(torch.stack(ours), native.train()(batch)[0], rtol=2e-3, atol=0)


def test_the_dense_head_and_loss_equal_yolov8s():
    """On boxes from 16 px up. Ultralytics 8.4 grows smaller ones to 16 px before it picks their anchors."""
    native = native_model("yolov8n").train()
    theirs, ours = native.model[-1], DenseHead([64, 128, 256], [8, 16, 32], 2).train()
    branches = [parameter for branch in (theirs.cv2, theirs.cv3) for parameter in branch.parameters()]
    with torch.no_grad():
        for mine, its in zip(ours.parameters(), branches, strict=True):
            mine.copy_(its)
    targets = [item["instances"] for item in mixed_batch()]
    maps = [
        torch.randn(2, 8 * stride, 64 // stride, 96 // stride, requires_grad=True) for stride in (8, 16, 32)
    ]
    losses = dense_losses(ours(maps), targets)
    expected = native.init_criterion()(theirs(maps), ultralytics_labels(targets, 64, 96))[0]
    found = torch.stack([losses["loss_box"], losses["loss_cls"], losses["loss_dfl"]])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(loss.sum(), maps) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_weights_for_other_classes_leave_a_fresh_class_head(tmp_path, caplog):
    native, detector = native_model("yolov8n", classes=80), small_model("yolov8").detector
    before = copy.deepcopy(detector.network.state_dict())
    detector.load_pretrained(saved(native, tmp_path / "coco.pt"))
    assert "starts fresh" in caplog.text
    theirs = native.half().float().state_dict()
    for name, value in detector.network.state_dict().items():
        if value.is_floating_point():
            assert torch.equal(value, (before if name.startswith("model.22.cv3") else theirs)[name]), name


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_wrong_files_are_refused_and_none_runs_code(tmp_path):
    detector = small_model("yolov8").detector
    with pytest.raises(UserError, match=r"other\.pt: another architecture"):
        detector.load_pretrained(saved(native_model("yolo11n"), tmp_path / "other.pt"))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:1000])
    torch.save({"model": LeavesAMark(tmp_path / "mark")}, tmp_path / "code.pt")
    for name, cause in (("cut.pt", "damaged"), ("absent.pt", "no such file"), ("code.pt", "")):
        with pytest.raises(UserError, match=f"{name}: {cause}"):
            detector.load_pretrained(str(tmp_path / name))
    assert not (tmp_path / "mark").exists()


def test_importing_ultralytics_leaves_the_process_as_it_was(tmp_path):
    script = """
import os, sys, cv2, numpy, torch, PIL.Image
from contreg_d2.modeling.detectors.yolo import import_ultralytics
assert not {"ultralytics", "transformers"} & set(sys.modules)
cv2.setNumThreads(3)
def state():
    threads = torch.get_num_threads(), cv2.getNumThreads()
    return dict(os.environ), threads, torch.save, PIL.Image.open, numpy.get_printoptions()
before = state()
utils = import_ultralytics().utils
assert state() == before
assert not utils.ONLINE and not utils.AUTOINSTALL
"""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run(
        [sys.executable, "-c", script], env=environment | {"YOLO_CONFIG_DIR": str(tmp_path)}, check=True
    )
