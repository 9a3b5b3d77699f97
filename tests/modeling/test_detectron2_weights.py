import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.detectron2_files import load_detectron2_weights
from tests.modeling.shipped import small_model

OWN_RESNET = [
    *("MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone"),
    *("MODEL.RESNETS.NORM", "FrozenBN"),
]


def faster_rcnn(*overrides, seed=0):
    return small_model("faster_rcnn", overrides=[*OWN_RESNET, *overrides], seed=seed).detector


def write_pickle(path, weights, protocol=2, **extra):
    arrays = {name: value.numpy() for name, value in weights.items()}
    path.write_bytes(pickle.dumps({"model": arrays, **extra} if extra else arrays, protocol))
    return str(path)


@pytest.mark.parametrize("form", ["pth", 2, 5])
def test_a_whole_detector_loads_with_a_fresh_head_for_other_classes(tmp_path, caplog, form):
    weights = faster_rcnn("MODEL.NUM_CLASSES", 5, seed=1).state_dict()
    if form == "pth":
        source = str(tmp_path / "model_final.pth")
        torch.save({"model": weights, "trainer": {"best_metric": np.float64(41.2)}}, source)
    else:
        source = write_pickle(tmp_path / "model_final.pkl", weights, form, __author__="Detectron2 Model Zoo")
    detector = faster_rcnn()
    load_detectron2_weights(detector, source)
    assert "roi_heads.box_predictor.cls_score, roi_heads.box_predictor.bbox_pred" in caplog.text
    for name, value in detector.state_dict().items():
        assert "box_predictor" in name or torch.equal(value, weights[name])


def test_imagenet_backbones_load_under_either_naming(tmp_path):
    weights = faster_rcnn(seed=1).backbone.bottom_up.state_dict()
    caffe2 = {}
    for name, value in weights.items():
        if "norm" not in name:
            for new, old in (("stem.conv1", "stem"), ("shortcut", "branch1"), ("weight", "w"), (".", "_")):
                name = name.replace(new, old)
            for new, old in (
                ("conv1", "branch2a"),
                ("conv2", "branch2b"),
                ("conv3", "branch2c"),
                ("stem", "conv1"),
            ):
                name = name.replace(new, old)
            caffe2[name] = value
    for source in (
        write_pickle(
            tmp_path / "torchvision.pkl", weights, __author__="torchvision", matching_heuristics=True
        ),
        write_pickle(tmp_path / "R-50.pkl", caffe2),
    ):
        detector = faster_rcnn()
        load_detectron2_weights(detector, source)
        torch.testing.assert_close(detector.backbone.bottom_up.state_dict(), weights)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_wrong_files_are_refused_and_none_runs_code(tmp_path):
    detector = small_model("faster_rcnn").detector
    torch.save({"model": faster_rcnn().state_dict()}, tmp_path / "resnet.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    (tmp_path / "empty.pkl").touch()
    (tmp_path / "code.pkl").write_bytes(pickle.dumps({"model": LeavesAMark(tmp_path / "mark")}))
    for name, cause in (
        ("resnet.pth", "MODEL.BACKBONE.NAME"),
        ("list.pth", "holds no"),
        ("empty.pkl", "damaged"),
        ("code.pkl", "refers to"),
        ("absent.pkl", "no such file"),
    ):
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            load_detectron2_weights(detector, str(tmp_path / name))
    assert not (tmp_path / "mark").exists()
