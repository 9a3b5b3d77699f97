import pytest
import torch

from contreg_d2.errors import UserError
from contreg_d2.modeling.backbones import adapt_to_timm
from tests.modeling.shipped import image_with, small_config, small_model


def dense_on(name, *overrides):
    return small_model("dense", overrides=["MODEL.TIMM.NAME", name, *overrides])


@pytest.mark.parametrize(
    ("name", "maps"),
    [
        ("test_resnet", "[res3, res4]"),
        ("test_efficientnet", "[res2, res3, res4]"),
        ("test_convnext", "[res3, res4]"),
        ("swin_tiny_patch4_window7_224", "[res2, res3]"),
    ],
)
def test_every_weight_that_is_built_to_train_gets_a_gradient(name, maps):
    model = dense_on(name, "MODEL.TIMM.OUT_FEATURES", maps).train()
    sum(model([image_with([(4, 6, 38, 40)], [0])] * 2).values()).backward()
    assert [key for key, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    assert len(model.detector.backbone.network(torch.zeros(2, 3, 64, 64))) < 5


def test_a_released_config_still_builds_the_stage_that_its_weights_have():
    for version, built in ((1, True), (2, False)):
        model = dense_on(
            "test_resnet", "MODEL.TIMM.OUT_FEATURES", "[res3, res4]", "MODEL.TIMM.VERSION", version
        )
        assert any("layer4" in name for name in model.state_dict()) == built


def test_freezing_the_stem_of_a_network_whose_first_map_is_res2():
    backbone = dense_on("test_convnext", "MODEL.BACKBONE.FREEZE_AT", 1).detector.backbone
    assert {
        name.startswith("network.stem") for name, p in backbone.named_parameters() if not p.requires_grad
    } == {True}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("test_vit", [], "offers res4"),
        ("inception_v3", [], "is not 1/8 of the image"),
        ("hrnet_w18_small", ["MODEL.BACKBONE.FREEZE_AT", 2], "FREEZE_AT 0"),
        ("test_resnet", ["MODEL.TIMM.OUT_FEATURES", "[res3, res5]"], "consecutive maps"),
        ("nope", [], "MODEL.TIMM.NAME nope"),
    ],
)
def test_a_network_that_cannot_serve_is_one_line(name, overrides, message):
    with pytest.raises(UserError, match=message) as error:
        dense_on(name, *overrides)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "overrides", "mean"),
    [
        ("mobilevit_xxs", [], [0, 0, 0]),
        ("resnetv2_50x1_bit", [], [127.5] * 3),
        ("resnet18.a1_in1k", [], [123.675, 116.28, 103.53]),
        ("mobilevit_xxs", ["MODEL.PIXEL_MEAN", [1, 2, 3]], [1, 2, 3]),
    ],
)
def test_a_network_gets_the_mean_that_it_was_pretrained_with(name, overrides, mean):
    cfg = small_config("dense", overrides=["MODEL.TIMM.NAME", name, *overrides])
    adapt_to_timm(cfg)
    assert mean == cfg.MODEL.PIXEL_MEAN


@pytest.mark.parametrize(("name", "skips"), [("test_resnet", True), ("dla46_c", False)])
def test_blocks_are_skipped_in_the_networks_that_can(name, skips):
    model = dense_on(name, "MODEL.TIMM.DROP_PATH", 0.5)
    assert any(getattr(module, "drop_prob", 0) == 0.5 for module in model.modules()) == skips
