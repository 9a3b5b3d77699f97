"""The shipped detectors, made small, and images for them."""

from pathlib import Path
from unittest.mock import patch

import torch
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage

from contreg_d2.config import load_config
from contreg_d2.modeling import build_model
from contreg_d2.modeling.detectors.mamba_yolo.network import SIZES, Size

CONFIGS = Path(__file__).parents[2] / "configs"
FAMILIES = sorted(
    {path.parent.name for path in CONFIGS.glob("*/*baseline.yaml")} - {"base", "studies", "surface"}
)
# Detectors that a key selects, with no configs of their own.
RELATIVES = {
    "conditional_detr": ["MODEL.CONTINUITY.SOURCES", ["res4", "encoder5"]],
    "rt_detr": [],
}
SMALL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.NUM_CLASSES": 2,
    "INPUT.SIZE": 64,
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.TIMM.FREEZE_NORM": False,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.CONTINUITY.DIM": 8,
    **{
        f"MODEL.{group}.{key}": value
        for group in ("DETR", "TRANSFORMERS")
        for key, value in {
            "NUM_QUERIES": 8,
            "HIDDEN_DIM": 64,
            "NUM_HEADS": 4,
            "FEEDFORWARD_DIM": 64,
            "ENCODER_LAYERS": 1,
            "DECODER_LAYERS": 2,
            "DROPOUT": 0.0,
        }.items()
    },
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
}


def shipped_config(family, arm):
    """The family's smallest size."""
    paths = sorted((CONFIGS / family).glob(f"*{arm}.yaml"))
    return next((path for path in paths if path.name.startswith(("n_", "t_"))), paths[0])


def small_config(name, arm="baseline", overrides=()):
    if name in RELATIVES:
        name, overrides = "deformable_detr", ["MODEL.TRANSFORMERS.TYPE", name, *RELATIVES[name], *overrides]
    return load_config(
        shipped_config(name, arm), [*(part for pair in SMALL.items() for part in pair), *overrides]
    )


def small_model(name, arm="baseline", overrides=(), seed=0):
    cfg = small_config(name, arm, overrides)
    torch.manual_seed(seed)
    with patch.dict(SIZES, t=Size((8, 16, 32, 32), (1, 1, 1, 1), 1)):
        return build_model(cfg)


def image_with(boxes, classes, size=(64, 64), seed=0):
    """A noisy grey surface, red in the boxes of class 0 and green in those of class 1."""
    image = torch.randint(
        90, 110, (3, *size), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8
    )
    for (x0, y0, x1, y1), label in zip(boxes, classes, strict=True):
        image[label, y0:y1, x0:x1] += 140
    instances = Instances(
        size,
        gt_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4)),
        gt_classes=torch.tensor(classes, dtype=torch.int64),
        gt_masks=PolygonMasks([[[x0, y0, x1, y0, x1, y1, x0, y1]] for x0, y0, x1, y1 in boxes]),
    )
    return {"image": image, "instances": instances}


def mixed_batch():
    """Two images of different sizes, so that both are padded."""
    return [
        image_with([(4, 6, 38, 40), (50, 20, 85, 58)], [0, 1], size=(64, 90)),
        image_with([(10, 8, 52, 44)], [1], size=(50, 64), seed=1),
    ]


def take_statistics(model, run):
    """Give the batch norms the statistics of one pass, without which an untrained network outputs constants.

    The variances are raised a little: with the exact ones, it magnifies rounding errors at every layer.
    """
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad(), EventStorage():
        run()
    for norm in norms:
        norm.running_var += 0.3 * norm.running_var.mean()
