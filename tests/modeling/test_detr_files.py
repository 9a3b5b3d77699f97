"""DETR's weights in each form that they are handed round in, whole and in parts."""

import argparse
import json

import pytest
import torch
import torchvision
import transformers
from torch import nn

from contreg_d2.data.records import Category
from contreg_d2.engine.building import build_initial_model
from contreg_d2.errors import UserError
from contreg_d2.runs.checkpoint import Checkpoint, save_checkpoint
from tests.modeling.shipped import small_config
from tests.modeling.test_detectron2_weights import LeavesAMark, faster_rcnn

CLASSES = [Category(1, "pit"), Category(2, "dent")]
R18 = [
    "MODEL.RESNETS.DEPTH",
    18,
    "MODEL.RESNETS.STEM_OUT_CHANNELS",
    64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS",
    64,
]
assert_close = torch.testing.assert_close


def start_from(source, family="detr", *overrides):
    torch.manual_seed(0)
    cfg = small_config(family, overrides=["MODEL.WEIGHTS", source, *overrides])
    return build_initial_model(cfg, CLASSES).detector.eval()


def shaken(module):
    with torch.no_grad():
        for tensor in filter(torch.is_floating_point, module.state_dict().values()):
            tensor *= 0.8 + 0.4 * torch.rand_like(tensor)
    return module.eval()


@pytest.fixture(scope="module")
def original():
    """PyTorch's own layers, which the original DETR adapted, under the names that it gives them."""
    torch.manual_seed(1)
    resnet = torchvision.models.resnet18()
    resnet.fc = nn.Identity()
    transformer = nn.Transformer(64, 4, 1, 2, 64, batch_first=True)
    transformer.encoder.norm = None
    regressor = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 4)])
    parts = {
        "backbone": nn.ModuleList([nn.ModuleDict({"body": resnet})]),
        "transformer": transformer,
        "input_proj": nn.Conv2d(512, 64, 1),
        "query_embed": nn.Embedding(8, 64),
        "class_embed": nn.Linear(64, 3),
        "bbox_embed": nn.ModuleDict({"layers": regressor}),
    }
    return shaken(nn.ModuleDict(parts))


def save_original(original, path, zipped=True, **args):
    content = {"model": original.state_dict(), "epoch": 299, "args": argparse.Namespace(**args)}
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


@pytest.mark.parametrize("zipped", [True, False])
@torch.no_grad()
def test_the_originals_checkpoint_gives_its_layers_outputs(original, tmp_path, caplog, zipped):
    ours = start_from(save_original(original, tmp_path / "checkpoint.pth", zipped, nheads=4), "detr", *R18)
    images, x, memory = torch.randn(1, 3, 64, 64), torch.randn(1, 8, 64), torch.randn(1, 5, 64)
    assert_close(ours.backbone(images)["res5"].mean((2, 3)), original.backbone[0].body(images))
    assert_close(ours.encoder.layers[0](x, 0, None), original.transformer.encoder(x))
    decoded = x
    for layer in ours.decoder.layers:
        decoded = layer(decoded, 0, memory, memory)
    assert_close(ours.decoder.norm(decoded), original.transformer.decoder(x, memory))
    first, second, third = original.bbox_embed.layers
    assert_close(ours.decoder.regressor(x), third(second(first(x).relu()).relu()))
    assert_close(ours.decoder.classifier(x), original.class_embed(x))
    assert_close(ours.decoder.queries, original.query_embed.weight)
    assert_close(ours.encoder.projection.state_dict(), original.input_proj.state_dict())
    assert not caplog.text


def test_differences_that_no_shape_shows_are_named(original, tmp_path, caplog):
    path = save_original(original, tmp_path / "checkpoint.pth", nheads=8, dilation=True)
    start_from(path, "detr", *R18, "MODEL.DETR.DECODER_LAYERS", 1)
    assert "26 weights that this one lacks, such as decoder.layers.1" in caplog.text
    assert "8 attention heads, and a dilated backbone" in caplog.text


