"""The dense detector on DETR's COCO-trained backbone."""

import pytest
import torch

from contreg_d2.config import load_config
from contreg_d2.data.records import Category
from contreg_d2.engine.building import build_initial_model
from contreg_d2.errors import UserError


def initial_detector(config, *overrides):
    cfg = load_config(config, ["MODEL.DEVICE", "cpu", "MODEL.NUM_CLASSES", 1, *overrides])
    return build_initial_model(cfg, [Category(1, "pit")]).detector.eval()


def test_its_maps_are_those_of_detrs_own_backbone():
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    dense = initial_detector("dense/r50_baseline.yaml", "MODEL.TIMM.OUT_FEATURES", ["res3", "res4"])
    detr = initial_detector("detr/r50_baseline.yaml", "MODEL.DETR.NUM_QUERIES", 10)
    with torch.no_grad():
        torch.testing.assert_close(
            dense.backbone(images)["res4"], detr.backbone(images)["res4"], atol=1e-3, rtol=0
        )


def test_another_backbone_is_refused():
    with pytest.raises(UserError, match=r"does not fit this backbone: it has no layer1\.0\.conv1"):
        initial_detector("dense/r50_baseline.yaml", "MODEL.TIMM.NAME", "resnet18")
