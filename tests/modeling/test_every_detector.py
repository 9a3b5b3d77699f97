"""What must hold for each family of detectors under configs/."""

import sys
from functools import cache

import pytest
import torch
from detectron2.structures import pairwise_iou
from detectron2.utils.events import EventStorage

from contreg_d2.config import load_config
from contreg_d2.errors import UserError
from contreg_d2.modeling.wrapper import offered_maps, recording
from tests.modeling.shipped import CONFIGS, FAMILIES, RELATIVES, image_with, mixed_batch, small_model

DETECTORS = [*FAMILIES, *RELATIVES]


@cache
def bare_detector(name):
    return small_model(name, seed=1).detector


@pytest.fixture(autouse=True)
def event_storage():
    with EventStorage():
        yield


@pytest.mark.parametrize("arm", ["mc", "diff"])
@pytest.mark.parametrize("name", DETECTORS)
def test_a_step_reaches_every_parameter_and_predictions_are_the_bare_detectors(name, arm):
    model = small_model(name, arm).train()
    trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    terms = []
    for batch in (mixed_batch(), [image_with([], [], seed=seed) for seed in (0, 1)]):
        model.zero_grad()
        losses = model(batch)
        terms.append(set(losses))
        if len(terms) == 1:
            continuity = sum(loss for key, loss in losses.items() if key.startswith("loss_continuity"))
            own = [parameter for key, parameter in trainable.items() if key.startswith("detector.")]
            gradients = torch.autograd.grad(continuity, own, retain_graph=True, allow_unused=True)
            assert any(gradient is not None and gradient.any() for gradient in gradients)
        sum(losses.values()).backward()
        assert all(key.startswith("loss_") and loss.isfinite() for key, loss in losses.items())
        assert [key for key, p in trainable.items() if p.grad is None or not p.grad.isfinite().all()] == []
    assert terms[0] == terms[1]

    # Untrained scores are below every threshold, and two empty results would be equal for nothing.
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.clamp_(min=-1)
    bare = bare_detector(name)
    bare.load_state_dict(model.detector.state_dict())
    with torch.no_grad():
        results = [[result["instances"] for result in each.eval()(mixed_batch())] for each in (model, bare)]
    assert any(len(found) for found in results[1])
    for wrapped, plain in zip(*results, strict=True):
        assert torch.equal(wrapped.pred_boxes.tensor, plain.pred_boxes.tensor)
        assert torch.equal(wrapped.scores, plain.scores)
        assert torch.equal(wrapped.pred_classes, plain.pred_classes)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_step_in_bfloat16_gives_finite_gradients(name):
    model = small_model(name, "mc").train()
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(mixed_batch())
    sum(losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert all(loss.dtype == torch.float32 for loss in losses.values())


@pytest.mark.parametrize("name", DETECTORS)
def test_maps_have_the_channels_and_strides_that_they_claim(name):
    detector = bare_detector(name).eval()
    offered = offered_maps(detector)
    with torch.no_grad(), recording(offered) as maps:
        detector([image_with([], [], size=(128, 256))])
    assert {key: tuple(found.shape) for key, found in maps.items()} == {
        key: (1, claim.channels, 128 // claim.stride, 256 // claim.stride) for key, claim in offered.items()
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_overfits_a_few_images(name):
    batch = [
        image_with([(2, 4, 34, 36)], [0]),
        image_with([(28, 22, 62, 60)], [1], seed=1),
        image_with([(4, 26, 40, 54)], [1], size=(56, 44), seed=2),
    ]
    model = small_model(name, "diff")
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # the batch is the whole data set
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.8, 0.95), fused=True)
    for step in range(1, 201):
        optimizer.zero_grad()
        sum(model.train()(batch).values()).backward()
        optimizer.step()
        if step % 5 == 0 and all(found := best_boxes_are_right(model, batch)):
            break
    assert all(found)


def best_boxes_are_right(model, batch):
    with torch.no_grad():
        results = [result["instances"] for result in model.eval()(batch)]
    return [
        len(found) > 0
        and found.pred_classes[found.scores.argmax()] == item["instances"].gt_classes[0]
        and pairwise_iou(found.pred_boxes, item["instances"].gt_boxes)[found.scores.argmax(), 0] > 0.6
        for found, item in zip(results, batch, strict=True)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_size_has_three_arms_that_differ_only_in_the_regulariser(family):
    for baseline in (CONFIGS / family).glob("*baseline.yaml"):
        expected = load_config(baseline, ["OUTPUT_DIR", "run"])
        assert expected.MODEL.CONTINUITY.METHOD == "none"
        for arm in ("mc", "diff"):
            cfg = load_config(
                baseline.with_name(baseline.name.replace("baseline", arm)), ["OUTPUT_DIR", "run"]
            )
            assert arm == cfg.MODEL.CONTINUITY.METHOD
            cfg.MODEL.CONTINUITY = expected.MODEL.CONTINUITY
            assert cfg == expected


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("yolo11", "ultralytics", "yolo"), ("rt_detr", "transformers", "transformers")],
)
def test_a_missing_extra_says_how_to_install_it(monkeypatch, name, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf'pip install "contreg_d2\[{extra}\]"'):
        small_model(name)
    assert small_model("mamba_yolo")(mixed_batch())["loss_cls"] > 0


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("yolov8", "MODEL.YOLO.NAME", "yolov9"),
        ("yolov8", "MODEL.YOLO.SIZE", "b"),
        ("mamba_yolo", "MODEL.MAMBA_YOLO.SIZE", "tb"),
        ("deformable_detr", "MODEL.TRANSFORMERS.TYPE", "bert"),
        ("deformable_detr", "MODEL.TRANSFORMERS.HIDDEN_DIM", 80),
        ("deformable_detr", "MODEL.TRANSFORMERS.NUM_HEADS", 0),
        ("deformable_detr", "MODEL.TRANSFORMERS.DECODER_LAYERS", 1),
        ("deformable_detr", "MODEL.TIMM.OUT_FEATURES", ["res5", "res3"]),
        ("rt_detr", "MODEL.TRANSFORMERS.NUM_QUERIES", 300),
        ("retinanet", "MODEL.FPN.IN_FEATURES", ["res2", "res3"]),
    ],
)
def test_a_bad_value_names_its_key(name, key, value):
    with pytest.raises(UserError, match=f"{key} must be"):
        small_model(name, "diff", [key, value])
