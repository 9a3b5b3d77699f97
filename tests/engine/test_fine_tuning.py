import pytest
import torch

from contreg_d2.data.records import Category
from contreg_d2.engine.building import build_initial_model
from contreg_d2.errors import UserError
from contreg_d2.modeling import build_model
from contreg_d2.runs.checkpoint import Checkpoint, save_checkpoint
from contreg_d2.schema.values import with_values
from tests.modeling.shipped import image_with, small_config


def categories(names):
    return [Category(index, name) for index, name in enumerate(names)]


def fine_tuned(tmp_path, family, old, new, changes=None):
    """A detector with random weights in every layer, and the one that starts from it."""
    cfg = with_values(small_config(family), {"MODEL.NUM_CLASSES": len(old), "MODEL.WEIGHTS": ""})
    torch.manual_seed(0)
    before = build_model(cfg).detector
    with torch.no_grad():
        for parameter in before.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    save_checkpoint(Checkpoint(cfg, categories(old), before.state_dict()), tmp_path / "old.pth")
    cfg = with_values(
        cfg, {"MODEL.NUM_CLASSES": len(new), "MODEL.WEIGHTS": tmp_path / "old.pth", **(changes or {})}
    )
    return before.eval(), build_initial_model(cfg, categories(new)).detector.eval()


@pytest.mark.parametrize("family", ["dense", "yolo11"])
@torch.no_grad()
def test_a_class_keeps_its_scores_wherever_it_moves(tmp_path, family):
    before, after = fine_tuned(tmp_path, family, ["pit", "rust", "dent"], ["crack", "dent", "new", "pit"])
    inputs = torch.randn(1, 3, 64, 64), torch.tensor([[64, 64]])
    (old_boxes, old_scores), (boxes, scores) = before.candidates(*inputs), after.candidates(*inputs)
    torch.testing.assert_close(boxes, old_boxes)
    torch.testing.assert_close(scores[..., [3, 1]], old_scores[..., [0, 2]], atol=0, rtol=1e-4)
    assert not torch.allclose(scores[..., 0], old_scores[..., 0], atol=0, rtol=1e-4)


@pytest.mark.parametrize("family", ["fast_detr", "detr", "retinanet", "faster_rcnn"])
@torch.no_grad()
def test_the_same_classes_in_another_order_give_the_same_detections(tmp_path, family):
    old, new = ["pit", "rust", "dent"], ["dent", "pit", "rust"]
    detectors = fine_tuned(tmp_path, family, old, new, {"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0})
    detectors[0].test_score_thresh = 0.0
    before, after = (detector([image_with([], [])])[0]["instances"][:3] for detector in detectors)
    assert [new[label] for label in after.pred_classes] == [old[label] for label in before.pred_classes] != []
    torch.testing.assert_close(after.scores, before.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(after.pred_boxes.tensor, before.pred_boxes.tensor, atol=0.01, rtol=0)


def test_extra_queries_start_fresh_and_no_object_stays_last(tmp_path):
    before, after = fine_tuned(tmp_path, "detr", ["pit"], ["pit", "dent"], {"MODEL.DETR.NUM_QUERIES": 20})
    assert torch.equal(after.decoder.queries[:8], before.decoder.queries)
    assert len(after.decoder.queries) == 20
    assert torch.equal(after.decoder.classifier.weight[[0, 2]], before.decoder.classifier.weight)


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(UserError, match="another architecture"):
        fine_tuned(tmp_path, "dense", ["pit"], ["pit"], {"MODEL.DENSE.WIDTH": 32})


def test_a_model_of_boxes_gains_a_mask_head(tmp_path):
    before, after = fine_tuned(tmp_path, "dense", ["pit"], ["pit"], {"MODEL.MASK_ON": True})
    inputs = torch.randn(1, 3, 64, 64), torch.tensor([[64, 64]])
    *found, masks = after.candidates(*inputs)
    assert all(map(torch.equal, found, before.candidates(*inputs))) and masks.shape == (1, 1, 32, 32)
