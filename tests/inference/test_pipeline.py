"""Tiling and merging, with an oracle that reads its boxes off the pixels that it is given."""

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.errors import UserError
from contreg_d2.evaluation.results import MatchedSplit
from contreg_d2.inference.pipeline import Pipeline
from contreg_d2.runtime.pipeline import Window, tile_grid
from contreg_d2.scoring.scorer import detect_split
from tests.data.exports import write_pixels
from tests.modeling.shipped import image_with, small_model

CATEGORIES = [Category(1, "pit"), Category(2, "scratch")]


class Oracle(torch.nn.Module):
    """Each defect is painted in a value of its own: odd for class 1."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def forward(self, batch):
        return [{"instances": self.find(item)} for item in batch]

    def find(self, item):
        pixels = item["image"][0]
        values = pixels.unique()[pixels.unique() > 0]
        places = [(pixels == value).nonzero().flip(1) for value in values]
        boxes = Boxes(torch.tensor([[*p.amin(0), *(p.amax(0) + 1)] for p in places]))
        boxes.scale(item["width"] / pixels.shape[1], item["height"] / pixels.shape[0])
        scores = torch.from_numpy(self.random.uniform(0.6, 1, len(values)))
        return Instances(
            (item["height"], item["width"]), pred_boxes=boxes, scores=scores, pred_classes=values.long() % 2
        )


def paint(boxes, classes, width, height):
    pixels = np.zeros((height, width, 1), np.uint8)
    for number, ((x0, y0, x1, y1), label) in enumerate(zip(boxes, classes, strict=True), 1):
        pixels[y0:y1, x0:x1] = 2 * number + label
    return pixels


def detect(pixels, seed=0, **settings):
    pipeline = Pipeline(categories=CATEGORIES, **{"size": 64, "tiled": True} | settings)
    [(_, found)] = pipeline.detect(Oracle(seed), [(None, pixels)])
    return sorted(found.boxes.tolist())


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([0, 0.2, 0.5]))
def test_tiles_cover_the_image_and_overlap(height, width, overlap):
    covered, tiles = np.zeros((height, width), bool), tile_grid(height, width, 64, overlap)
    for tile in tiles:
        assert tile.cut(covered).shape == (min(height, 64), min(width, 64))
        tile.cut(covered)[:] = True
    assert covered.all()
    assert all(np.diff(sorted({tile.x0 for tile in tiles})) <= np.ceil(64 * (1 - overlap)))


def test_an_oracle_scores_100_with_defects_across_seams(tmp_path):
    records, crossing = [], 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        # One defect in each cell of a grid, so that none hides another.
        cells = np.array([(x, y) for x in range(0, 450, 90) for y in range(0, 270, 90)])
        sides = rng.integers(3, 90, cells.shape)
        starts = cells + rng.integers(0, 91 - sides)
        boxes, classes = np.hstack([starts, starts + sides]), rng.integers(2, size=len(cells))
        path = write_pixels(tmp_path / f"{seed}.png", paint(boxes, classes, 450, 270)[..., 0])
        records.append(ImageRecord(seed, path, path.name, 450, 270, boxes * 1.0, classes, classes < 0))
        tiles = np.array(tile_grid(270, 450, 64, 0.2))
        crossing += sum(not ((tiles[:, :2] <= b[:2]) & (b[2:] <= tiles[:, 2:])).all(1).any() for b in boxes)
    pipeline = Pipeline(categories=CATEGORIES, size=64, tiled=True)
    matched = MatchedSplit(records, detect_split(Oracle(), pipeline, records), CATEGORIES)
    assert crossing > 60
    assert pytest.approx(100) == matched.average_precision.AP50
    assert matched.matches.inspection_figures(0)["false_alarms_per_image"] == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "boxes",
    [
        [[20, 10, 150, 100], [48, 44, 66, 58]],
        [[5, 50, 195, 54]],
        [[30, 20, 55, 40], [55, 20, 80, 40]],
    ],
    ids=["small inside large", "longer than three tiles", "touching on a seam"],
)
def test_each_defect_survives_the_merge_once(boxes, seed):
    assert detect(paint(boxes, [0] * len(boxes), 200, 110), seed) == boxes


def test_a_whole_image_is_resized_and_its_boxes_scaled_back():
    assert detect(paint([[40, 20, 80, 100]], [0], 256, 128), tiled=False) == [[40, 20, 80, 100]]


@pytest.mark.parametrize(("side", "score"), [(np.nan, 0.9), (20.0, np.nan)])
def test_a_detector_that_selects_for_itself_must_give_numbers(side, score):
    found = Instances((64, 64), pred_boxes=Boxes(torch.tensor([[5, 5, side, 20]])))
    found.scores, found.pred_classes = torch.tensor([score]), torch.tensor([0])
    pipeline = Pipeline(categories=CATEGORIES, size=64, tiled=False)
    with pytest.raises(UserError, match="are not numbers"):
        next(pipeline.detect(lambda batch: [{"instances": found}], [(0, np.zeros((64, 64, 1), np.uint8))]))


def test_images_are_taken_only_as_batches_need_them():
    taken = []

    def images():
        for number in range(100):
            taken.append(number)
            yield number, np.zeros((64, 64, 1), np.uint8)

    results = Pipeline(categories=CATEGORIES, size=64, tiled=False, batch_size=4).detect(Oracle(), images())
    assert [next(results)[0] for _ in range(3)] == [0, 1, 2]
    assert taken == [0, 1, 2, 3]


@pytest.mark.parametrize("pasted", [False, True])
def test_the_masks_of_mask_rcnn_are_those_that_detectron2_pastes(pasted):
    model = small_model("mask_rcnn").eval()
    torch.nn.init.normal_(model.detector.roi_heads.mask_head.predictor.weight)
    pixels = image_with([(10, 20, 90, 70)], [0], (100, 160))["image"].permute(1, 2, 0).numpy()
    pipeline = Pipeline(categories=CATEGORIES, size=64, tiled=False)
    [(_, found)] = pipeline.detect(model.forward if pasted else model, [(None, pixels)])
    planes = pipeline.view(pixels, Window(0, 0, 160, 100)).planes
    with torch.no_grad():
        [theirs] = model.detector([{"image": torch.from_numpy(planes), "height": 100, "width": 160}])
    expected = theirs["instances"].pred_masks.numpy()
    assert expected.mean() > 0.001 and len(found) == len(expected)
    assert (
        np.array([mask.pixels(100, 160) for mask in found.masks]) != expected
    ).sum() <= 1e-3 * expected.sum()
