import copy

import pytest
import torch

from contreg_d2.errors import UserError
from contreg_d2.modeling import FeatureMap
from contreg_d2.modeling.wrapper import recording
from tests.modeling.shipped import image_with, mixed_batch, small_model


def continuity_terms(losses):
    return {name: loss for name, loss in losses.items() if name.startswith("loss_continuity_")}


@pytest.mark.parametrize("arm", ["mc", "diff"])
@pytest.mark.parametrize("source", ["res4", "encoder"])
def test_the_gradient_reaches_the_first_layer_of_the_backbone(arm, source):
    model = small_model("detr", arm, ["MODEL.CONTINUITY.SOURCES", [source]]).train()
    sum(continuity_terms(model(mixed_batch())).values()).backward()
    assert model.detector.backbone.stem.conv1.weight.grad.any()
    assert model.detector.decoder.queries.grad is None


def test_no_auxiliary_module_runs_in_evaluation():
    model, calls = small_model("detr", "mc"), []
    for module in model.regularizer.modules():
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    model.eval()(mixed_batch())
    assert calls == []
    model.train()(mixed_batch())
    assert calls
    assert not any(module._forward_hooks for module in model.detector.modules())


@pytest.mark.parametrize(
    ("source", "cause"),
    [("queries", "object queries"), ("res9", "not a map of this detector"), ("res3", "is frozen")],
)
def test_an_unusable_source_lists_the_usable_ones(source, cause):
    with pytest.raises(UserError, match=f"{source} .*{cause}.* The usable maps are res4, res5, encoder."):
        small_model("detr", "diff", ["MODEL.BACKBONE.FREEZE_AT", 3, "MODEL.CONTINUITY.SOURCES", [source]])


@pytest.mark.parametrize("family", ["detr", "dense"])
def test_the_ratio_of_the_two_losses_does_not_depend_on_the_batch_size(family):
    model = small_model(family, "diff").train()

    def ratio(batch):
        losses = model(batch)
        return sum(continuity_terms(losses).values()) / sum(losses.values())

    torch.testing.assert_close(ratio(mixed_batch()), ratio(mixed_batch() * 3), rtol=1e-3, atol=0)


def test_remnants_and_fill_reach_the_weight_map():
    model = small_model("dense", "diff", ["MODEL.CONTINUITY.GAMMA", 0]).train()
    item = mixed_batch()[0]
    assert all(continuity_terms(model([item] * 2)).values())
    for extra in (
        {"region_boxes": torch.tensor([[0.0, 0, 96, 64]])},
        {"valid": torch.zeros(64, 90, dtype=torch.bool)},
    ):
        assert not any(continuity_terms(model([item | extra] * 2)).values())


def test_a_map_is_recorded_before_the_next_layer_changes_it_in_place():
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 1), torch.nn.ReLU(inplace=True))
    image = torch.randn(1, 1, 8, 8)
    with recording({"first": FeatureMap(network[0], 4, 1)}) as maps:
        network(image)
    assert torch.equal(maps["first"], network[0](image))
    assert maps["first"].min() < 0


def test_a_region_mask_takes_the_place_of_the_boxes():
    model, item = small_model("dense", "diff").train(), image_with([(8, 16, 40, 48)], [0])
    filled = torch.zeros(64, 64, dtype=torch.bool)
    filled[16:48, 8:40] = True

    def loss(**extra):
        return model([item | extra, item | extra])["loss_continuity_first"].item()

    assert loss(region_mask=filled) == pytest.approx(loss())
    assert loss(region_mask=filled & torch.eye(64, dtype=torch.bool)) != pytest.approx(loss())


@pytest.mark.parametrize("unlabelled", [0, 2])
def test_hidden_blocks_change_neither_the_detectors_losses_nor_its_running_statistics(unlabelled):
    model = small_model("dense", "diff", ["MODEL.CONTINUITY.METHOD", "masked"]).train()
    bare, batch = copy.deepcopy(model.detector), mixed_batch()
    torch.manual_seed(0)
    losses = model(batch + [batch[0] | {"labelled": False}] * unlabelled)
    torch.manual_seed(0)
    expected = bare(batch)
    assert losses.pop("loss_continuity_masked") > 0
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(model.detector.state_dict(), bare.state_dict())
    assert any("running_mean" in name for name in bare.state_dict())