def test_no_code_is_run_from_the_args(original, tmp_path):
    path = tmp_path / "checkpoint.pth"
    start_from(save_original(original, path, output_dir=tmp_path), "detr", *R18)
    for zipped in (True, False):
        save_original(nn.Linear(1, 1), path, zipped, output_dir=LeavesAMark(tmp_path / "mark"))
        with pytest.raises(UserError, match=r"checkpoint\.pth: damaged, or not"):
            start_from(path)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    "form", ["safetensors", "safetensors/model.safetensors", "bin", "bin/pytorch_model.bin"]
)
@torch.no_grad()
def test_transformers_files_and_folders_give_its_boxes(tmp_path, form):
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 128, 256], out_indices=[4])
    sizes = {
        f"{part}_{key}": 4 if "heads" in key else 64
        for part in ("encoder", "decoder")
        for key in ("ffn_dim", "attention_heads")
    }
    config = transformers.DetrConfig(
        backbone_config=resnet,
        d_model=64,
        encoder_layers=1,
        decoder_layers=2,
        num_queries=8,
        num_labels=2,
        **sizes,
    )
    torch.manual_seed(1)
    theirs = shaken(transformers.DetrForObjectDetection(config))
    theirs.save_pretrained(tmp_path / "safetensors")
    config.save_pretrained(tmp_path / "bin")
    torch.save(theirs.state_dict(), tmp_path / "bin/pytorch_model.bin")
    ours, images = (
        start_from(tmp_path / form, "detr", "MODEL.RESNETS.RES2_OUT_CHANNELS", 32),
        torch.randn(1, 3, 64, 64),
    )
    decoded, expected = ours.decode(images, torch.tensor([[64, 64]])), theirs(images)
    assert_close(decoded.logits[-1], expected.logits, rtol=0, atol=1e-4)
    assert_close(decoded.boxes[-1], expected.pred_boxes, rtol=0, atol=1e-4)


def test_a_folder_without_usable_weights_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"holds no model\.safetensors or pytorch_model\.bin"):
        start_from(tmp_path)
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr"})[:-1])
    with pytest.raises(UserError, match=r"config\.json: damaged"):
        start_from(tmp_path)


def changed_parts(detector, fresh):
    old = fresh.state_dict()
    return {
        name.split(".")[0] for name, new in detector.state_dict().items() if not torch.equal(new, old[name])
    }


@pytest.mark.parametrize("family", ["fast_detr", "dense"])
def test_detrs_backbone_serves_another_detector(original, tmp_path, family):
    path, timm = save_original(original, tmp_path / "checkpoint.pth"), ["MODEL.TIMM.NAME", "resnet18"]
    ours = start_from(path, family, *timm, "MODEL.WEIGHTS_PARTS", ["backbone"])
    assert changed_parts(ours, start_from("", family, *timm)) == {"backbone"}
    assert_close(ours.backbone.network.state_dict(), original.backbone[0].body.state_dict())


def test_a_part_of_our_own_checkpoint_serves_another_detector(tmp_path):
    dense = shaken(start_from("", "dense"))
    save_checkpoint(
        Checkpoint(small_config("dense"), CLASSES, dense.state_dict()), path := tmp_path / "dense.pth"
    )
    ours = start_from(path, "fast_detr", "MODEL.WEIGHTS_PARTS", ["backbone"])
    assert changed_parts(ours, start_from("", "fast_detr")) == {"backbone"}
    assert_close(ours.backbone.state_dict(), dense.backbone.state_dict())
    for source, parts, message in [
        (path, [], "set MODEL.WEIGHTS_PARTS"),
        (path, ["encoder"], "it has no encoder"),
        (path, ["back"], "no part back, only backbone, encoder, decoder"),
        ("", ["backbone"], "needs MODEL.WEIGHTS"),
    ]:
        with pytest.raises(UserError, match=message):
            start_from(source, "fast_detr", "MODEL.WEIGHTS_PARTS", parts)


def test_a_part_of_detectron2s_file(tmp_path):
    torch.save({"model": shaken(faster_rcnn()).state_dict()}, tmp_path / "model_final.pth")
    ours = start_from(
        tmp_path / "model_final.pth", "faster_rcnn", "MODEL.WEIGHTS_PARTS", ["proposal_generator"]
    )
    assert changed_parts(ours, start_from("", "faster_rcnn")) == {"proposal_generator"}
