"""No image is taken for a good part on a guess."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.data.options import ReadOptions
from contreg_d2.data.records import to_coco
from contreg_d2.runs.folder import RunFolder
from contreg_d2.scoring.labelled import load_splits
from tests.data.exports import (
    FORMATS,
    SAMPLES,
    SHOT_SIZE,
    Sample,
    coco,
    contents,
    cvat,
    expected,
    export,
    labelme,
    note,
    record,
    refusal,
    shot,
    split_names,
    task,
    voc,
    write,
    write_image,
    write_images,
    write_mask,
    write_pixels,
)
from tests.data.formats import test_every_format as tools

LINE = "0 0.25 0.25 0.25 0.25\n"
DEFECTIVE = Sample("d.png", [("pit", 1, 1, 5, 5)])


def yolo_project(root, val="val"):
    for split in ("train", "val"):
        for number in range(3):
            write_image(root / f"images/{split}/{split}{number}.png")
            write(root / f"labels/{split}/{split}{number}.txt", LINE)
    write(root / "data.yaml", f"train: images/train\nval: images/{val}\nnames: [pit]")
    return root


@pytest.mark.parametrize("folder", ["images/train/unlabelled", "images/train/day2", "good/NG", "not_good"])
def test_a_folder_without_any_label_is_left_out(tmp_path, folder):
    write_image(yolo_project(tmp_path) / folder / "x.png")
    dataset = load_dataset(tmp_path)
    assert len(contents(dataset)) == 6
    assert f"{folder}/x.png" in note(dataset, "left out")


def test_a_stopped_run_keeps_the_images_that_it_began_with(tmp_path):
    saved = {
        split: [r.name for r in own] for split, own in load_dataset(yolo_project(tmp_path)).splits.items()
    }
    saved["train"].append("images/train/z/x.png")
    write_image(tmp_path / saved["train"][-1])
    dataset = load_dataset(tmp_path, saved_splits=saved)
    assert [record.name for record in dataset.splits["train"]] == saved["train"]
    assert "z/x.png" in note(dataset, "saved splits kept")


@pytest.mark.parametrize(
    ("folder", "split"),
    [("good", "train"), ("OK_parts", "train"), ("images/val/good", "val"), ("good/val", "val")],
)
def test_a_folder_that_is_called_good_is_used(tmp_path, folder, split):
    write_image(yolo_project(tmp_path) / folder / "x.png")
    dataset = load_dataset(tmp_path)
    assert "x.png" in split_names(dataset)[split]
    assert dataset.defect_free == {f"{folder}/x.png": "its folder's name says so"}
    assert not [line for line in dataset.notes if "left out" in line]


@pytest.mark.parametrize("format", FORMATS)
def test_in_every_format(tmp_path, format):
    write_image(export(tmp_path, format) / "good/x.png")
    reasons = {"images/c.png": "its label marks nothing", "good/x.png": "its folder's name says so"}
    assert load_dataset(tmp_path).defect_free == reasons


def test_a_split_folder_that_the_yaml_misnames_is_read(tmp_path):
    dataset = load_dataset(yolo_project(tmp_path, val="valid"))
    assert split_names(dataset)["val"] == ["val0.png", "val1.png", "val2.png"]
    assert note(dataset, "put in val by their folder")


@pytest.mark.parametrize(
    ("format", "file", "content"),
    [
        ("voc", "labels/d.txt", LINE),
        ("yolo", "labels/d.xml", voc(DEFECTIVE)),
        ("yolo", "labels/d.xml", "<annotation><object>"),
        ("voc", "images/d.json", labelme(DEFECTIVE)),
        ("labelme", "more.json", coco([DEFECTIVE])),
        ("voc", "images/d.csv", "pit;1;1;5;5"),
        ("yolo", "day2/3fa1-d.txt", LINE),
        ("voc", "images/d_mask.png", None),
        ("yolo", "labels/d.txt.bak", LINE),
        ("yolo", "labels/d", LINE),
        ("voc", "masks/d.npy", "NUMPY"),
        ("voc", "labels.csv", "filename,class,xmin,ymin,xmax,ymax\nd.png,pit,1,1,5,5"),
        ("yolo", "via.json", {"d.png312": {"filename": "d.png", "regions": [{}]}}),
    ],
)
def test_an_unused_label_is_named_and_its_image_left_out(tmp_path, format, file, content):
    for name in "de":
        write_image(export(tmp_path, format) / f"images/{name}.png")
    write(tmp_path / file, content) if content else write_mask(tmp_path / file, (255, 1, 1, 5, 5))
    dataset = load_dataset(tmp_path, format=format)
    assert contents(dataset) == expected() | {"images/e.png": []}
    assert dataset.defect_free["images/e.png"] == "no label, among labelled images"
    assert note(dataset, file)
    assert "left out" in note(dataset, "images/d.png")


def test_a_label_that_could_be_anyones_casts_doubt_on_all_unlabelled_images(tmp_path):
    write_image(export(tmp_path, "yolo") / "images/d.png")
    write(tmp_path / "day2/frame17.txt", LINE)
    assert contents(load_dataset(tmp_path)) == expected()


def test_metadata_beside_every_image_is_no_label(tmp_path):
    write_image(export(tmp_path, "voc") / "images/d.png")
    for name in "abcd":
        write(tmp_path / f"images/{name}.json", {"exposure": 3})
    assert contents(load_dataset(tmp_path)) == expected() | {"images/d.png": []}


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize("file", ["predictions.json", "old/renamed.json", "scored/ground_truth.json"])
def test_our_own_outputs_are_not_truth(tmp_path, format, file):
    dataset = load_dataset(export(tmp_path, format))
    predictions = coco([Sample("c.png", SAMPLES[0].boxes)]) | {
        "info": {"format_version": 1, "threshold": 0.3}
    }
    write(
        tmp_path / file,
        to_coco(dataset.splits["train"], dataset.categories) if "truth" in file else predictions,
    )
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == expected()
    assert file in note(dataset, "this program wrote")


@pytest.mark.parametrize("text", ["images/d.png\n", "a.png,1\nb.png,1\nc.png,2\nd.png,2"])
def test_a_list_or_an_index_of_images_is_no_label(tmp_path, text):
    write_image(export(tmp_path, "voc") / "images/d.png")
    write(tmp_path / "shots.csv", text)
    assert "images/d.png" in load_dataset(tmp_path).defect_free


def test_files_of_unknown_kinds_are_named(tmp_path):
    for file in ("images/x.heic", "batch2.zip", "README.md", "LICENSE", "labels.cache"):
        write(export(tmp_path, "voc") / file, "x")
    assert note(load_dataset(tmp_path), "no known kind").endswith("2 (batch2.zip, images/x.heic)")


@pytest.mark.parametrize(
    ("folder", "kept"),
    [("NG", False), ("bad_parts", False), ("Pit", False), ("day1", True), ("defects", True)],
)
def test_a_folders_name_can_speak_against_its_unlabelled_images(tmp_path, folder, kept):
    for name in "de":
        write_image(tmp_path / folder / f"{name}.png")
    write(tmp_path / folder / "d.xml", voc(DEFECTIVE))
    assert (f"{folder}/e.png" in contents(load_dataset(tmp_path))) == kept


def test_a_listed_split_without_any_label_is_withheld(tmp_path):
    write_image(export(tmp_path, "yolo") / "images/d.png")
    write(tmp_path / "train.txt", "a\nb\nc")
    write(tmp_path / "test.txt", "d")
    assert "images/d.png" in note(load_dataset(tmp_path), "left out because nothing in their split")


def test_unfinished_labelling_is_suspected(tmp_path):
    for name in "defg":
        write_image(export(tmp_path, "yolo") / f"images/{name}.png")
    assert note(load_dataset(tmp_path), "unfinished").startswith("4 images")


def test_boxes_under_other_tags_do_not_make_an_empty_label(tmp_path):
    write_image(export(tmp_path, "voc") / "images/d.png")
    write(tmp_path / "labels/d.xml", voc(DEFECTIVE).replace("object>", "item>"))
    assert "lies in no <object>" in refusal(tmp_path)


def row(pattern, name="p{:03}.png"):
    """A sample for each letter: `x` has a pit, and any other none."""
    return [Sample(name.format(n), DEFECTIVE.boxes * (letter == "x")) for n, letter in enumerate(pattern)]


def fates(dataset, samples):
    """A letter for each sample: `x` has boxes, `o` is good, and `?` was left out."""
    found = {name.removeprefix("images/"): boxes for name, boxes in contents(dataset).items()}
    return "".join("?" if s.name not in found else "x" if found[s.name] else "o" for s in samples)


def without_empty_files(root, samples):
    tools.yolo(root, [sample for sample in samples if sample.boxes])


@pytest.mark.parametrize(
    "tool",
    [
        tools.coco,
        tools.voc,
        tools.yolo,
        without_empty_files,
        tools.labelme,
        tools.cvat,
        tools.labelstudio,
        tools.masks,
    ],
)
def test_unfinished_labelling_is_left_out_until_the_user_says_so(tmp_path, tool):
    pattern = "xxoxxoxx" + "?" * 12
    write_images(tmp_path / "images", samples := row(pattern, "p{}.png"))
    tool(tmp_path, samples)
    dataset = load_dataset(tmp_path)
    assert fates(dataset, samples) == pattern
    assert "12 (images/p8.png, images/p9.png, " in note(dataset, "DATASETS.ACCEPT_EMPTY True")
    accepted = load_dataset(tmp_path, options=ReadOptions(accept_empty=True))
    assert fates(accepted, samples) == pattern.replace("?", "o")


@pytest.mark.parametrize(
    "pattern",
    [
        "?" * 8 + "xxxxoxxxxxxx",
        "xxxoxxx" + "?" * 9 + "xxxxxxxo",
        ("x" * 5 + "?" * 10) * 2,
        "xoxoxoxx" + "?" * 12,
        "xooooo" * 10 + "x" + "?" * 60,
        "x" * 16 + "oooo",
        "oooooooxooooooooooooooxoooxooooooooooo",
        "".join("xxxx" + "oooo" * parts for parts in (1, 3, 1, 9, 2, 1, 4, 2, 1, 5)),  # four shots of each
    ],
)
def test_a_stretch_is_long_only_beside_the_others(tmp_path, pattern):
    samples = row(pattern)
    assert fates(load_dataset(export(tmp_path, "voc", samples)), samples) == pattern


@pytest.mark.parametrize(
    "folders",
    [
        {"day1": "xxxxxxxx??????", "day2": "xxxoxxxx"},
        {"day1": "xxxoxxxxxx??", "day2": "??????"},
        {"day1": "x" * 20, "day2": "x" + "?" * 11},
        {f"part{number}": "xx" if number < 8 else "??" for number in range(12)},
        {"day1": "x" * 30, "day2": "oooooooooxooooooooooxoooooooo"},
        {"day1": "x" * 12, "clean": "o" * 12, "no_pit": "o" * 12, "good/day3": "o" * 12},
        {"clean/day1": "x" * 12, "clean/day2": "?" * 12},
    ],
)
def test_stretches_within_and_across_folders(tmp_path, folders):
    samples = [sample for folder, own in folders.items() for sample in row(own, folder + "/p{}.png")]
    assert fates(load_dataset(export(tmp_path, "coco", samples)), samples) == "".join(folders.values())


@pytest.mark.parametrize(
    "names",
    [
        sorted(f"p{number}.png" for number in range(40)),  # p19, p2, p20, as many tools sort
        [f"{number * 7 % 40}.png" for number in range(40)],  # in the order of the annotation file alone
    ],
)
def test_a_stretch_is_found_in_the_order_of_labelling(tmp_path, names):
    samples = [Sample(name, DEFECTIVE.boxes * (index < 25)) for index, name in enumerate(names)]
    assert fates(load_dataset(export(tmp_path, "coco", samples)), samples) == "x" * 25 + "?" * 15


def test_a_stretch_is_found_after_the_images_were_dealt_to_splits(tmp_path):
    samples = row(pattern := "x" * 20 + "?" * 10)
    for number, sample in enumerate(samples):
        sample.name = f"{('train', 'val', 'train', 'test', 'train')[number % 5]}/{sample.name}"
    assert fates(load_dataset(export(tmp_path, "voc", samples)), samples) == pattern


@pytest.mark.parametrize(
    ("parts", "shots"), [("xooxxoooxoxxxoo", 4), ("xxxxoxxxxx??????", 4), ("x" * 12 + "???", 4), ("xx??", 24)]
)
def test_the_shots_of_one_part_count_once(tmp_path, parts, shots):
    samples = row(pattern := "".join(letter * shots for letter in parts))
    write(tmp_path / "labels.json", coco([replace(sample, size=SHOT_SIZE) for sample in samples]))
    for index, sample in enumerate(samples):
        write_pixels(tmp_path / sample.name, shot(index // shots, index % 3))
    assert fates(load_dataset(tmp_path), samples) == pattern


@pytest.mark.parametrize("tool", ["cvat", "labelstudio", "labelme"])
def test_a_tag_that_says_good_excuses_a_stretch(tmp_path, tool):
    samples = row(pattern := "x" * 20 + "o" * 10 + "?" * 10)
    write_images(tmp_path, samples)
    fate = dict(zip((sample.name for sample in samples), pattern, strict=True))
    if tool == "cvat":
        marks = {"x": '<box label="pit" xtl="1" ytl="1" xbr="5" ybr="5"/>', "o": '<tag label="OK"/>', "?": ""}
        write(tmp_path / "annotations.xml", cvat({f'name="{name}"': marks[fate[name]] for name in fate}))
    elif tool == "labelstudio":
        box = {"x": 5, "y": 5, "width": 20, "height": 20, "rectanglelabels": ["pit"]}
        values = {"x": [box], "o": [{"choices": ["OK"]}], "?": []}
        write(tmp_path / "export.json", [task(name, *values[fate[name]]) for name in fate])
    else:
        for sample in samples:
            flags = {"OK": fate[sample.name] == "o", "NG": False}
            write((tmp_path / sample.name).with_suffix(".json"), labelme(sample) | {"flags": flags})
    assert fates(load_dataset(tmp_path), samples) == pattern


def test_files_that_are_called_good_may_come_in_a_row(tmp_path):
    samples = row("x" * 10, "ng_{}.png") + row("o" * 10, "ok_{}.png")
    assert fates(load_dataset(export(tmp_path, "voc", samples)), samples) == "x" * 10 + "o" * 10


@pytest.mark.parametrize("share", [0.05, 0.3, 0.8])
def test_good_parts_that_are_scattered_stay(tmp_path, share):
    samples = row(pattern := "".join(np.random.default_rng(0).choice(["x", "o"], 150, p=[share, 1 - share])))
    assert fates(load_dataset(export(tmp_path, "coco", samples)), samples) == pattern


def test_the_generated_data_keeps_its_good_images(tmp_path):
    write_surface_dataset(tmp_path, size=40)
    dataset = load_dataset(tmp_path)
    assert len(contents(dataset)) == 400 and len(dataset.defect_free) > 20


@pytest.mark.parametrize(
    ("name", "fate"),
    [
        ("pit/p{}.png", "?"),
        ("Pits/day1/p{}.png", "?"),
        ("NG/part{}/top.png", "?"),
        ("Anomaly/{}.png", "?"),
        ("good/rejected/{}.png", "?"),
        ("pit_{}.png", "?"),
        ("pit/good/{}.png", "o"),
        ("pit_detection/{}.png", "o"),
        ("anomaly_data_v2_final/{}.png", "o"),
        ("spitting/{}.png", "o"),
    ],
)
def test_a_name_can_contradict_an_empty_label(tmp_path, name, fate):
    samples = row("xxoxx", name)
    assert fates(load_dataset(export(tmp_path, "coco", samples)), samples) == f"xx{fate}xx"
    assert fates(load_dataset(tmp_path, options=ReadOptions(accept_empty=True)), samples) == "xxoxx"


@pytest.mark.parametrize(
    ("name", "fate"),
    [("02_pit/a.png", "?"), ("a_NG.png", "?"), ("pit_free/a.png", "o"), ("0f3bad17c2e94a6b8.png", "o")],
)
def test_one_word_of_a_name_is_enough_if_other_images_lack_it(tmp_path, name, fate):
    samples = [*row("xx"), Sample(name)]
    assert fates(load_dataset(export(tmp_path, "coco", samples)), samples) == f"xx{fate}"


@pytest.mark.parametrize("pattern", ["xx?xx", "oxoooxo"])
def test_the_only_folder_of_masks_is_a_class_unless_most_are_empty(tmp_path, pattern):
    write_images(tmp_path, samples := row(pattern, "steel/p{}.jpg"))
    for sample in samples:
        write_mask((tmp_path / sample.name).with_suffix(".png"), *[(255, 1, 1, 5, 5)] * len(sample.boxes))
    assert fates(load_dataset(tmp_path), samples) == pattern


@pytest.mark.parametrize(("folder", "accept"), [("Anomaly", True), ("NG/part1", True), ("Fehler", False)])
def test_a_lost_mask_makes_no_good_part(tmp_path, folder, accept):
    samples = row("xxx??", f"{folder}/{{}}.jpg") + row("oo", "Normal/n{}.jpg")
    write_images(tmp_path / "images", samples)
    for number in range(3):
        write_mask(tmp_path / f"masks/{folder}/{number}.png", (1, 1, 1, 5, 5), (2, 11, 1, 15, 5))
    assert fates(load_dataset(tmp_path, options=ReadOptions(accept_empty=accept)), samples) == "xxx??oo"


def surface(seed, pit):
    """320 × 240 pixels, with or without a pit of 6 px."""
    coarse = Image.fromarray(np.random.default_rng(seed).integers(60, 200, (12, 16), np.uint8))
    pixels = np.array(coarse.resize((320, 240), Image.BICUBIC))
    pixels[100:106, 100:106] -= 30 * pit
    return pixels


@pytest.mark.parametrize(
    ("name", "size", "pit"),
    [
        ("good/copy.png", (320, 240), True),
        ("good/copy.jpg", (320, 240), True),
        ("images/copy.bmp", (160, 120), True),
        ("good/earlier.png", (320, 240), False),
        ("images/earlier.jpg", (320, 240), False),
    ],
)
def test_a_copy_of_a_defective_image_is_not_good_but_the_place_without_the_defect_is(
    tmp_path, name, size, pit
):
    export(tmp_path, "voc", [Sample(f"{n}.png", [("pit", 100, 100, 106, 106)], (320, 240)) for n in range(3)])
    for number in range(3):
        write_pixels(tmp_path / f"images/{number}.png", surface(number, True))
    write_pixels(tmp_path / name, np.array(Image.fromarray(surface(1, pit)).resize(size)))
    dataset = load_dataset(tmp_path, options=ReadOptions(accept_empty=True))
    assert (name in contents(dataset)) != pit
    assert any(f"{name} = images/1.png" in line for line in dataset.notes) == pit


def test_a_run_keeps_the_doubted_images_of_its_saved_splits(tmp_path):
    samples = [*row("x" * 8 + "o" * 12), Sample("pit_1.png"), Sample("far.png", [("pit", 50, 1, 60, 5)])]
    names = sorted(f"images/{sample.name}" for sample in samples)
    saved = {"train": names[::2], "val": names[1::2], "test": []}
    dataset = load_dataset(export(tmp_path, "coco", samples), saved_splits=saved)
    assert {split: [record.name for record in own] for split, own in dataset.splits.items()} == saved
    assert list(dataset.defect_free.values()) == ["in the run's saved splits"] * 14


def test_an_image_with_an_unread_mark_stays_only_in_a_run_that_has_it(tmp_path):
    box = '<box label="pit" xtl="1" ytl="1" xbr="5" ybr="5"/>'
    write_images(tmp_path, SAMPLES[:2])
    marks = {'name="a.png"': box, 'name="b.png"': box + '<points label="pit" points="30,10"/>'}
    write(tmp_path / "annotations.xml", cvat(marks))
    assert list(contents(load_dataset(tmp_path))) == ["a.png"]
    assert contents(load_dataset(tmp_path, saved_splits={"train": ["b.png"]})) == {"b.png": DEFECTIVE.boxes}


def test_a_model_is_scored_on_the_images_of_its_run(tmp_path):
    data = export(tmp_path / "data", "voc", row("x" * 8 + "o" * 12))
    for name in ("NG/a.png", *(f"{number}.png" for number in range(9))):
        write_image(tmp_path / "fine" / name)
    cfg = load_config(
        "quick/baseline.yaml", ["DATASETS.PATH", str(data), "DATASETS.GOOD", str(tmp_path / "fine")]
    )
    read = load_dataset(data, options=ReadOptions(accept_empty=True), good=tmp_path / "fine")
    # A hash of its name puts this image in train.
    read.good["train"].append(record("NG/a.png", path=tmp_path / "fine/NG/a.png"))
    RunFolder(tmp_path / "run").begin(cfg, read, fingerprint(read))
    found = load_splits(cfg, cfg, tmp_path / "run/model_best.pth")
    assert split_names(found) == split_names(read)
    assert fingerprint(found) == fingerprint(read)


def test_a_run_that_has_a_labelme_image_with_a_stray_point_is_resumed_and_scored_on_it(tmp_path):
    samples = row("x" * 10)
    read = load_dataset(data := export(tmp_path / "data", "labelme", samples))
    cfg, run = load_config("quick/baseline.yaml", ["DATASETS.PATH", str(data)]), RunFolder(tmp_path / "run")
    run.begin(cfg, read, fingerprint(read))
    label = labelme(samples[0])
    label["shapes"].append({"label": "pit", "shape_type": "point", "points": [[30, 10]]})
    write((data / "labels" / samples[0].name).with_suffix(".json"), label)
    assert fates(load_dataset(data), samples) == "?" + "x" * 9
    assert fingerprint(load_data(cfg, *run.saved_data())) == fingerprint(read)
    assert fingerprint(load_splits(cfg, cfg, tmp_path / "run/model_best.pth")) == fingerprint(read)
