import pickle
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from contreg_d2.data.dataset.advice import measure_intensity_range
from contreg_d2.errors import UserError
from contreg_d2.runtime.folders import list_files
from contreg_d2.runtime.imaging import decoding
from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS, read_image, to_uint8
from tests.data.exports import record, write, write_image

COLOUR = np.random.default_rng(0).integers(0, 256, (11, 16, 3), np.uint8)
GREY = COLOUR[:, :, :1].copy()
WINDOW = (1000.0, 1000.0 + 12 * 255)


def deepened(pixels):
    return 1000 + 12 * pixels.astype(np.uint16)


@pytest.fixture(autouse=True)
def several_bands(monkeypatch):
    monkeypatch.setattr(decoding, "_BAND_PIXELS", 50)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.bmp"),
        ("L", "a.pgm"),
        ("LA", "a.png"),
        ("1", "a.tif"),
        ("P", "a.png"),
        ("RGBA", "a.png"),
        ("CMYK", "a.tif"),
    ],
)
def test_8_bit_images_keep_their_values_whatever_the_window(tmp_path, mode, name):
    image = Image.fromarray(COLOUR).convert(mode)
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name, WINDOW)
    assert np.array_equal(pixels, np.atleast_3d(image.convert("L" if mode in ("L", "LA", "1") else "RGB")))
    assert pixels.dtype == np.uint8
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", ["a.png", "불량.tif"])
@pytest.mark.parametrize("pixels", [GREY, COLOUR, np.dstack([COLOUR, GREY])], ids=["grey", "rgb", "rgba"])
def test_16_bit_contrast_survives(tmp_path, name, pixels):
    stored = deepened(pixels if pixels is GREY else pixels[:, :, [2, 1, 0, 3][: pixels.shape[2]]])
    path = write(tmp_path / name, cv2.imencode(name[-4:], stored)[1].tobytes())
    assert np.array_equal(read_image(path, WINDOW), pixels[:, :, :3])
    assert np.ptp(read_image(path)) == 255
    write(path, path.read_bytes()[:200])
    with pytest.raises(UserError, match=name):
        read_image(path)


@pytest.mark.parametrize("dtype", [">u2", "i4", "f4"])
def test_other_deep_tiffs(tmp_path, dtype):
    Image.fromarray(deepened(GREY[:, :, 0]).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(read_image(tmp_path / "a.tif", WINDOW), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "deep.tif", "packed.tif"])
def test_orientation_is_applied_once(tmp_path, name, orientation):
    plain = Image.fromarray(GREY[:, :, 0])
    plain.getexif()[274] = orientation
    stored = Image.fromarray(deepened(GREY[:, :, 0])) if "deep" in name else plain
    stored.save(tmp_path / name, exif=plain.getexif(), compression="tiff_lzw" if "packed" in name else None)
    assert np.array_equal(read_image(tmp_path / name, WINDOW)[:, :, 0], ImageOps.exif_transpose(plain))


def test_one_window_spans_the_deep_images_and_ignores_a_hot_pixel(tmp_path):
    records = [record("plain", path=write_image(tmp_path / "plain.png"))]
    assert measure_intensity_range(records) is None
    for low, high in ((1000, 2000), (3000, 4000)):
        pixels = np.repeat(np.array([[low, high]], np.uint16), 100, axis=0)
        pixels[0] = 0, 65535
        Image.fromarray(pixels).save(tmp_path / f"{low}.png")
        records.append(record("deep", path=tmp_path / f"{low}.png"))
    assert measure_intensity_range(records) == (1000, 4000)


def test_arrays_follow_the_same_rule():
    values = np.array([[-np.inf, 0, 0.2, 1, 7, np.nan]])
    assert to_uint8(values, (0, 1)).ravel().tolist() == [0, 0, 51, 255, 255, 0]
    assert values[0, 2] == 0.2
    flat = np.full((9, 9), 500, np.uint16)
    assert not to_uint8(flat).any()
    flat[4, 4] = 600
    assert to_uint8(flat)[4, 4, 0] == 255
    for bad in (np.zeros(4), np.zeros((3, 8, 8)), np.zeros((0, 4)), np.array([["a"]])):
        with pytest.raises(UserError, match="H×W"):
            to_uint8(bad)


def test_the_pixel_limit_is_checked_on_the_header_alone(tmp_path):
    def claiming(width, height):
        content = write_image(tmp_path / "a.png").read_bytes()
        header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
        return write(
            tmp_path / "a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
        )

    assert decoding.read_header(claiming(14_000, 14_000), DEFAULT_MAX_PIXELS).pixels == 14_000**2
    with pytest.raises(UserError, match=r"a\.png: 90,000 × 90,000 pixels is over the limit") as caught:
        read_image(claiming(90_000, 90_000))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_what_other_programs_leave_is_not_listed(tmp_path):
    for name in ("b/2.JPG", "a.tif", "b/._2.JPG", "__MACOSX/a.tif", ".cache/x.png", "notes.txt"):
        write(tmp_path / name, b"")
    assert list_files(tmp_path) == ["a.tif", "b/2.JPG", "notes.txt"]


def test_a_run_is_left_out_but_not_a_cameras_folder_and_no_image_in_silence(tmp_path, caplog):
    for folder in ("camera", "run", "plain_run"):
        for name in ("config.yaml", "metrics.json"):
            write(tmp_path / folder / name, b"")
    for name in ("camera/day/a.png", "run/a.png", "run/splits.json", "run/log.txt", ".b.png", ".c/d.png"):
        write(tmp_path / name, b"")
    assert list_files(tmp_path) == ["camera/config.yaml", "camera/day/a.png", "camera/metrics.json"]
    assert caplog.text.endswith(": .b.png, .c, run/\n")


def test_a_link_to_itself_is_listed(tmp_path):
    (tmp_path / "a.png").symlink_to("a.png")
    assert list_files(tmp_path) == ["a.png"]


@pytest.mark.parametrize("dtype", ["f4", "i8", "u2"])
def test_8_bit_values_of_another_type_are_not_stretched(dtype):
    assert np.array_equal(to_uint8((100 + GREY // 8).astype(dtype)), 100 + GREY // 8)
