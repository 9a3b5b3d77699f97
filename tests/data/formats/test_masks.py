import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage

from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.formats import Tree
from contreg_d2.data.formats.masks.pairing import pair_masks
from contreg_d2.data.formats.shapes import find_regions
from contreg_d2.data.options import ReadOptions
from tests.data.exports import (
    contents,
    export,
    filled,
    note,
    records,
    refusal,
    write,
    write_image,
    write_mask,
    write_pixels,
)

BOX, OTHER = (8, 6, 24, 14), (30, 2, 36, 8)
RED, BLUE, BLACK = (200, 0, 0), (0, 0, 255), (0, 0, 0)


def boxes_of(root, **options):
    """Those of the one mask a.png."""
    write_image(root / "a.jpg")
    return contents(load_dataset(root, options=ReadOptions(**options)))["a.jpg"]


@given(arrays(bool, (9, 11), elements=st.booleans(), fill=st.nothing()))
def test_regions_and_outlines_are_those_of_scipy(marked):
    numbers, count = ndimage.label(marked, np.ones((3, 3)))
    wanted = [
        ((x.start, y.start, x.stop, y.stop), (numbers == number).tolist())
        for number, (y, x) in enumerate(ndimage.find_objects(numbers), 1)
    ]
    regions = find_regions(marked, 0)
    assert sorted((each.corners, filled(each.outline, (11, 9)).tolist()) for each in regions) == sorted(
        wanted
    )
    assert (len(regions), sum(each.area for each in regions)) == (count, marked.sum())


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("pit/Imgs/{}.jpg", "pit/Imgs/{}.png", "pit"),
        ("{}.bmp", "{}.png", "defect"),
        ("{}.png", "{}_GT.png", "defect"),
        ("{}.jpg", "{}_label.bmp", "defect"),
        ("{}.tif", "mask_{}.tif", "defect"),
        ("images/{}.jpg", "masks/{}.png", "defect"),
        ("images/{}.jpg", "masks/{}.jpg.png", "defect"),
        ("images/{}.png", "masks/pit/{}.png", "pit"),
        ("images/pit/{}.png", "masks/{}_mask.png", "pit"),
        ("img_dir/train/{}.png", "ann_dir/train/{}.png", "defect"),
        ("train_img/{}.jpg", "train_lab/{}.png", "defect"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "defect"),
        ("Class1/Train/{}.PNG", "Class1/Train/Label/{}_label.PNG", "Class1"),
        ("images/img_{}.jpg", "masks/mask_{}.png", "defect"),
        ("{}_img.png", "{}_mask.png", "defect"),
        ("images/{}.jpg", "targets/{}_m.png", "defect"),
        ("test/pit/{}.png", "ground_truth/pit/{}/a.png", "pit"),
        ("{0}/images/{0}.png", "{0}/masks/first.png", "defect"),
        ("solder_mask/{}.jpg", "solder_mask/{}.png", "solder_mask"),
        ("Data/Images/Anomaly/{}.JPG", "Data/Masks/Anomaly/{}.png", "Anomaly"),
    ],
)
def test_layouts(tmp_path, image, mask, name):
    for stem in "ab":
        write_image(tmp_path / image.format(stem))
        write_mask(tmp_path / mask.format(stem), *[(255, *BOX)] * (stem == "a"))
    dataset = load_dataset(tmp_path, options=ReadOptions(accept_empty=True))
    assert contents(dataset) == {image.format("a"): [(name, *BOX)], image.format("b"): []}


def mvtec(root, product=""):
    for number in range(5):
        for folder in ("train/good", "test/good", "test/cut", "test/hole"):
            write_image(root / product / folder / f"00{number}.png")
        for kind, box in (("cut", BOX), ("hole", OTHER)):
            write_mask(root / product / f"ground_truth/{kind}/00{number}_mask.png", (255, *box))


def test_mvtec_is_split_anew_because_its_train_has_no_defects(tmp_path):
    mvtec(tmp_path, "tile")
    mvtec(tmp_path, "wood")
    dataset = load_dataset(tmp_path)
    kinds = {"good": [], "cut": [("cut", *BOX)], "hole": [("hole", *OTHER)]}
    assert [boxes == kinds[name.split("/")[2]] for name, boxes in contents(dataset).items()] == [True] * 40
    assert all(any(len(record.boxes) for record in split) for split in dataset.splits.values())
    assert "only good parts" in dataset.split_origin


