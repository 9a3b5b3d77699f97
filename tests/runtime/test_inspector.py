import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.runtime.pipeline import CandidateNetwork
from tests.runtime.test_upgrade import as_released


@pytest.fixture(scope="module")
def bundle(quick_bundle):
    return quick_bundle


@pytest.fixture(scope="module")
def image(surfaces):
    return surfaces / "images/test/test_0001.png"


def test_every_form_of_an_image_gives_the_same(bundle, image):
    inspector, pixels = Inspector(bundle), np.asarray(Image.open(image))
    expected = inspector.judge(image, 0).defects
    assert len(expected)
    forms = [str(image), Image.open(image), Image.open(image).convert("RGBA"), pixels.astype("f4")]
    for form in (*forms, pixels.astype("i8"), np.asfortranarray(pixels)):
        assert np.array_equal(inspector.judge(form, 0).defects.boxes, expected.boxes)
    with pytest.raises(UserError, match="a path, a NumPy array or a Pillow image, not bytes"):
        inspector.judge(image.read_bytes())


def test_an_image_that_cannot_be_judged_is_never_without_defects(bundle, image, tmp_path):
    pixels = np.asarray(Image.open(image))
    for bad in (pixels * 0, pixels / 255, pixels[:1, :1], np.tile(pixels, (10, 10)), tmp_path / "absent.png"):
        assert Inspector(bundle).judge(bad).outcome == "unreadable"
        with pytest.raises(UserError):
            Predictor(bundle)(bad)
    assert Inspector(bundle, check_frames=False).judge(pixels * 0).outcome != "unreadable"


@pytest.mark.parametrize("threshold", [50, np.nan, -1])
def test_a_threshold_that_no_score_can_have_is_an_error(bundle, image, threshold):
    with pytest.raises(UserError, match="from 0 to 1"):
        Predictor(bundle)(image, threshold)


def test_without_a_summary_a_much_shrunk_image_gets_a_warning(bundle, image, caplog):
    inspector = Inspector(bundle)
    inspector.frames = None
    inspector.judge(np.tile(Image.open(image), (10, 10)))
    assert "640 px is shrunk to 64 px" in caplog.text


def test_a_model_that_may_have_learnt_from_stretched_pgm_files_judges_none(bundle, image, tmp_path):
    inspector, pixels = Inspector(bundle), np.asarray(Image.open(image)).astype(">u2") * 16
    inspector.pipeline = replace(inspector.pipeline, intensity_range=(0, 4080))
    (path := tmp_path / "a.pgm").write_bytes(b"P5 64 64 4095\n" + pixels.astype(">u2").tobytes())
    assert np.array_equal(inspector.judge(path, 0).defects.boxes, inspector.judge(image, 0).defects.boxes)
    for older in (as_released(inspector.frames), None):
        inspector.frames = older
        assert "wrong depth" in inspector.judge(path).reason


class BrightPixels(CandidateNetwork):
    def candidates(self, images, sizes):
        y, x = np.indices(images.shape[2:]).reshape(2, -1)
        boxes = np.stack([x - 2, y - 2, x + 3, y + 3], 1).astype(np.float32)
        return [boxes] * len(images), 0.9 * (images[:, 0] == 255).reshape(len(images), -1, 1)


@pytest.mark.parametrize("window", [0, 1024])
def test_every_defect_above_the_threshold_is_counted(bundle, image, window):
    inspector, pixels = Inspector(bundle), np.tile(Image.open(image), (5, 5))
    inspector.model = BrightPixels(64, iou=0.5)
    inspector.pipeline = replace(inspector.pipeline, tiled=True, window=window)
    pixels[8::16, 8::16] = 255
    assert len(inspector.judge(pixels, 0.5).defects) == 400 > inspector.pipeline.max_detections


