"""Configs that were written for Detectron2, held against Detectron2's own loader and solver."""

import copy
import json
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import CallbackHook
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils.file_io import Detectron2Handler

from contreg_d2.config import add_contreg_config, load_config
from contreg_d2.config.resolve import checked_copy, resolve
from contreg_d2.config.zoo import ZOO
from contreg_d2.data.records import Category, Dataset, ImageRecord
from contreg_d2.engine import train
from contreg_d2.engine.building import _sampled, build_initial_model
from contreg_d2.engine.optimizer import Updates
from contreg_d2.engine.schedule import Schedule
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.modeling import build_model
from contreg_d2.schema.values import flatten
from tests.modeling.shipped import image_with
from tests.tiny import StopAt, final_weights, logged, pairs, read_json, same_tensors

FPN, RETINANET = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
SMALL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.PIXEL_STD": [57.0] * 3,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 4,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 8,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 8,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "INPUT.SIZE": 64,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 2,
    "SOLVER.BASE_LR": 1e-4,
}


def photo(classes=(0,)):
    boxes = np.tile([10.0, 10, 200, 150], (len(classes), 1))
    outlines = [[np.array([[10.0, 10], [200, 10], [200, 150]])]] * len(classes)
    labels = np.array(classes, int), np.zeros(len(classes), bool)
    return ImageRecord(1, ZOO, "", 640, 480, boxes, *labels, outlines)


def resolved(cfg):
    """On images like COCO's."""
    cfg.INPUT.INTENSITY_RANGE = [0, 255]  # so that no file is read
    return resolve(checked_copy(cfg), Dataset(ZOO, "coco", [Category(1, "pit")], {"train": [photo()]}))


def stock(name):
    cfg = get_cfg()
    cfg.merge_from_file(str(ZOO / name))
    return cfg


def three_lines(tmp_path, name, source, data, changes=None):
    path = tmp_path / "mine.yaml"
    path.write_text(f"_BASE_: {name}\nMODEL:\n  CONTINUITY: {{METHOD: diff, SOURCES: [{source}]}}\n")
    places = {"DATASETS.PATH": data, "OUTPUT_DIR": tmp_path / "run"}
    return load_config(path, pairs(SMALL | places | (changes or {})))


@pytest.fixture(scope="module")
def shaped(surfaces, tmp_path_factory):
    """`surfaces` with a triangle in each box."""
    root = shutil.copytree(surfaces, tmp_path_factory.mktemp("shaped") / "data")
    for path in root.glob("annotations/*.json"):
        labels = read_json(path)
        for label in labels["annotations"]:
            x, y, width, height = label["bbox"]
            label["segmentation"] = [[x, y, x + width, y, x, y + height]]
        path.write_text(json.dumps(labels))
    return root


def test_each_config_keeps_all_its_values_or_is_refused_for_what_it_needs():
    names = [path.relative_to(ZOO) for path in ZOO.rglob("*.yaml")]
    refusals = {"keypoint": "keypoints", "panoptic": "panoptic", "semantic": "no boxes", "rpn_": "proposals"}
    refusals["fast_rcnn"] = "precomputed"
    ours = {"SEED", "OUTPUT_DIR", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "SOLVER.CHECKPOINT_PERIOD"}
    accepted = 0
    for name in names:
        if causes := [cause for word, cause in refusals.items() if word in name.name.lower()]:
            with pytest.raises(UserError, match=causes[0]):
                load_config(name)
            continue
        cfg, theirs = load_config(name), stock(name)
        given = dict(flatten(cfg)) | {"MODEL.META_ARCHITECTURE": cfg.MODEL.CONTINUITY.DETECTOR}
        assert {key for key, value in flatten(theirs) if given[key] != value} <= ours, name
        assert resolved(cfg).INPUT.SIZE >= 992
        accepted += 1
    assert accepted >= 63


@pytest.mark.parametrize(
    ("name", "size", "zooms", "crop"),
    [
        (FPN, 1056, [0.8, 1.0], 0),
        ("Cityscapes/mask_rcnn_R_50_FPN.yaml", 1376, [0.781, 1.0], 0),
        ("Misc/cascade_mask_rcnn_X_152_32x8d_FPN_IN5k_gn_dconv.yaml", 1056, [0.8, 1.08], 1),
    ],
)
def test_the_shorter_side_becomes_our_longer_one(name, size, zooms, crop):
    keys = resolved(load_config(name)).INPUT
    assert (size, "off", zooms, crop) == (keys.SIZE, keys.TILING.MODE, keys.AUGMENT.SCALE, keys.AUGMENT.CROP)