def test_a_lost_mask_or_image_makes_no_part_good_or_bad(tmp_path):
    mvtec(tmp_path)
    (tmp_path / "ground_truth/cut/001_mask.png").unlink()
    dataset = load_dataset(tmp_path)
    assert "test/cut/001.png" not in contents(dataset)
    assert "test/cut/001.png" in note(dataset, "have no mask")
    (tmp_path / "test/hole/002.png").unlink()
    assert "hole/002_mask.png: this mask's image is missing" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("value", "background", "dtype"),
    [
        (1, 0, np.uint8),
        (True, False, bool),
        (65535, 0, np.uint16),
        (1, 0, np.uint16),
        (0, 255, np.uint8),
        (RED, BLACK, np.uint8),
        ((253, 231, 36), (68, 1, 84), np.uint8),
        ((0, 0, 0, 255), (0, 0, 0, 0), np.uint8),
        ((255, 0, 0, 128), (255, 255, 255, 0), np.uint8),
    ],
)
def test_ways_to_write_a_binary_mask(tmp_path, value, background, dtype):
    write_mask(tmp_path / "a.png", (value, *BOX), background=background, dtype=dtype)
    assert boxes_of(tmp_path) == [("defect", *BOX)]


def test_a_mask_that_is_all_defect_needs_its_background_named(tmp_path):
    write_mask(tmp_path / "a.png", background=255)
    assert boxes_of(tmp_path, mask_background="black") == [("defect", 0, 0, 40, 20)]


@pytest.mark.parametrize("file", ["a_mask.png", "a_mask.jpg", "a_mask.tif"])
@pytest.mark.parametrize("peak", [255, 90])
def test_a_soft_edge_is_cut_at_half_its_height(tmp_path, file, peak):
    sharp = np.zeros((20, 40), np.float32)
    sharp[6:14, 8:24] = 1
    soft = ndimage.gaussian_filter(sharp, 1)
    write_pixels(tmp_path / file, soft * peak / 255 if "tif" in file else np.uint8(soft * peak), quality=90)
    assert boxes_of(tmp_path) == [("defect", *BOX)]


def test_a_faint_defect_beside_a_bright_one_survives_soft_edges(tmp_path):
    sharp = np.asarray(Image.open(write_mask(tmp_path / "a.png", (255, *BOX), (100, *OTHER))))
    write_pixels(tmp_path / "a.png", ndimage.gaussian_filter(sharp, 0.7))
    assert sorted(boxes_of(tmp_path)) == [("defect", *BOX), ("defect", *OTHER)]


def test_soft_colours_stay_two_classes(tmp_path):
    sharp = np.asarray(
        Image.open(write_mask(tmp_path / "a.png", (RED, *BOX), (BLUE, *OTHER), background=BLACK))
    )
    write_pixels(tmp_path / "a.png", ndimage.gaussian_filter(sharp, (0.6, 0.6, 0)))
    assert sorted(boxes_of(tmp_path)) == [("#0000ff", *OTHER), ("#ff0000", *BOX)]


@pytest.mark.parametrize(
    ("values", "listing", "names"),
    [
        ((1, 2), {}, ("1", "2")),
        ((100, 200), {}, ("100", "200")),
        ((1, 2), {"classes.txt": "pit\ncut"}, ("pit", "cut")),
        ((1, 2), {"class_names.txt": "_background_\npit\ncut"}, ("pit", "cut")),
        ((1, 2), {"classes.txt": "unlabeled\npit\ncut"}, ("pit", "cut")),
        ((1, 2), {"classes.txt": "OK\npit\ncut\ndent"}, ("pit", "cut")),
        ((1, 2), {"classes.txt": "__ignore__\n_background_\npit\ncut"}, ("pit", "cut")),
        ((RED, BLUE), {}, ("#c80000", "#0000ff")),
        (
            (RED, BLUE),
            {"labelmap.txt": "# a:b\nbackground:0,0,0::\ncut:0, 0, 255::\npit:200,0,0::"},
            ("pit", "cut"),
        ),
    ],
)
def test_classes_from_values(tmp_path, values, listing, names):
    write_mask(
        tmp_path / "a.png", (values[0], *BOX), (values[1], *OTHER), background=np.zeros_like(values[0])
    )
    for file, text in listing.items():
        write(tmp_path / file, text)
    assert set(boxes_of(tmp_path)) == {(names[0], *BOX), (names[1], *OTHER)}
    assert set(boxes_of(tmp_path, mask_classes="one")) == {("defect", *BOX), ("defect", *OTHER)}