class Fixed(CandidateNetwork):
    def __init__(self, boxes, scores):
        super().__init__(64, iou=0.5)
        self.outputs = np.array([boxes], np.float32), np.array([scores], np.float32)[:, :, None]

    def candidates(self, images, sizes):
        return self.outputs


@pytest.mark.parametrize(("side", "score"), [(np.nan, 0.9), (np.inf, 0.9), (20, np.nan)])
def test_a_detection_that_is_not_a_number_is_no_pass(bundle, image, side, score):
    inspector = Inspector(bundle)
    inspector.model = Fixed([[5, 5, side, 20]], [score])
    with pytest.raises(UserError, match="are not numbers"):
        inspector.judge(image, 0.5)
    inspector.model = Fixed([[5, 5, side, 20]], [0])
    assert inspector.judge(image, 0.5).passed


def test_specks_that_the_rule_ignores_do_not_crowd_out_a_doubt(bundle, image):
    inspector = Inspector(bundle)
    specks = [[x, y, x + 2, y + 2] for x in range(0, 60, 3) for y in range(0, 60, 3)]
    inspector.model = Fixed([*specks, [5, 5, 40, 40]], [0.003] * len(specks) + [0.002])
    inspector.rule = AcceptanceRule(0.5, min_size=10, review_threshold=0.001)
    assert inspector.judge(image).outcome == "review"


def test_a_bundle_judges_by_its_rule_file(bundle, image, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    for encoding in ("utf-8-sig", "utf-16"):  # as Windows' editors save it
        (copy / "rule.json").write_text(json.dumps({"threshold": 1, "review_threshold": 0}), encoding)
        assert Inspector(copy).judge(image).outcome == "review"
    (copy / "rule.json").write_text(json.dumps({"threshold": 1, "basis": "NOT CALIBRATED: too few parts."}))
    assert Inspector(copy).judge(image).outcome == "review"
    for text in ("{", '{"threshold": 0.5, "class_thresholds": {"dent": 0.1}}', "[" * 100_000, "null"):
        (copy / "rule.json").write_text(text)
        with pytest.raises(UserError, match=r"rule\.json: "):
            Inspector(copy)


def test_a_file_passes_only_if_all_its_pages_do(bundle, image, tmp_path):
    inspector, pixels = Inspector(bundle), np.asarray(Image.open(image)).clip(0, 254)
    inspector.model, marked = BrightPixels(64, iou=0.5), pixels.copy()
    marked[30, 30] = 255
    for later, outcome in ((pixels, "pass"), (marked, "fail"), (pixels * 0, "unreadable")):
        Image.fromarray(pixels).save(
            tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(later)]
        )
        verdict = inspector.judge(tmp_path / "a.tif", 0.5)
        assert (verdict.outcome, verdict.page) == (outcome, 0 if outcome == "pass" else 1)


def test_providers_are_passed_on_and_an_absent_one_is_named(bundle, image):
    with_options = [("CPUExecutionProvider", {})]
    assert len(Inspector(bundle, providers=with_options, threads=1).judge(image, 0).defects)
    with pytest.raises(UserError, match=r"has no NoSuchProvider, only .*CPUExecutionProvider"):
        Inspector(bundle, providers=["NoSuchProvider"])


def test_overwritten_weights_are_refused(finished_run, bundle, tmp_path):
    checkpoint = load_checkpoint(finished_run / "model_best.pth")
    weights = max(checkpoint.detector.values(), key=lambda tensor: tensor.numel())
    for path in (finished_run / "model_best.pth", bundle / "model.onnx"):
        content = bytearray(path.read_bytes())
        middle = len(content) // 2
        content[middle : middle + 4096] = bytes(4096)
        (tmp_path / path.name).write_bytes(content)
    weights[0] = np.nan
    save_checkpoint(checkpoint, tmp_path / "nan.pth")
    for name in ("model_best.pth", "model.onnx", "nan.pth"):
        with pytest.raises(UserError, match=f"{name}: (damaged|cannot be read)"):
            Predictor(tmp_path / name)