def test_the_users_values_stand_and_unused_keys_are_named(caplog):
    given = [
        "INPUT.SIZE",
        256,
        "INPUT.AUGMENT.SCALE",
        [1, 1],
        "INPUT.RANDOM_FLIP",
        "none",
        "SOLVER.EPOCHS",
        3,
    ]
    keys = resolved(load_config("quick_schedules/mask_rcnn_R_50_FPN_inference_acc_test.yaml", given)).INPUT
    assert (keys.SIZE, keys.AUGMENT.SCALE, keys.AUGMENT.HORIZONTAL_FLIP) == (256, [1, 1], 0)
    assert "no effect here: TEST.AUG; TEST.EXPECTED_RESULTS; SOLVER.EPOCHS" in caplog.text


@pytest.mark.parametrize(
    "solver",
    [
        {},
        {"LR_SCHEDULER_NAME": "WarmupCosineLR", "BIAS_LR_FACTOR": 2.0, "WEIGHT_DECAY_BIAS": 0.3},
        {"WARMUP_METHOD": "constant", "CLIP_GRADIENTS.ENABLED": True},
        {"CLIP_GRADIENTS.ENABLED": True, "CLIP_GRADIENTS.CLIP_TYPE": "norm"},
    ],
)
def test_the_steps_are_those_of_detectron2s_own_solver(solver):
    short = {"MAX_ITER": 8, "STEPS": (6, 7), "WARMUP_ITERS": 5, "WARMUP_FACTOR": 0.1, "WEIGHT_DECAY": 0.1}
    changes = [part for key, value in (short | solver).items() for part in (f"SOLVER.{key}", value)]
    cfg, theirs = load_config(RETINANET, changes), stock(RETINANET)
    theirs.merge_from_list(changes)
    model = torch.nn.Module()
    model.detector = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 1), torch.nn.GroupNorm(2, 4))
    twin, inputs = copy.deepcopy(model), torch.randn(2, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    schedule, updates = Schedule.from_config(cfg, 16, 1), Updates(cfg, model, torch.float32, 8)
    optimizer = build_optimizer(theirs, twin)
    scheduler = build_lr_scheduler(theirs, optimizer)
    for step in range(8):
        updates.learn([model.detector(inputs).sin().sum()], schedule.rate_factor(step), 1)
        optimizer.zero_grad()
        twin.detector(inputs).sin().sum().backward()
        optimizer.step(), scheduler.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (RETINANET, "p3"),
        ("COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml", "res5"),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml", "res4"),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", "p3"),
        ("Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml", "res3"),
    ],
)
def test_each_architecture_trains_with_the_regulariser(shaped, tmp_path, name, source):
    results = train(three_lines(tmp_path, name, source, shaped))
    first = logged(tmp_path / "run")[0]
    assert first["loss_continuity_first"] > 0 and ("loss_mask" in first) == ("mask" in name)
    assert first["lr"] == pytest.approx(1e-7) and results["test"]["AP"] >= 0
    assert Predictor(tmp_path / "run/model_best.pth").pipeline.bgr