@pytest.mark.parametrize("palette", [[*BLACK, *RED, *BLUE] + [9] * 756 + [224, 224, 192], [0] * 768])
def test_a_palette_gives_class_numbers_and_255_is_void(tmp_path, palette):
    mask = Image.open(write_mask(tmp_path / "a.png", (255, 7, 5, 25, 15), (1, *BOX), (2, *OTHER)))
    mask.putpalette(palette)
    mask.save(tmp_path / "a.png")
    assert set(boxes_of(tmp_path)) == {("1", *BOX), ("2", *OTHER)}


def test_fragments_are_joined_and_specks_dropped_unless_they_are_all(tmp_path):
    write_mask(tmp_path / "a.png", (9, 0, 5, 5, 6), (9, 7, 5, 12, 6), (9, 15, 5, 20, 6), (9, 30, 9, 31, 12))
    assert [box[1::2] for box in boxes_of(tmp_path)] == [(0, 12), (15, 20)]
    assert "1 (a.png)" in note(load_dataset(tmp_path), "specks")
    assert len(boxes_of(tmp_path, mask_max_gap=0, mask_min_area=0)) == 4
    assert [box[1::2] for box in boxes_of(tmp_path, mask_max_gap=3, mask_min_area=99)] == [(0, 20), (30, 31)]


def test_a_mask_for_each_class_and_folders_that_are_no_classes(tmp_path):
    write_image(tmp_path / "one/images/a.png")
    write_mask(tmp_path / "one/masks/pit/a.png", (255, *BOX))
    write_mask(tmp_path / "one/masks/cut/a.png", (1, *OTHER))
    assert contents(load_dataset(tmp_path / "one")) == {"images/a.png": [("cut", *OTHER), ("pit", *BOX)]}
    for part in ("kos01", "kos02"):
        write_image(tmp_path / f"two/{part}/Part0.jpg")
        write_mask(tmp_path / f"two/{part}/Part0_label.bmp", (255, *BOX))
    assert [category.name for category in load_dataset(tmp_path / "two").categories] == ["defect"]


