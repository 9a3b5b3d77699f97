import json

import numpy as np
import onnx
import pytest
import torch

from contreg_d2.data.records import Category
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.inference.export import TOLERANCE, export
from contreg_d2.modeling import build_model
from contreg_d2.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from tests.modeling.shipped import image_with, mixed_batch, small_config, take_statistics
from tests.tiny import pairs, tiny_run


def untrained_checkpoint(family, path, overrides=()):
    cfg = small_config(family, "mc", overrides)
    torch.manual_seed(0)
    model = build_model(cfg)
    take_statistics(model, lambda: model(mixed_batch()))
    categories = [Category(0, "긁힘"), Category(7, "<b>x</b>")]
    state = model.detector.state_dict()
    save_checkpoint(Checkpoint(cfg, categories, state, 0.5, 0.1, model.regularizer.state_dict()), path)
    return path


@pytest.mark.parametrize("family", ["detr", "fast_detr", "dense", "yolov8", "yolov10", "yolo11", "yolov12"])
def test_onnx_scores_a_padded_image_as_pytorch_does(tmp_path, family):
    weights = untrained_checkpoint(family, tmp_path / "model.pth")
    assert export(weights, tmp_path / "model.onnx") < TOLERANCE
    image = mixed_batch()[0]["image"].permute(1, 2, 0).numpy()
    expected, actual = (
        Predictor(tmp_path / name)(image, threshold=0) for name in ("model.pth", "model.onnx")
    )
    assert len(expected) > 1
    np.testing.assert_allclose(actual.scores[:5], expected.scores[:5], rtol=1e-2)
    assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.1
    assert actual.categories == expected.categories


@pytest.mark.parametrize("flips", ["off", "on"])
def test_a_model_with_a_window_takes_inputs_of_any_shape(tmp_path, flips):
    keys = {f"INPUT.TILING.{key}": value for key, value in {"MODE": "on", "SCALE": 1, "WINDOW": 192}.items()}
    keys["MODEL.DENSE.FLIP_AVERAGING"] = flips
    export(untrained_checkpoint("dense", tmp_path / "model.pth", pairs(keys)), tmp_path / "model.onnx")
    predictors = [Predictor(tmp_path / name) for name in ("model.pth", "model.onnx")]
    for shape in [(50, 170), (300, 100)]:
        image = image_with([(4, 6, 38, 40)], [0], shape)["image"].permute(1, 2, 0).numpy()
        expected, actual = (predictor(image, threshold=0) for predictor in predictors)
        np.testing.assert_allclose(actual.scores[:5], expected.scores[:5], rtol=1e-2)
        assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.1
    assert [len(predictor.pipeline.windows(*shape)) for predictor in predictors] == [2, 2]


@pytest.mark.parametrize("family", ["deformable_detr", "faster_rcnn", "retinanet"])
def test_the_others_say_that_they_cannot_and_export_a_checkpoint(tmp_path, family):
    weights = untrained_checkpoint(family, tmp_path / "model.pth")
    with pytest.raises(UserError, match="cannot be exported to ONNX"):
        export(weights, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
    export(weights, tmp_path / "slim.pth")
    image = mixed_batch()[0]["image"].permute(1, 2, 0).numpy()
    assert np.array_equal(*(Predictor(path)(image, 0).scores for path in (weights, tmp_path / "slim.pth")))


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_a_regularised_model_exports_to_the_graph_of_its_baseline(surfaces, tmp_path, family):
    graphs, shapes = [], []
    for arm in ("baseline", "mc"):
        run = tmp_path / arm
        tiny_run(surfaces, run, {"MODEL.DENSE.FLIP_AVERAGING": "off"}, config=f"{family}/r18_{arm}.yaml")
        export(run / "model_best.pth", run / "model.onnx")
        export(run / "model_best.pth", run / "slim.pth")
        graph, slim = onnx.load(run / "model.onnx").graph, load_checkpoint(run / "slim.pth")
        graphs.append((list(graph.node), [(tensor.name, list(tensor.dims)) for tensor in graph.initializer]))
        shapes.append({name: tensor.shape for name, tensor in slim.detector.items()})
        assert not slim.regularizer and not slim.training
    assert load_checkpoint(tmp_path / "mc/model_best.pth").regularizer
    assert graphs[0] == graphs[1]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("op_type", ["Sigmoid", "TopK"])
def test_a_graph_that_scores_or_ranks_otherwise_is_not_written(tmp_path, monkeypatch, op_type):
    load = onnx.load_from_string

    def load_and_spoil(content):
        model = load(content)
        node = [node for node in model.graph.node if node.op_type == op_type][-1]
        if op_type == "TopK":
            next(attribute for attribute in node.attribute if attribute.name == "largest").i = 0
        else:
            node.op_type = "Tanh"
        return model

    monkeypatch.setattr(onnx, "load_from_string", load_and_spoil)
    with pytest.raises(UserError, match="differs from PyTorch"):
        export(untrained_checkpoint("fast_detr", tmp_path / "model.pth"), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_the_metadata_describes_classes_and_preprocessing(finished_run, bundle):
    model = onnx.load(bundle / "model.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert [category["name"] for category in metadata["categories"]] == ["scratch", "pit", "stain"]
    assert (metadata["preprocessing"]["size"], metadata["preprocessing"]["tiled"]) == (64, False)
    assert metadata["threshold"] == load_checkpoint(finished_run / "model_best.pth").threshold
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_checkpoint_is_not_exported_over_itself(finished_run):
    with pytest.raises(UserError, match="over the checkpoint itself"):
        export(finished_run / "model_best.pth", finished_run / "model_best.pth")


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_onnx_gives_the_masks_of_pytorch(tmp_path, family):
    keys = {"MODEL.MASK_ON": True, "MODEL.DENSE.FLIP_AVERAGING": "off"}
    if family == "dense":
        keys |= {"INPUT.TILING.MODE": "on", "INPUT.TILING.SCALE": 1, "INPUT.TILING.WINDOW": 192}
    checkpoint = load_checkpoint(untrained_checkpoint(family, tmp_path / "model.pth", pairs(keys)))
    weight = checkpoint.detector["mask_head.output.weight"].normal_(
        generator=torch.Generator().manual_seed(0)
    )
    weight -= weight.mean(1, keepdim=True)
    checkpoint.detector["mask_head.output.bias"].zero_()
    save_checkpoint(checkpoint, tmp_path / "model.pth")
    assert export(tmp_path / "model.pth", tmp_path / "model.onnx") < TOLERANCE
    image = image_with([(4, 6, 38, 40)], [0], (70, 170))["image"].permute(1, 2, 0).numpy()
    found = (Predictor(tmp_path / name)(image, threshold=0) for name in ("model.pth", "model.onnx"))
    expected, actual = (own.shapes[0].within((0, 0, 170, 70)) for own in found)
    rarer = min(expected.area, 70 * 170 - expected.area)
    assert (expected - actual).area + (actual - expected).area < 0.02 * rarer
