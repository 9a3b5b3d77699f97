import cProfile
import pstats
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

from contreg_d2.runtime.imaging.decoding import BadImage, decode, decode_pages, read_header

LIMIT = 10**8
DEEP = np.random.default_rng(0).integers(0, 65536, (40, 56, 3), np.uint16)
PLAIN = (DEEP >> 8).astype(np.uint8)
JPEGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True, "subsampling": 0}]


def jpeg(pixels=PLAIN, **options):
    stream = BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **options)
    return stream.getvalue()


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
@pytest.mark.parametrize("pixels", [DEEP, PLAIN, DEEP / 7, DEEP.astype("u4") << 16, DEEP.astype("i2")])
def test_tiffs_of_any_type_and_layout_keep_their_values(tmp_path, pixels, compression):
    path = tmp_path / "a.tif"
    layouts = [
        (pixels, {"photometric": "rgb", "tile": (16, 16)}, pixels),
        (pixels.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, pixels),
        (pixels[:, :, 0], {"byteorder": ">", "bigtiff": True}, pixels[:, :, :1]),
    ]
    for stored, options, expected in layouts:
        tifffile.imwrite(path, stored, compression=compression, **options)
        assert np.array_equal(decode(path, LIMIT), expected)
        assert read_header(path, LIMIT).deep == (pixels is not PLAIN)
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(BadImage, match="truncated"):
            decode(path, LIMIT)


@pytest.mark.parametrize(("pixels", "white"), [(DEEP, 65535), (PLAIN, 255)])
def test_white_is_zero_is_inverted(tmp_path, pixels, white):
    tifffile.imwrite(tmp_path / "a.tif", pixels[:, :, 0], photometric="miniswhite")
    assert np.array_equal(decode(tmp_path / "a.tif", LIMIT), white - pixels[:, :, :1])


@pytest.mark.parametrize(("extra", "noted"), [("unspecified", 1), ("unassalpha", 0)])
def test_a_dropped_band_is_noted_unless_it_is_alpha(tmp_path, extra, noted):
    bands, notes = np.dstack([PLAIN, PLAIN[:, :, 0]]), []
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=[extra])
    assert np.array_equal(decode(tmp_path / "a.tif", LIMIT, notes), PLAIN)
    assert len(notes) == noted


def test_pages_are_counted_without_thumbnails(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(PLAIN)
        writer.write(PLAIN[::4, ::4], subfiletype=1)
        writer.write(DEEP[:, :, 0])
    assert read_header(tmp_path / "a.tif", LIMIT).several_pages
    first, second = decode_pages(tmp_path / "a.tif", LIMIT)
    assert np.array_equal(first, PLAIN) and np.array_equal(second, DEEP[:, :, :1])


def save_frames(path, count=4, **options):
    frames = [np.roll(PLAIN[:, :, 0], number, 0) for number in range(count)]
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)
    return frames


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_every_frame_is_a_page(tmp_path, name):
    frames = save_frames(tmp_path / name, lossless=True)
    assert np.array_equal([page[:, :, 0] for page in decode_pages(tmp_path / name, LIMIT)], frames)


def test_pages_that_pillow_decodes_keep_their_order(tmp_path):
    save_frames(tmp_path / "a.tif", compression="jpeg")
    with Image.open(tmp_path / "a.tif") as image:
        expected = [np.atleast_3d(frame) for frame in ImageSequence.Iterator(image)]
    assert np.array_equal(list(decode_pages(tmp_path / "a.tif", LIMIT)), expected)


def test_a_jpegs_preview_is_no_page(tmp_path):
    save_frames(tmp_path / "a.jpg", format="MPO")
    assert len(list(decode_pages(tmp_path / "a.jpg", LIMIT))) == 1


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_a_stack_that_is_cut_anywhere_ends_in_an_error(tmp_path, name):
    save_frames(path := tmp_path / name, lossless=True)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 100, 97):
        path.write_bytes(whole[:length])
        assert isinstance(list(decode_pages(path, LIMIT))[-1], BadImage), length


@pytest.mark.parametrize("imagej", [True, False])
def test_images_that_a_tiff_does_not_list_are_reported(tmp_path, imagej):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([DEEP[:, :, 0]] * 5), imagej=imagej, truncate=True)
    _, rest = decode_pages(tmp_path / "a.tif", LIMIT)
    assert "lists only 1" in rest.cause


