"""Our DETR against that of transformers, on the released COCO weights."""

import itertools

import pytest
import torch
import transformers
from detectron2.structures import Boxes, Instances
from torchvision.ops import box_convert, generalized_box_iou

from contreg_d2.config import load_config
from contreg_d2.errors import UserError
from contreg_d2.modeling import build_model
from contreg_d2.modeling.detector import padding_mask, stack_padded
from contreg_d2.modeling.detectors.detr.criterion import HungarianMatcher, TermWeights
from contreg_d2.modeling.ops.boxes import PaddedTargets
from tests.modeling.shipped import image_with, small_model

WEIGHTS = "facebook/detr-resnet-50"


def released_detr(classes, queries):
    overrides = ["MODEL.NUM_CLASSES", classes, "MODEL.DETR.NUM_QUERIES", queries, "MODEL.DEVICE", "cpu"]
    detector = build_model(load_config("detr/r50_baseline.yaml", overrides)).detector
    detector.load_pretrained(WEIGHTS)
    return detector


@torch.no_grad()
def test_logits_boxes_and_every_loss_term_equal_transformers():
    ours = released_detr(classes=91, queries=100).eval()
    theirs = transformers.DetrForObjectDetection.from_pretrained(WEIGHTS).eval()
    batch = [
        image_with([(4, 6, 58, 70), (70, 20, 150, 110)], [0, 1], size=(128, 160)),
        image_with([(10, 8, 72, 64)], [2], size=(96, 128), seed=1),
        image_with([], [], size=(128, 96), seed=2),
    ]
    sizes = torch.tensor([item["image"].shape[1:] for item in batch])
    images = ours.normalise(stack_padded([item["image"] for item in batch], 0), sizes)
    targets = [item["instances"] for item in batch]
    labels = [
        {
            "class_labels": t.gt_classes,
            "boxes": box_convert(t.gt_boxes.tensor / size[[1, 0, 1, 0]], "xyxy", "cxcywh"),
        }
        for t, size in zip(targets, sizes, strict=True)
    ]
    # With auxiliary_loss on, transformers hands each layer the normalised output of the one before, unlike
    # the original and unlike its own inference. So its layers are read here, and scored by its own loss.
    states = []
    for layer in theirs.model.decoder.layers:
        layer.register_forward_hook(lambda module, inputs, output: states.append(output))
    expected = theirs(images, pixel_mask=padding_mask(sizes, 128, 160, stride=1))
    normalised = theirs.model.decoder.layernorm(torch.stack(states))
    logits, boxes = theirs.class_labels_classifier(normalised), theirs.bbox_predictor(normalised).sigmoid()
    theirs.config.auxiliary_loss = True
    _, loss_dict, _ = theirs.loss_function(logits[-1], labels, "cpu", boxes[-1], theirs.config, logits, boxes)

    decoded = ours.decode(images, sizes)
    torch.testing.assert_close(decoded.logits[-1], expected.logits, rtol=0, atol=1e-3)
    torch.testing.assert_close(decoded.boxes[-1], expected.pred_boxes, rtol=0, atol=1e-3)
    weights = {"ce": 1, "bbox": 5, "giou": 2}
    terms = {k: weights[k.split("_")[1]] * v for k, v in loss_dict.items() if k.startswith("loss_")}
    assert len(terms) == 18
    torch.testing.assert_close(ours.losses(images, sizes, targets), terms, rtol=0, atol=1e-3)


def test_other_classes_get_a_fresh_head_and_the_released_queries_are_kept(caplog):
    caplog.set_level("INFO")
    few, many = released_detr(classes=3, queries=20), released_detr(classes=3, queries=200)
    assert "class head starts fresh" in caplog.text
    assert few.decoder.classifier.out_features == 4
    assert torch.equal(few.decoder.queries, many.decoder.queries[:20])
    assert not torch.equal(few.decoder.classifier.weight, many.decoder.classifier.weight)


def test_weights_that_do_not_fit_are_named(tmp_path):
    detector = small_model("detr").detector
    (tmp_path / "notes.safetensors").write_text("no tensors here")
    for source, cause in [
        (WEIGHTS, "does not fit this model"),
        (tmp_path / "absent.pth", "no such file"),
        (tmp_path / "notes.safetensors", "damaged, or not in safetensors"),
    ]:
        with pytest.raises(UserError, match=f"{source}.* {cause}"):
            detector.load_pretrained(str(source))


def test_the_matching_is_the_cheapest_of_all_assignments():
    torch.manual_seed(0)
    scores, boxes = torch.rand(2, 3, 5, 4), 0.2 + 0.5 * torch.rand(2, 3, 5, 4)
    targets = [
        Instances(
            (1, 1),
            gt_boxes=Boxes(box_convert(0.2 + 0.5 * torch.rand(count, 4), "cxcywh", "xyxy")),
            gt_classes=torch.randint(4, (count,)),
        )
        for count in (3, 0, 2)
    ]
    expected = set()
    for layer, (image, target) in itertools.product(range(2), enumerate(targets)):
        mine, true = boxes[layer, image], target.gt_boxes.tensor
        cost = (
            5 * torch.cdist(mine, box_convert(true, "xyxy", "cxcywh"), p=1)
            - 2 * generalized_box_iou(box_convert(mine, "cxcywh", "xyxy"), true)
            - scores[layer, image][:, target.gt_classes]
        )
        totals = {
            p: sum(cost[q, o] for o, q in enumerate(p)) for p in itertools.permutations(range(5), len(target))
        }
        expected |= {(layer, image, query, box) for box, query in enumerate(min(totals, key=totals.get))}
    found = HungarianMatcher(weights=TermWeights(1, 5, 2))(scores, boxes, PaddedTargets.of(targets))
    assert set(map(tuple, found.T.tolist())) == expected
