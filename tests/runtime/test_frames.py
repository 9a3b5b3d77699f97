import numpy as np
import pytest
from PIL import Image

from benchmarks.frame_check import VERSIONS
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.runtime.detections import Category
from contreg_d2.runtime.frames import FrameSummary, check_frame, summarise_frames
from contreg_d2.runtime.images import read_image
from contreg_d2.runtime.pipeline import Pipeline


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory):
    root = tmp_path_factory.mktemp("surfaces")
    write_surface_dataset(root, counts=(16, 7, 7), size=128)
    return root


@pytest.fixture(scope="module")
def summary(surfaces):
    return summarise_frames(sorted(surfaces.glob("images/train/*")))


@pytest.fixture(scope="module")
def unseen(surfaces):
    return [read_image(path) for split in ("val", "test") for path in surfaces.glob(f"images/{split}/*")]


def spoilt(pixels, version):
    return VERSIONS[version](pixels.astype(np.float32)).round().clip(0, 255).astype(np.uint8)


def summary_of(images, folder):
    for number, pixels in enumerate(images):
        Image.fromarray(pixels[:, :, 0]).save(folder / f"{number}.png")
    return summarise_frames(sorted(folder.glob("*.png")))


def with_pits(pixels, step, depth=60):
    y, x = np.indices(pixels.shape[:2]) % step - step / 2
    pits = ((step / 3 - np.hypot(y, x)) / 2).clip(0, 1)
    return (pixels - depth * pits[:, :, None]).clip(0).astype(np.uint8)


def test_sound_images_are_fit_with_a_summary_and_without(summary, unseen):
    assert {check_frame(pixels, known) for pixels in unseen for known in (summary, None)} == {""}
    assert FrameSummary.from_json(summary.to_json()) == summary


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("black", "too dark"),
        ("white", "too bright"),
        ("even grey", "blank"),
        ("even grey, with noise", "blank"),
        ("exposure × 0.25", "too dark"),
        ("exposure × 4", "too bright"),
        ("blur of 4 px", "out of focus"),
        ("blur of 4 px, with noise", "out of focus"),
        ("half lost, grey", "partly lost"),
        ("quarter lost, black", "partly lost"),
    ],
)
def test_a_spoilt_frame_is_named_for_its_fault(summary, unseen, version, reason):
    for pixels in unseen:
        assert reason in check_frame(spoilt(pixels, version), summary)


@pytest.mark.parametrize("version", ["black", "white", "even grey", "blur of 4 px", "half lost, black"])
def test_the_plain_faults_need_no_summary(unseen, version):
    for faint in unseen:
        pixels = (faint - faint.mean()) * 5 + 128  # blurred, a faint texture passes for a smooth surface
        assert check_frame(spoilt(pixels, version), None)
        assert check_frame(spoilt(pixels, version).swapaxes(0, 1), None)


def test_size_matters_unless_the_model_is_tiled(summary, unseen):
    large = np.tile(unseen[0], (10, 10, 1))
    assert "wrong size" in check_frame(large, summary)
    assert check_frame(large, summary, tile=64) == ""
    for known in (summary, None):
        assert check_frame(large[:1, :1], known, tile=64)


@pytest.mark.parametrize("surface", ["brushed", "noise", "flat"])
def test_defects_however_many_are_no_bad_frame_and_nor_is_their_absence(surfaces, tmp_path, surface):
    random = np.random.default_rng(0)
    clean = {
        "brushed": [read_image(path) for path in sorted(surfaces.glob("images/train/*"))],
        "noise": list(random.integers(110, 130, (16, 128, 128, 1), np.uint8)),
        "flat": list(np.full((16, 128, 128, 1), 120, np.uint8)),
    }[surface]
    training = [pixels.copy() for pixels in clean]
    for pixels in training:
        pixels[8:20, 8:20] //= 2
    summary = summary_of(training, tmp_path)
    scratched = clean[0].copy()
    scratched[30:34] = 255
    for pixels in (clean[0], scratched, with_pits(clean[0], 16), with_pits(clean[0], 32)):
        assert check_frame(pixels, summary) == ""
    assert check_frame(clean[0] * 0, summary)


def test_a_bad_frame_among_the_training_images_does_not_blunt_the_check(unseen, tmp_path):
    summary = summary_of([*unseen, unseen[0] * 0], tmp_path)
    assert "too dark" in check_frame(spoilt(unseen[0], "exposure × 0.25"), summary)


@pytest.mark.parametrize("summarised", [False, True])
def test_a_frame_of_another_depth_is_unfit(summary, unseen, summarised):
    def fault(pixels, window):
        pipeline = Pipeline(categories=[Category(1, "pit")], size=64, tiled=False, intensity_range=window)
        return pipeline.frame(pixels, summary if summarised else None).fault

    twelve_bits, window = unseen[0].astype(np.uint16) * 16, (0, 4080)
    assert fault(twelve_bits, window) == fault(unseen[0].astype(np.float32), None) == ""
    partly_in_range = np.where(unseen[0] < np.quantile(unseen[0], 0.2), twelve_bits, twelve_bits * 16)
    for pixels in (twelve_bits * 16, partly_in_range, unseen[0] / 255, np.full((64, 64), np.inf)):
        assert fault(pixels, window)
    for pixels in (twelve_bits, unseen[0] / 255, np.full((64, 64), np.inf), np.full((64, 64), np.nan)):
        assert "wrong depth" in fault(pixels, None)
