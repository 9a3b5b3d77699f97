from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.config.loading import load_as_of
from contreg_d2.config.resolve import resolve
from contreg_d2.data.records import Category, Dataset
from contreg_d2.errors import UserError
from contreg_d2.schema.values import with_values
from tests.data.exports import record


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Makes a data set of one image, from its side and its boxes' side."""
    monkeypatch.chdir(tmp_path)

    def make(image, box, count=1):
        only = replace(record("a.png", [[0, 0, box, box]] * count, size=(image, image)), path=Path("a.png"))
        Image.new("L", (1, 1)).save(only.path)
        return Dataset(Path(), "coco", [Category(1, "pit")], {"train": [only], "val": [], "test": []})

    return make


def input_of(cfg):
    tiling = cfg.INPUT.TILING
    return cfg.INPUT.SIZE, tiling.MODE, tiling.SCALE, tiling.WINDOW, list(cfg.MODEL.TIMM.OUT_FEATURES)


USUAL = ["res3", "res4", "res5"]


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("dense", "", (160, "on", 0.5, 1024, ["res3", "res4"])),
        ("fast_detr", "", (160, "on", 0.5, 0, ["res3", "res4"])),
        ("dense", "INPUT.SIZE 320", (320, "off", 1, 0, USUAL)),
        ("dense", "INPUT.SIZE 160", (160, "off", 1, 0, ["res2", *USUAL])),
        ("dense", "INPUT.SIZE 160 INPUT.TILING.MODE on", (160, "on", 1, 0, USUAL)),
        ("dense", "INPUT.TILING.SCALE 0.75 MODEL.DENSE_HEAD.LEVELS given", (192, "on", 0.75, 1024, USUAL)),
        ("dense", "MODEL.CONTINUITY.SOURCES [p5]", (160, "on", 0.5, 1024, USUAL)),
    ],
)
def test_what_the_user_leaves_open_follows_the_data(data, family, overrides, expected):
    given = load_config(f"{family}/r18_mc.yaml", overrides.split())
    cfg = resolve(given, data(640, 30))
    assert input_of(cfg) == expected
    assert cfg.is_frozen()
    assert given.MODEL.NUM_CLASSES == 0
    assert resolve(cfg, data(640, 30)) == cfg
    assert {source[-1] for source in cfg.MODEL.CONTINUITY.SOURCES} <= {
        "r",
        *(name[-1] for name in expected[4]),
    }


@pytest.mark.parametrize(
    ("box", "blur", "overrides", "scale"),
    [(30, 0, "", 0.9375), (30, 3, "", 0.5), (30, 0, "INPUT.TILING.KEEP_DETAIL False", 0.5), (60, 0, "", 0.5)],
)
def test_small_defects_are_shrunk_less_if_their_edges_are_sharp(data, box, blur, overrides, scale):
    dataset, pixels = data(640, box), np.zeros((640, 640), np.uint8)
    pixels[:box, :box] = 200
    cv2.imwrite("a.png", cv2.GaussianBlur(pixels, (0, 0), blur) if blur else pixels)
    cfg = resolve(load_config("dense/r18_baseline.yaml", overrides.split()), dataset)
    assert ("on", scale) == (cfg.INPUT.TILING.MODE, cfg.INPUT.TILING.SCALE)


@pytest.mark.parametrize(("sides", "closed"), [([25, 30, 35, 45], True), ([12, 30, 35, 90], False)])
def test_the_zoom_closes_only_where_boxes_are_of_one_size(data, sides, closed):
    dataset = data(640, 30, count=4)
    boxes = np.array([[0.0, 0, side, side] for side in sides])
    dataset.splits["train"][0] = replace(dataset.splits["train"][0], boxes=boxes)
    cfg = resolve(load_config("fast_detr/r18_baseline.yaml"), dataset)
    assert closed == (cfg.INPUT.AUGMENT.CLOSE_SCALE > 0)


def test_a_window_needs_a_convolutional_detector(data):
    with pytest.raises(UserError, match="WINDOW must be 0"):
        resolve(load_config("fast_detr/r18_mc.yaml", ["INPUT.TILING.WINDOW", 512]), data(640, 30))


