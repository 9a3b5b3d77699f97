import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.frame_check import VERSIONS
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.runtime.detections import Category
from contreg_d2.runtime.imaging.frames import FrameSummary, check_frame, summarise_frames
from contreg_d2.runtime.imaging.images import read_image
from contreg_d2.runtime.pipeline import Pipeline
from tests.runtime.test_upgrade import as_released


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
        Image.fromarray(pixels.squeeze()).save(folder / f"{number}.png")
    return summarise_frames(sorted(folder.glob("*.png")))


def with_pits(pixels, step, depth=60):
    y, x = np.indices(pixels.shape[:2]) % step - step / 2
    pits = ((step / 3 - np.hypot(y, x)) / 2).clip(0, 1)
    return (pixels - depth * pits[:, :, None]).clip(0).astype(np.uint8)


def test_sound_images_are_fit_with_a_summary_and_without(summary, unseen):
    assert {check_frame(pixels, known) for pixels in unseen for known in (summary, None)} == {""}
    assert FrameSummary(**summary.to_json()) == summary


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


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("turns", range(4))
def test_a_few_lines_lost_at_any_edge_are_noticed(summary, unseen, turns, fill):
    for pixels in unseen:
        frame = pixels.copy()
        np.rot90(frame, turns)[:2] = np.rot90(frame, turns)[2, :99] = fill
        assert "partly lost" in check_frame(frame, summary)
        np.rot90(frame, turns)[:5] = fill
        assert "partly lost" in check_frame(frame, as_released(summary))


@pytest.mark.parametrize("name", ["a.bmp", "a.pnm", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_file_whose_end_was_never_written_is_partly_lost(summary, unseen, tmp_path, name, channels):
    Image.fromarray(unseen[0].repeat(channels, 2).squeeze()).save(path := tmp_path / name)
    assert check_frame(read_image(path), summary) == ""
    whole = path.read_bytes()
    path.write_bytes(whole[: -450 * channels].ljust(len(whole), b"\0"))
    assert "partly lost" in check_frame(read_image(path), summary)


def test_lines_lost_inside_or_in_one_channel_are_noticed(summary, unseen):
    for lost in (np.s_[60:63], np.s_[:, 60:63], np.s_[-3:, :, 2]):
        frame = unseen[0].repeat(3, 2)
        frame[lost] = 0
        assert "partly lost" in check_frame(frame, summary)


def test_a_cameras_own_border_is_no_loss_but_lines_next_to_it_are(unseen, tmp_path):
    framed = [np.pad(pixels, [(10, 10), (0, 0), (0, 0)]) for pixels in unseen]
    summary = summary_of(framed[1:], tmp_path)
    assert check_frame(framed[0], summary) == ""
    framed[0][:13] = 0
    assert "at the top" in check_frame(framed[0], summary)


@pytest.mark.parametrize("tint", [(1.3, 1, 0.7), (0.97, 1, 1.03)], ids=["copper", "steel"])
def test_a_colour_model_refuses_grey_and_swapped_frames(summary, unseen, tmp_path, tint):
    def tinted(pixels, factors=tint):
        return (pixels * factors).clip(0, 255).astype(np.uint8)

    coloured, grey = summary_of(map(tinted, unseen[1:]), tmp_path), unseen[0]
    assert FrameSummary(**coloured.to_json()) == coloured
    assert check_frame(tinted(grey), coloured) == ""
    assert check_frame(tinted(tinted(grey), (0.95, 0.9, 0.9)), coloured) == ""
    assert "swapped" in check_frame(tinted(grey)[:, :, ::-1], coloured)
    assert "grey" in check_frame(grey, coloured) and "grey" in check_frame(grey.repeat(3, 2), coloured)
    assert "tint" in check_frame(tinted(tinted(grey), (1, 0.6, 1)), coloured)
    assert "tint" in check_frame(tinted(grey, (1.3, 1, 0.7)), summary)


def test_where_only_defects_have_colour_a_good_part_is_fit_but_not_one_channel(unseen, tmp_path):
    rusty = [pixels.repeat(3, 2) for pixels in unseen]
    for pixels in rusty:
        pixels[20:50, 20:50] = (170, 80, 30)
    summary = summary_of(rusty, tmp_path)
    assert check_frame(unseen[0].repeat(3, 2), summary) == ""
    assert "grey" in check_frame(unseen[0], summary)


def test_a_black_and_white_image_is_in_focus_until_it_is_blurred(tmp_path):
    random, images = np.random.default_rng(0), np.zeros((120, 400, 400, 1), np.uint8)
    for pixels in images:
        for y, x, height, width in random.integers([0, 0, 40, 40], [380, 380, 130, 130], (5, 4)):
            pixels[y : y + height, x : x + width] = 255
    summary = summary_of(images[:20], tmp_path)
    assert {check_frame(pixels, summary) for pixels in images} == {""}
    assert all(check_frame(cv2.GaussianBlur(pixels, (0, 0), 4)[:, :, None], summary) for pixels in images[:9])


def test_a_soft_camera_does_not_excuse_any_blur(tmp_path):
    def cell(seed, sigma):
        bars = (np.indices((160, 160)) + np.random.default_rng(seed).integers(50)) % 50 < 25
        return cv2.GaussianBlur(bars.sum(0) * 90.0 + 40, (0, 0), sigma).round().astype(np.uint8)[:, :, None]

    summary = summary_of([cell(seed, 1.5) for seed in range(60)], tmp_path)
    assert check_frame(cell(99, 1.6), summary) == ""
    assert "out of focus: sharpness" in check_frame(cell(99, 3.5), summary)


def test_a_wide_range_of_exposures_does_not_excuse_a_fainter_frame(unseen, tmp_path):
    gains = np.linspace(0.3, 1.4, 200)
    summary = summary_of([(unseen[0][:48, :48] * gain).astype(np.uint8) for gain in gains], tmp_path)
    assert check_frame((unseen[0][:48, :48] * 0.28).astype(np.uint8), summary) == ""
    assert "fainter" in check_frame((unseen[0][:48, :48] * 0.23).astype(np.uint8), summary)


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
    clean[0][-4:] = 0
    assert "partly lost" in check_frame(clean[0], summary)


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
