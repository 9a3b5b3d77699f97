"""The mask heads: what they learn from, and what they give."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage

from contreg_d2.errors import UserError
from contreg_d2.modeling.heads.masks import mask_losses
from contreg_d2.modeling.ops.selection import cut_masks
from contreg_d2.runtime.outlines import Mask
from tests.modeling.shipped import image_with, small_model

MASK_ON = ["MODEL.MASK_ON", True]
WEDGE = [4, 4, 44, 4, 4, 44]


def wedge_and_bare_box():
    """A red wedge of class 0, and a green box of class 1 whose shape nobody drew."""
    item = image_with([(4, 4, 44, 44), (36, 36, 60, 60)], [0, 1])
    item["instances"].gt_masks = PolygonMasks([[WEDGE], []])
    wedge = BitMasks.from_polygon_masks([[torch.tensor(WEDGE).numpy()]], 64, 64).tensor[0]
    item["image"][0] = 100 + 140 * wedge
    return item, wedge


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_a_shape_is_learnt_and_a_class_without_shapes_keeps_its_box(family):
    (item, wedge), model = wedge_and_bare_box(), small_model(family, overrides=MASK_ON)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # the batch is the whole data set
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.8, 0.95), fused=True)
    for _ in range(25):
        optimizer.zero_grad()
        sum(model([item, item]).values()).backward()
        optimizer.step()
    detector, sizes = model.detector.eval(), torch.tensor([[64, 64]])
    with torch.no_grad():
        logits = detector.candidates(detector.normalise(item["image"][None], sizes), sizes)[2]
        found = detector([item | {"height": 96, "width": 128}])[0]["instances"]
    marked = F.interpolate(logits, (64, 64), mode="bilinear")[0] > 0
    assert (marked[0] != wedge)[4:36, 4:44].float().mean() < 0.05
    assert marked[1].all()
    assert found.pred_masks.shape == (len(found), 96, 128) and found.pred_masks.any()


def test_a_mask_is_its_class_above_zero_inside_its_box_whatever_the_padding():
    logits = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[0, 0, 100, 48], [10.5, 3.2, 60.7, 30.5]])
    found = Instances((48, 100), pred_boxes=Boxes(boxes), pred_classes=torch.tensor([1, 0]))
    masks = cut_masks(logits, torch.tensor([24 / 32, 50 / 64]), found)
    marked = F.interpolate(logits[None], (64, 128), mode="bilinear")[0, :, :48, :100].numpy() > 0
    for mask, box, label in zip(masks, boxes.numpy(), found.pred_classes, strict=True):
        assert (mask.numpy() == marked[label] & Mask.of_box(box).pixels(48, 100)).all()


def test_a_bare_box_teaches_nothing_inside_it_and_bitmaps_teach_as_polygons_do():
    item, wedge = wedge_and_bare_box()
    target, gradients = item["instances"], []
    target.gt_classes[1] = 0
    for masks in (target.gt_masks, BitMasks(torch.stack([wedge, torch.zeros_like(wedge)]))):
        target.gt_masks, logits = masks, torch.zeros(1, 2, 32, 32, requires_grad=True)
        gradients += torch.autograd.grad(sum(mask_losses(logits, (64, 64), [target]).values()), logits)
    own, other = gradients[0][0]
    assert own[5, 5] < 0 < own[16, 20]
    assert not own[19:29, 19:29].any() and not other.any()
    assert torch.equal(*gradients)


@pytest.mark.parametrize("family", ["dense", "quick", "mask_rcnn"])
def test_a_batch_without_shapes_leaves_the_mask_head_alone_but_reaches_it(family):
    model, bare = small_model(family, overrides=MASK_ON).train(), wedge_and_bare_box()[0]
    bare["instances"] = bare["instances"][1]
    with EventStorage():
        sum(model([bare, image_with([], [])]).values()).backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "mask_head" in name]
    assert gradients and all(gradient is not None and not gradient.any() for gradient in gradients)


@pytest.mark.parametrize("family", ["detr", "retinanet", "mamba_yolo"])
def test_a_detector_without_a_mask_head_says_so(family):
    with pytest.raises(UserError, match=r"MODEL\.MASK_ON: .*fast_detr"):
        small_model(family, overrides=MASK_ON)