def test_fine_tuning_keeps_the_checkpoints_scale_tiling_and_levels(data):
    cfg = load_config("dense/r18_baseline.yaml")
    start = resolve(cfg, data(640, 30))
    assert input_of(resolve(cfg, data(200, 150), start=start)) == input_of(start)
    whole = resolve(with_values(cfg, {"INPUT.TILING.MODE": "off"}), data(200, 150), start=start)
    assert input_of(whole) == (160, "off", 1, 0, ["res3", "res4"])


@pytest.mark.parametrize("name", ["dense/r18_mc.yaml", "fast_detr/r18_mc.yaml", "yolo11/m_mc.yaml"])
def test_a_run_of_the_released_recipe_resumes_as_it_began(data, name):
    saved = resolve(load_as_of(0, name), data(640, 8))
    assert saved != resolve(load_config(name), data(640, 8))
    assert resolve(load_config(name), data(640, 8), saved) == saved
    changed = resolve(load_config(name, ["SOLVER.BASE_LR", 0.5]), data(640, 8), saved)
    assert changed.SOLVER.BASE_LR == 0.5


@pytest.mark.parametrize(("name", "warned"), [("detr/r50", "MODEL.DETR"), ("deformable_detr/r50", None)])
def test_only_a_detector_with_too_few_queries_is_warned(data, caplog, name, warned):
    resolve(load_config(f"{name}_baseline.yaml", ["MODEL.DETR.NUM_QUERIES", 100]), data(200, 30, count=150))
    assert ("NUM_QUERIES" in caplog.text) == bool(warned)


def test_a_kept_scale_at_which_the_new_defects_vanish_is_warned_of(data, caplog):
    cfg = load_config("dense/r18_baseline.yaml")
    start = resolve(cfg, data(200, 80))
    assert "under 2 px" not in caplog.text
    resolve(cfg, data(4000, 20), start=start)
    assert "under 2 px" in caplog.text


@pytest.mark.parametrize(
    ("image", "overrides", "expected"),
    [
        (200, "", "on"),
        (640, "", "off"),
        (640, "MODEL.DENSE.FLIP_AVERAGING on", "on"),
        (200, "INPUT.SIZE 320", "off"),
        (200, "INPUT.AUGMENT.HORIZONTAL_FLIP 0", "off"),
    ],
)
def test_flips_are_averaged_where_that_is_cheap(data, image, overrides, expected):
    cfg = resolve(load_config("dense/r18_baseline.yaml", overrides.split()), data(image, 30))
    assert expected == cfg.MODEL.DENSE.FLIP_AVERAGING


@pytest.mark.parametrize(("classes", "expected"), [([0, 0, 1, 1], 0), ([0, 1, 0, 1], 0.25)])
def test_images_are_turned_unless_direction_tells_the_classes_apart(data, classes, expected):
    dataset = data(200, 30, count=4)
    boxes = np.array([[0, 0, 90, 30.0]] * 2 + [[0, 0, 30, 90]] * 2)
    dataset.splits["train"][0] = replace(dataset.splits["train"][0], boxes=boxes, classes=np.array(classes))
    assert expected == resolve(load_config("dense/r18_baseline.yaml"), dataset).INPUT.AUGMENT.QUARTER_TURN


@pytest.mark.parametrize(("fraction", "expected"), [(1, 0), (0.5, 0.25)])
def test_images_are_turned_only_where_boxes_are_few(data, fraction, expected):
    cfg = load_config("dense/r18_baseline.yaml", ["DATASETS.TRAIN_FRACTION", fraction])
    assert expected == resolve(cfg, data(200, 30, count=1200)).INPUT.AUGMENT.QUARTER_TURN


def test_masks_need_shapes_and_a_class_without_any_is_named(data, caplog):
    cfg, dataset = load_config("dense/r18_baseline.yaml", ["MODEL.MASK_ON", True]), data(200, 40)
    with pytest.raises(UserError, match="MASK_ON needs polygons or masks"):
        resolve(cfg, dataset)
    train = [replace(dataset.splits["train"][0], outlines=[[np.array([[0, 0], [40, 0], [0, 40]])]])]
    resolve(
        cfg, replace(dataset, splits={"train": train}, categories=[Category(1, "pit"), Category(2, "dent")])
    )
    assert "the shape of dent:" in caplog.text