def test_a_run_with_precise_batch_norms_resumes_from_its_own_config(surfaces, tmp_path):
    name, seen = "Misc/mask_rcnn_R_50_FPN_3x_syncbn.yaml", []
    cfg = three_lines(tmp_path, name, "p3", surfaces, {"TEST.PRECISE_BN.NUM_ITER": 3, "MODEL.MASK_ON": False})
    with pytest.raises(KeyboardInterrupt):
        train(cfg, hooks=[StopAt(1)])
    train(load_config(tmp_path / "run/config.yaml"), resume=True)
    cfg.OUTPUT_DIR = str(tmp_path / "whole")

    def note(trainer):
        seen.append(int(trainer.final_detector.backbone.fpn_lateral3.norm.num_batches_tracked))

    train(cfg, hooks=[CallbackHook(after_step=note)])
    assert seen == [1, 2 + 3]
    assert same_tensors(final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"))


def test_images_without_boxes_are_left_out_and_rare_classes_repeated():
    records = [*(photo() for _ in range(15)), photo([1]), photo([])]
    name = "LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    epoch = _sampled(load_config(name, ["DATALOADER.REPEAT_THRESHOLD", 9 / 16]), records)
    assert [epoch.count(record) for record in records] == [1] * 15 + [3, 0]
    assert _sampled(load_config("quick/baseline.yaml"), records) == records


def test_no_way_of_loading_a_recipe_trains_it_with_our_solver(tmp_path):
    before = stock(FPN)
    add_contreg_config(before)
    solver = resolved(before).SOLVER
    assert (solver.OPTIMIZER, solver.BASE_LR, solver.LR_SCHEDULER_NAME) == ("sgd", 0.02, "WarmupMultiStepLR")

    after = get_cfg()
    add_contreg_config(after)
    after.merge_from_file(str(ZOO / FPN))
    after.INPUT.MIN_SIZE_TRAIN = (800,)
    with pytest.raises(UserError, match="would not get its own solver"):
        resolved(after)
    with pytest.raises(UserError, match="must stand in the config file"):
        load_config("quick/baseline.yaml", ["DETECTRON2_RECIPE", True])


@pytest.mark.parametrize(
    ("more", "optimizer"),
    [
        ("", "sgd"),
        ("SOLVER: {EPOCHS: 3}", "adamw"),
        ("CONTREG_VERSION: 1", "adamw"),
        ("DETECTRON2_RECIPE: false", "adamw"),
        ("DETECTRON2_RECIPE: true\nSOLVER: {EMA_DECAY: 0.9}", "sgd"),
    ],
)
def test_a_file_that_was_written_for_this_project_keeps_our_defaults(tmp_path, more, optimizer):
    (tmp_path / "mine.yaml").write_text(f"MODEL: {{META_ARCHITECTURE: RetinaNet}}\n{more}")
    assert optimizer == load_config(tmp_path / "mine.yaml").SOLVER.OPTIMIZER


def test_python_in_a_config_is_not_run(tmp_path):
    text = (ZOO / "Base-RetinaNet.yaml").read_text()
    (tmp_path / "mine.yaml").write_text(text.replace("[32,", f"[open('{tmp_path}/mark', 'w') and 32,"))
    with pytest.raises(UserError, match="line 8 is Python, which is never run"):
        load_config(tmp_path / "mine.yaml")
    assert not (tmp_path / "mark").exists()


def test_the_zoos_weights_are_downloaded(tmp_path, monkeypatch):
    small = pairs(SMALL | {"MODEL.NUM_CLASSES": 1})
    weights = build_model(load_config(RETINANET, small)).detector.backbone.bottom_up.state_dict()
    content = {
        "model": {n: w.numpy() for n, w in weights.items()},
        "__author__": "",
        "matching_heuristics": 1,
    }
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(content))

    def start_from(name):
        cfg = load_config(RETINANET, [*small, "MODEL.WEIGHTS", f"detectron2://{name}"])
        return build_initial_model(cfg, [Category(1, "pit")]).detector.backbone.bottom_up

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(
            Detectron2Handler, "S3_DETECTRON2_PREFIX", f"http://127.0.0.1:{server.server_port}/"
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
        torch.testing.assert_close(start_from("R-50.pkl").state_dict(), weights)
        with pytest.raises(UserError, match=r"R-51\.pkl cannot be downloaded.*404"):
            start_from("R-51.pkl")
        server.shutdown()


@META_ARCH_REGISTRY.register()
class FcosOfAPlugin(FCOS):
    def __init__(self, cfg):
        backbone, classes = build_backbone(cfg), cfg.MODEL.NUM_CLASSES
        head = FCOSHead(input_shape=[*backbone.output_shape().values()], num_classes=classes, conv_dims=[8])
        pixels = {"pixel_mean": cfg.MODEL.PIXEL_MEAN, "pixel_std": cfg.MODEL.PIXEL_STD}
        super().__init__(backbone=backbone, head=head, num_classes=classes, **pixels)


def test_fcos_trains_in_16_bits_and_on_images_without_boxes(surfaces, tmp_path):
    def on_an_empty_image(trainer):
        losses.update(trainer.wrapper.detector([image_with([], [])]))

    changes = {"MODEL.META_ARCHITECTURE": "FcosOfAPlugin", "SOLVER.AMP.ENABLED": True, "TEST.AMP": True}
    losses = {}
    train(
        three_lines(tmp_path, RETINANET, "p3", surfaces, changes),
        hooks=[CallbackHook(after_step=on_an_empty_image)],
    )
    assert logged(tmp_path / "run")[0]["loss_fcos_loc"] > 0
    assert losses["loss_fcos_cls"] > 0 == losses["loss_fcos_loc"] == losses["loss_fcos_ctr"]