def test_a_bad_page_does_not_hide_the_next(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(PLAIN)
        writer.write(PLAIN[:9])
    large, small = decode_pages(tmp_path / "a.tif", 1000)
    assert "over the limit" in large.cause and np.array_equal(small, PLAIN[:9])
    [missing] = decode_pages(tmp_path / "b.tif", LIMIT)
    assert "No such file" in missing.cause


def test_a_stack_is_parsed_once(tmp_path):
    def calls(count):
        save_frames(tmp_path / "a.tif", count)
        with cProfile.Profile() as profile:
            assert len(list(decode_pages(tmp_path / "a.tif", LIMIT))) == count
        return pstats.Stats(profile).total_calls

    assert calls(80) < 5 * calls(20)


@pytest.mark.parametrize("most", [1023, 4095, 65535])
def test_a_deep_pnm_keeps_its_values_as_a_png_does(tmp_path, most):
    path, size = tmp_path / "a.pnm", f" 56 40 {most}\n".encode()
    for pixels, binary, text in ((DEEP & most, b"P6", b"P3"), (DEEP[:, :, :1] & most, b"P5", b"P2")):
        as_text = text + size + " ".join(map(str, pixels.ravel())).encode()
        for content in (binary + size + pixels.astype(">u2").tobytes(), as_text):
            path.write_bytes(content)
            assert read_header(path, LIMIT).deep
            assert np.array_equal(decode(path, LIMIT, window=(0, most + 1)), pixels)
            path.write_bytes(content[:-99])
            with pytest.raises(BadImage, match="truncated"):
                decode(path, LIMIT)


def test_a_pgm_is_refused_if_its_bytes_are_swapped_or_the_window_is_for_stretched_values(tmp_path):
    path, pixels = tmp_path / "a.pgm", DEEP[:, :, 0] >> 4
    path.write_bytes(b"P5 56 40 4095\n" + pixels.astype(">u2").tobytes())
    with pytest.raises(BadImage, match="wrong depth: its values end at 4095"):
        decode(path, LIMIT, window=(9000, 51000))
    path.write_bytes(b"P5 56 40 4095\n" + pixels.astype("<u2").tobytes())
    with pytest.raises(BadImage, match="above its stated maximum"):
        decode(path, LIMIT)


def test_images_that_follow_each_other_in_a_pnm_file_are_pages(tmp_path):
    images, path = [PLAIN, DEEP[:, :, 0], PLAIN[:, :53, 0] > 99, PLAIN[:, :, 1]], tmp_path / "a.pnm"
    with path.open("wb") as stream:
        for pixels in images:
            Image.fromarray(pixels).save(stream, "PPM")
    images[2] = images[2] * 255
    for page, pixels in zip(decode_pages(path, LIMIT), images, strict=True):
        assert np.array_equal(page, np.atleast_3d(pixels))


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("pixels", [PLAIN, PLAIN[:, :, 0], PLAIN * 0], ids=["rgb", "grey", "flat"])
def test_a_whole_jpeg_is_read_whatever_its_ending(tmp_path, pixels, options):
    whole, path = jpeg(pixels, **options), tmp_path / "a.jpg"
    endings = [whole, whole + bytes(99), whole + jpeg()] + [whole[:-2]] * bool(pixels.any())
    for content in endings:
        path.write_bytes(content)
        notes = []
        assert np.array_equal(decode(path, LIMIT, notes), np.atleast_3d(Image.open(BytesIO(whole))))
        assert bool(notes) == (len(content) < len(whole))


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("ending", [b"\xff\xd9", b"", bytes(9000)], ids=["closed", "open", "zeros"])
def test_a_jpeg_that_lost_data_is_refused(tmp_path, options, ending):
    whole = jpeg(np.tile(PLAIN, (3, 3, 1)), **options)
    for share in (0.2, 0.5, 0.9, 0.98):
        (tmp_path / "a.jpg").write_bytes(whole[: int(share * len(whole))] + ending)
        with pytest.raises(BadImage, match="truncated"):
            decode(tmp_path / "a.jpg", LIMIT)


@pytest.mark.parametrize("kind", ["webp", "jpeg strips", "tiles", "pgm stack"])
@pytest.mark.parametrize("flat_end", [False, True])
def test_an_unwritten_end_that_would_show_as_no_blank_band_is_an_error(tmp_path, kind, flat_end):
    path, pixels = tmp_path / "a", np.tile(PLAIN[:32, :32, 0] // 2 + 60, (16, 16))
    pixels[300:] = 0 if flat_end else pixels[300:]
    if kind == "webp":
        Image.fromarray(pixels).save(path, "WEBP")
    elif kind == "pgm stack":
        path.write_bytes((b"P5 512 512 255\n" + pixels.tobytes()) * 2)
    else:
        tifffile.imwrite(path, pixels, **({"tile": (64, 64)} if kind == "tiles" else {"compression": "jpeg"}))
    assert decode(path, LIMIT).shape[:2] == (512, 512)
    if not flat_end:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2 if kind == "pgm stack" else -3000].ljust(len(whole), b"\0"))
        with pytest.raises(BadImage, match="damaged"):
            decode(path, LIMIT)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.bmp"])
def test_pillows_size_guard_is_neither_changed_nor_in_the_way(tmp_path, monkeypatch, name):
    assert Image.MAX_IMAGE_PIXELS is not None
    Image.fromarray(PLAIN).save(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    monkeypatch.setattr("contreg_d2.runtime.imaging.decoding._BAND_PIXELS", 200)
    assert decode(tmp_path / name, LIMIT).shape == PLAIN.shape


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_deep_png_keeps_both_bytes_of_each_sample(tmp_path, channels):
    stored = np.dstack([DEEP, DEEP[::-1]])[:, :, :channels].copy()
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored))
    assert np.array_equal(decode(tmp_path / "a.png", LIMIT), DEEP[:, :, : 1 if channels < 3 else 3])
