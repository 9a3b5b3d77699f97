import copy
import json

import pytest
import torch
import transformers

from contreg_d2.errors import UserError
from contreg_d2.modeling.wrapper import recording
from tests.modeling.shipped import image_with, mixed_batch, small_model

TYPES = ["deformable_detr", "conditional_detr", "rt_detr"]


def native_model(detector, **changes):
    """The same architecture as transformers builds it, with its own timm backbone."""
    config = copy.deepcopy(detector.network.config)
    config.backbone_config = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[2, 3, 4])
    config.update(changes)
    torch.manual_seed(1)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("kind", TYPES)
def test_stored_weights_give_the_packages_own_boxes_and_loss(kind, tmp_path):
    detector = small_model(kind, overrides=["MODEL.TIMM.FREEZE_NORM", True]).detector
    native = native_model(detector)
    native.save_pretrained(tmp_path)
    detector.load_pretrained(str(tmp_path))

    images, sizes = torch.randn(2, 3, 64, 96), torch.tensor([[64, 96], [32, 64]])
    mask = torch.ones(2, 64, 96, dtype=torch.long)
    mask[1, 32:] = mask[1, :, 64:] = 0
    second_extent = [96, 64] if kind == "rt_detr" else [64, 32]
    extents = torch.tensor([[96, 64], second_extent])
    with torch.no_grad():
        boxes, scores = detector.eval().candidates(images, sizes)
        expected = native.eval()(images, mask)
    torch.testing.assert_close(scores, expected.logits.sigmoid(), rtol=1e-3, atol=1e-5)
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    torch.testing.assert_close(centres, expected.pred_boxes[..., :2] * extents[:, None], rtol=0, atol=0.01)

    targets = [image_with([(8, 4, 40, 28)], [label])["instances"] for label in (0, 1)]
    labels = [
        {"class_labels": torch.tensor([label]), "boxes": torch.tensor([[24, 16, 32, 24]]) / extent.repeat(2)}
        for label, extent in enumerate(extents)
    ]
    torch.manual_seed(2)
    ours = sum(detector.train().losses(images, sizes, targets).values())
    torch.manual_seed(2)
    torch.testing.assert_close(ours, native.train()(images, mask, labels=labels).loss, rtol=1e-3, atol=0)


def test_encoder_maps_put_each_token_back_in_its_cell():
    detector = small_model("deformable_detr").detector.eval()
    tokens = []
    detector.network.model.encoder.register_forward_hook(lambda _, __, output: tokens.append(output[0]))
    with torch.no_grad(), recording(detector.feature_maps()) as maps:
        detector(mixed_batch())
    assert torch.equal(maps["encoder4"][:, :, 2, 5], tokens[0][:, 8 * 12 + 2 * 6 + 5])
    assert torch.equal(maps["encoder6"][:, :, 0, 1], tokens[0][:, -1])


def test_the_timm_keys_reach_the_backbone():
    keys = ["MODEL.BACKBONE.FREEZE_AT", 2, "MODEL.TIMM.FREEZE_NORM", True]
    network = small_model("deformable_detr", overrides=keys).train().detector.backbone.network
    assert not network.layer1[0].conv1.weight.requires_grad
    assert network.layer2[0].conv1.weight.requires_grad
    assert not network.layer2[0].bn1.training


def test_other_classes_leave_a_fresh_head_and_other_architectures_are_refused(tmp_path, caplog):
    detector = small_model("deformable_detr").detector
    native = native_model(detector, num_labels=5)
    native.save_pretrained(tmp_path)
    head = detector.network.class_embed[0].weight.clone()
    detector.load_pretrained(str(tmp_path))
    assert "starts fresh" in caplog.text
    assert torch.equal(detector.network.class_embed[0].weight, head)
    assert torch.equal(detector.network.model.level_embed, native.model.level_embed)

    for key, value, message in (
        ("DECODER_LAYERS", 3, "another architecture"),
        ("NUM_HEADS", 2, "NUM_HEADS is 2"),
        ("TYPE", "rt_detr", "TYPE is rt_detr"),
    ):
        other = small_model("deformable_detr", overrides=[f"MODEL.TRANSFORMERS.{key}", value]).detector
        with pytest.raises(UserError, match=message):
            other.load_pretrained(str(tmp_path))


def test_a_bin_file_loads_by_itself_or_in_its_folder_but_needs_its_config(tmp_path):
    native = native_model(small_model("deformable_detr").detector)
    native.config.save_pretrained(tmp_path)
    torch.save(native.state_dict(), tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        detector = small_model("deformable_detr").detector
        detector.load_pretrained(str(source))
        assert torch.equal(detector.network.model.level_embed, native.model.level_embed)
    with pytest.raises(UserError, match="absent: no such file"):
        detector.load_pretrained(str(tmp_path / "absent"))
    (tmp_path / "config.json").write_text(json.dumps([]))
    with pytest.raises(UserError, match=r"config\.json, with a model_type"):
        detector.load_pretrained(str(tmp_path))