def test_a_mask_of_the_stored_pixels_turns_with_its_image(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write_image(tmp_path / "a.jpg", exif=exif)
    mask = np.asarray(Image.open(write_mask(tmp_path / "a.png", (1, *BOX), (1, 8, 2, 10, 6))))
    (outline,) = records(load_dataset(tmp_path))["a.jpg"].outlines
    assert np.array_equal(filled(outline, (20, 40)), np.rot90(mask, -1))


def test_bad_masks_are_listed(tmp_path):
    for stem in "abc":
        write_image(tmp_path / f"{stem}.jpg")
    write_image(tmp_path / "a.png")
    write(tmp_path / "b.png", b"no picture")
    write_mask(tmp_path / "c.png", (1, *BOX), size=(80, 40))
    message = refusal(tmp_path)
    for words in ("a.png: is named like a mask, but", "b.png: not an image", "c.png says 80 × 40"):
        assert words in message


def test_boxes_come_before_masks_unless_the_user_chooses(tmp_path):
    write_mask(export(tmp_path, "voc") / "SegmentationClass/a.png", (1, *BOX))
    assert "SegmentationClass/a.png" in note(load_dataset(tmp_path), "format is masks")
    chosen = contents(load_dataset(tmp_path, format="masks"))
    assert chosen == {"images/a.png": [("defect", *BOX)], "images/c.png": []}


def test_numbered_class_folders_are_not_taken_for_images(tmp_path):
    for number in range(4):
        write_image(tmp_path / f"images/{number}.png")
        write_mask(tmp_path / f"masks/{number % 2}/{number}.png", (255, *BOX))
    assert [len(boxes) for boxes in contents(load_dataset(tmp_path)).values()] == [1] * 4


def test_masks_that_match_no_image_are_named(tmp_path):
    write_image(tmp_path / "images/a.png")
    write_mask(tmp_path / "masks/b.png")
    assert "masks/b.png: this mask's image is missing" in refusal(tmp_path)


@pytest.mark.parametrize("quality", [40, 75])
def test_the_ringing_of_a_jpeg_is_no_defect(tmp_path, quality):
    rows, columns = np.ogrid[:20, :40]
    disc = np.hypot(rows - 9, columns - 13) < 5.5
    write_pixels(tmp_path / "a_mask.jpg", np.uint8(255 * disc), quality=quality)
    assert boxes_of(tmp_path) == [("defect", 8, 4, 19, 15)]


def test_a_colour_that_cannot_be_read_is_named(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_mask(tmp_path / "a.png", (RED, *BOX), background=BLACK)
    write(tmp_path / "labelmap.txt", "background:0,0,0::\npit:200;0;0::")
    assert "labelmap.txt:2: " in refusal(tmp_path)


def drawn(*boxes, blur=0):
    pixels = np.zeros((20, 40), np.uint8)
    for value, x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = value
    return ndimage.gaussian_filter(pixels, blur)


def with_masks(root, *masks, names=""):
    for number, mask in enumerate(masks):
        write_image(root / f"images/{number}.png", mask.shape[1::-1])
        write_pixels(root / f"masks/{number}.png", mask)
    if names:
        write(root / "classes.txt", names.replace(" ", "\n"))
    return root


def all_boxes(root, **options):
    return [
        boxes for _, boxes in sorted(contents(load_dataset(root, options=ReadOptions(**options))).items())
    ]


@pytest.mark.parametrize(("file", "format"), [("a.jpg", "JPEG"), ("a.png", "JPEG"), ("a.webp", "WEBP")])
def test_class_numbers_do_not_survive_lossy_compression(tmp_path, file, format):
    write_image(tmp_path / "images/a.png")
    write_pixels(tmp_path / "masks" / file, drawn((1, *BOX), (2, *OTHER)), format=format, quality=95)
    assert f"masks/{file}: holds small class numbers, which JPEG" in refusal(tmp_path)


@pytest.mark.parametrize("value", [2, 5])
@pytest.mark.parametrize("factor", [1.3, 2, 4, 9])
@pytest.mark.parametrize("names", ["", "background a b c d e"])
def test_interpolated_class_numbers_are_refused(tmp_path, value, factor, names):
    sharp = Image.fromarray(drawn((value, *BOX), (1, *OTHER)))
    nearest, smooth = (
        np.asarray(sharp.resize((int(40 * factor), int(20 * factor)), way))
        for way in (Image.NEAREST, Image.BILINEAR)
    )
    _, problem = refusal(with_masks(tmp_path, nearest, smooth, names=names)).splitlines()
    assert "masks/1.png" in problem and "interpolation" in problem
    assert [len(boxes) for boxes in all_boxes(tmp_path, mask_classes="one")] == [2, 2]


def test_classes_that_touch_or_nest_are_not_taken_for_interpolation(tmp_path):
    beside, inside = [("1", *BOX), ("2", 24, 6, 30, 14)], [("1", 2, 1, 38, 19), ("2", 18, 8, 22, 12)]
    with_masks(tmp_path, *(drawn(*[(int(name), *box) for name, *box in each]) for each in (beside, inside)))
    assert all_boxes(tmp_path) == [beside, inside]


def test_a_true_rim_needs_the_users_word(tmp_path):
    assert "--mask-classes value" in refusal(with_masks(tmp_path, drawn((1, 7, 5, 25, 15), (2, *BOX))))
    assert all_boxes(tmp_path, mask_classes="value") == [[("1", 7, 5, 25, 15), ("2", *BOX)]]


@pytest.mark.parametrize(("value", "stray"), [(255, 1), (255, 7), (255, 254), (1, 255), (200, 2)])
def test_stray_pixels_do_not_change_what_other_masks_mean(tmp_path, value, stray):
    specks = [(stray, x, 18, x + 1, 19) for x in (2, 38)]
    with_masks(tmp_path, drawn((value, *BOX), *specks), drawn((value, *BOX)), drawn(specks[0]))
    first, second, third = all_boxes(tmp_path)
    assert first == second == [("defect", *BOX)] and third == [("defect", 2, 18, 3, 19)]


def test_one_mask_does_not_make_255_void_in_all(tmp_path):
    with_masks(tmp_path, drawn((255, *BOX), (1, *OTHER)), *[drawn((255, *BOX))] * 2)
    assert "masks/0.png: has a small class number beside 255" in refusal(tmp_path)
    assert [len(boxes) for boxes in all_boxes(tmp_path, mask_classes="one")] == [2, 1, 1]


def test_the_void_of_a_deep_mask_does_not_merge_its_classes(tmp_path):
    write_mask(tmp_path / "a.png", (65535, 0, 16, 40, 20), (1, *BOX), (2, *OTHER), dtype=np.uint16)
    assert boxes_of(tmp_path) == [("1", *BOX), ("2", *OTHER)]


@pytest.mark.parametrize("blur", [0.5, 1])
def test_a_soft_mask_does_not_merge_the_classes_of_sharp_ones(tmp_path, blur):
    boxes = (128, *BOX), (255, *OTHER)
    _, problem = refusal(with_masks(tmp_path, drawn(*boxes), drawn(*boxes, blur=blur))).splitlines()
    assert "masks/1.png: its edges are soft" in problem


def test_soft_masks_cannot_hold_the_classes_of_a_list(tmp_path):
    with_masks(tmp_path, drawn((128, *BOX), (255, *OTHER), blur=1))
    assert note(load_dataset(tmp_path), "every grey level")
    write(tmp_path / "labelmap.txt", "pit:128,128,128::\ncut:255,255,255::")
    assert "masks/0.png: its edges are soft" in refusal(tmp_path)


def test_a_soft_colour_keeps_the_name_of_its_class(tmp_path):
    write_mask(tmp_path / "a.png", (RED, *BOX), (BLUE, *OTHER), background=BLACK)
    write_pixels(tmp_path / "a.png", ndimage.gaussian_filter(Image.open(tmp_path / "a.png"), (0.6, 0.6, 0)))
    write(tmp_path / "labelmap.txt", "background:0,0,0::\npit:200,0,0::\ncut:0,0,255::")
    assert sorted(boxes_of(tmp_path)) == [("cut", *OTHER), ("pit", *BOX)]


@pytest.mark.parametrize("peak", [30, 12])
def test_a_very_faint_soft_mask_among_bright_ones_is_one_defect(tmp_path, peak):
    with_masks(tmp_path, drawn((255, *BOX), blur=1), drawn((peak, *BOX), blur=1))
    assert all_boxes(tmp_path) == [[("defect", *BOX)]] * 2


@pytest.mark.parametrize("names", ["Hintergrund pit cut", "steel pit cut dent", "unlabeled pit"])
def test_a_list_that_could_count_from_0_or_1_is_refused(tmp_path, names):
    message = refusal(with_masks(tmp_path, drawn((1, *BOX), (2, *OTHER)), names=names))
    assert f"classes.txt: does not show whether {names.split()[0]!r} is value 0 or 1" in message


def test_lists_that_disagree_are_refused(tmp_path):
    for part, names in (("train", "pit cut"), ("val", "cut pit")):
        with_masks(tmp_path / part, drawn((1, *BOX), (2, *OTHER)), names=names)
    assert "val/classes.txt: names the values otherwise than train/classes.txt" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/p{}", "masks/p{}"), ("images/p{}", "masks/pit/p{}"), ("images/left/p{}", "masks/p{}")],
)
def test_thousands_of_namesakes_each_find_their_own_mask(tmp_path, image, mask):
    pairs = {f"{mask.format(part)}/0.png": f"{image.format(part)}/0.png" for part in range(1500)}
    for file in (*pairs, *pairs.values()):
        write(tmp_path / file, b"")
    assert pair_masks(Tree(tmp_path)).images == pairs


@pytest.mark.parametrize(("value", "file"), [(2, "a_mask.png"), (30, "a_mask.png"), (2, "a_mask.jpg")])
def test_a_faint_area_is_not_lost_beside_bright_soft_edges(tmp_path, value, file):
    write_image(tmp_path / "a.png")
    mask = drawn((value, 0, 0, 16, 16), (255, *OTHER), blur=0.7 * file.endswith("png"))
    write_pixels(tmp_path / file, mask, quality=100)
    assert f"{file}: has an area of the value {value} " in refusal(tmp_path)
