import numpy as np
import pytest
from pycocotools import mask

from contreg_d2.evaluation.matching import Boxes, Matcher, centred_in, nearby, paired_iou
from contreg_d2.evaluation.paired import draw_images, resampled_ap
from contreg_d2.evaluation.precision import average_precision
from contreg_d2.runs.finished import Run, read_coco
from tests.report.fabricated import coco_precision, make_detections, make_truth, plain_figures, write_run


def scored(folder, truth, detections):
    return Run(write_run(folder, truth, detections)).evaluation("test")


@pytest.mark.parametrize(("seed", "images", "most"), [(0, 12, 4), (1, 12, 12), (2, 2, 200)])
def test_ap_and_curves_are_pycocotools_own(tmp_path, seed, images, most):
    truth = make_truth(images, ("a", "b", "c"), seed, crowds=0.1, most=most)
    detections = make_detections(truth, seed=seed)
    for item in detections:
        item["score"] = round(item["score"], 1)  # ties
    truth["categories"].append({"id": 99, "name": "absent"})
    matcher = scored(tmp_path, truth, detections).matcher
    reference, whole = coco_precision(truth, detections), np.ones((images, 1))
    assert resampled_ap(matcher, whole, "AP") == pytest.approx([100 * np.nanmean(reference)])
    assert resampled_ap(matcher, whole, "AP50") == pytest.approx([100 * np.nanmean(reference[0])])
    np.testing.assert_allclose(list(matcher.precision_curves().values()), reference[0, :, :3].T)


def test_a_resample_scores_as_pycocotools_scores_its_copied_images(tmp_path):
    truth = make_truth(8, ("a", "b", "c", "d", "e"), crowds=0.1)
    detections = make_detections(truth)
    draws = draw_images(np.arange(8), seed=0)[:, :6]
    expected = []
    for counts in draws.T.astype(int):
        copies = [(f"i{image}", f"i{image}-{n}") for image, count in enumerate(counts) for n in range(count)]
        annotations, found = (
            [item | {"image_id": new} for old, new in copies for item in items if item["image_id"] == old]
            for items in (truth["annotations"], detections)
        )
        annotations = [item | {"id": number} for number, item in enumerate(annotations, start=1)]
        resample = truth | {"images": [{"id": new} for _, new in copies], "annotations": annotations}
        expected.append(100 * np.nanmean(coco_precision(resample, found)))
    assert resampled_ap(scored(tmp_path, truth, detections).matcher, draws, "AP") == pytest.approx(expected)


def test_no_detections_score_zero_and_no_boxes_score_nothing(tmp_path):
    matcher = scored(tmp_path, make_truth(), []).matcher
    nothing_drawn, all_drawn = resampled_ap(matcher, np.tile([0.0, 1.0], (12, 1)), "AP50")
    assert np.isnan(nothing_drawn) and all_drawn == 0


def test_images_of_a_group_are_drawn_together(tmp_path):
    def image_groups(names, pattern):
        truth = make_truth(len(names))
        truth["images"] = [own | {"file_name": n} for own, n in zip(truth["images"], names, strict=True)]
        return Run(write_run(tmp_path, truth, [], group=pattern)).parts("test")

    groups = image_groups(["x/s1_a.png", "s2_a.png", "y/s1_b.png", "loose.png"], r"^(s\d)_")
    assert groups.tolist() == [0, 1, 0, 2]
    draws = draw_images(groups, seed=0)
    assert (draws[0] == draws[2]).all() and (draws[[0, 1, 3]].sum(0) == 3).all()
    assert image_groups(["a.png", "b.png"], "unmatched").tolist() == [0, 1]


def test_confusion_prefers_the_right_class_and_ignores_crowds():
    def boxes(places, classes):
        return Boxes(
            np.zeros(len(places), int), np.array(classes), np.array([[x, 0, 9.0, 9] for x in places])
        )

    truth, crowd = boxes([0, 20, 40, 60], [0, 0, 1, 1]), np.array([False, False, False, True])
    found = boxes([0, 0, 20, 40, 60], [1, 0, 1, 1, 1])
    counts = Matcher(truth, crowd, found, np.array([0.9, 0.6, 0.8, 0.1, 0.9])).confusion(2, confidence=0.5)
    assert counts.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(("seed", "images", "most"), [(0, 10, 6), (1, 2, 60), (2, 30, 2)])
def test_every_figure_is_pycocotools_own_with_ties_crowds_and_sizes_on_the_limits(seed, images, most):
    truth = make_truth(images, ("a", "b"), seed, crowds=0.15, most=most)
    for item in truth["annotations"]:
        item["bbox"] = [16 * round(1.3 * value / 16) + 16 for value in item["bbox"]]
        item["area"] = item["bbox"][2] * item["bbox"][3]
    detections = make_detections(truth, seed=seed)
    for item in detections:
        item.update(score=round(item["score"], 1), bbox=[8 * round(value / 8) for value in item["bbox"]])
    plain = plain_figures(truth, detections)
    ours = average_precision(read_coco(truth, detections).matcher, ["a", "b"])
    assert {name: getattr(ours, name) for name in plain} == pytest.approx(plain)


def test_no_overlapping_pair_is_left_out_for_any_shape_of_box():
    rng = np.random.default_rng(0)
    sides = 2 ** rng.uniform(0, 8, (300, 2))
    xywh = np.hstack([rng.uniform(0, 100, (300, 2)), sides])
    truth = Boxes(rng.integers(3, size=300), np.zeros(300, int), xywh)
    found = Boxes(truth.images, truth.classes, xywh + np.tile(sides, 2) * rng.uniform(-0.3, 0.3, (300, 4)))
    crowd = rng.random(300) < 0.3
    dense = mask.iou(found.xywh, truth.xywh, crowd.astype(np.uint8)) * (found.images[:, None] == truth.images)
    rows, columns = centred_in(found, truth)
    sparse = np.zeros_like(dense)
    sparse[rows, columns] = paired_iou(found[rows], truth[columns], crowd[columns])
    assert (dense >= 0.5).sum() > 300
    np.testing.assert_allclose(sparse * (sparse >= 0.5), dense * (dense >= 0.5))


def test_long_scratches_meet_only_the_boxes_that_they_touch():
    rows = 10 * np.arange(2000.0)
    lying = np.column_stack([0 * rows, rows, np.full((2000, 2), [5000, 4])])
    for xywh in (lying, lying[:, [1, 0, 3, 2]]):
        scratches = Boxes(np.zeros(2000, int), np.zeros(2000, int), xywh)
        shifted = Boxes(scratches.images, scratches.classes, xywh + np.array([3, 3, 0, 0]))
        assert len(centred_in(shifted, scratches)[0]) == 0
        assert {*zip(*nearby(shifted, scratches), strict=True)} == {(i, i) for i in range(2000)}
