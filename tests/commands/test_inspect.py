import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.runtime.drawing import class_colour
from tests.data.exports import SAMPLES, Sample, coco, contents, export, write, write_images


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_the_flag_that_a_note_names_accepts_a_long_stretch(tmp_path, capsys):
    samples = [Sample(f"{n}.png", [("pit", 1, 1, 5, 5)] * (n < 8)) for n in range(20)]
    command = ["inspect", str(export(tmp_path / "data", "voc", samples)), "--output", str(tmp_path / "a.png")]
    assert main(command) == 0
    assert "--accept-empty): 12 (" in capsys.readouterr().out
    assert main([*command, "--accept-empty"]) == 0
    assert "12  its label marks nothing" in capsys.readouterr().out


def test_describes_draws_and_converts_without_touching_the_folder(capsys):
    root = Path("set")
    for split in ("train", "val"):
        write_images(root / split, SAMPLES)
        write(root / split / "_annotations.coco.json", coco(SAMPLES, {"pit": 0, "scratch": 7}))
    before = snapshot(root)
    assert main(["inspect", "set", "--to-coco", "copy/all.json"]) == 0
    assert snapshot(root) == before

    report = re.sub(" +", " ", capsys.readouterr().out)
    # (64 + 200 + 50) of 3 × 800 pixels
    for line in (
        "train 3 1 3 13 %",
        "all 6 2 6 13 %",
        "scratch 7 2 in 2 2 in 2 -",
        "INPUT.SIZE 160",
        "3 image ids",
    ):
        assert line in report
    sheet = np.asarray(Image.open("output/inspect/set.png"))
    assert all((sheet == class_colour(label)).all(2).any() for label in (0, 1))

    assert len({image["id"] for image in json.loads(Path("copy/all.json").read_text())["images"]}) == 6
    shutil.copytree(root, "copy", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.json"))
    assert contents(load_dataset("copy")) == contents(load_dataset(root))


def test_a_large_deep_image_with_a_speck_and_an_odd_class_name(capsys):
    root = export(Path("set"), "labelme", [Sample("a.png", [("\x1b[2J007", 900, 5, 910, 15)], (1000, 20))])
    Image.fromarray(np.tile(np.array([1000, 4000], np.uint16), (20, 500))).save(root / "images/a.png")
    assert main(["inspect", "set", "--output", "sheet.jpg"]) == 0
    report = capsys.readouterr().out
    for words in ("INPUT.TILING.MODE on", "1000 to 4000", "\\x1b[2J007"):
        assert words in report
    assert Image.open("sheet.jpg").format == "JPEG"


def test_a_set_without_boxes(capsys):
    export(Path("set"), "voc", [Sample("a.png")])
    assert main(["inspect", "set"]) == 0
    assert "the train split has no boxes" in capsys.readouterr().out


def test_run_from_inside_the_folder_it_saves_elsewhere(tmp_path, monkeypatch):
    root = export(tmp_path / "set", "voc")
    before = snapshot(root)
    monkeypatch.chdir(root)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["inspect", "."]) == 0
    assert snapshot(root) == before
    assert list(tmp_path.glob("contreg_*/set.png"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--to-coco", "set/labels/a.json"], "inside the data set"),
        (["--output", "set/images/a.png"], "inside the data set"),
        (["--output", "sheet.pdf"], ".jpg or .png"),
        (["--to-coco", "."], "is a folder"),
        (["--max-pixels", "100"], "over the limit of 100"),
        (["--format", "voc"], "holds coco"),
        (["--encoding", "rot13"], "DATASETS.ENCODING"),
        (["--mask-max-gap=-1"], "0 or more"),
        (["--group-pattern", "("], "regular expression"),
    ],
)
def test_refusals(tmp_path, capsys, flags, cause):
    export(Path("set"), "coco")
    before = snapshot(tmp_path)
    assert main(["inspect", "set", *flags]) == 1
    assert cause in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_an_ascii_terminal_gets_the_summary_with_its_good_images(monkeypatch):
    export(Path("set"), "voc", [Sample("a.png", [("긁힘", 1, 1, 5, 5)]), Sample("b.png")])
    write_images(Path("fine"), SAMPLES)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", "set", "--good", "fine"]) == 0
    report = re.sub(" +", " ", sys.stdout.buffer.getvalue().decode())
    for words in ("\\uae01", "images 1 its label marks nothing", "Good parts"):
        assert words in report


@pytest.mark.parametrize(("flag", "name"), [("--to-coco", "all.json"), ("--output", "sheet.png")])
def test_it_replaces_its_own_file_until_that_is_edited(capsys, flag, name):
    written = []
    for folder, box in (("old", (1, 1, 5, 5)), ("new", (2, 2, 9, 9))):
        export(Path(folder), "voc", [Sample("a.png", [("pit", *box)])])
        assert main(["inspect", folder, flag, name]) == 0
        written.append(Path(name).read_bytes())
    assert written[0] != written[1]
    Path(name).write_bytes(written[1] + b" ")
    assert main(["inspect", "new", flag, name]) == 1
    assert f"would overwrite your {name}" in capsys.readouterr().err
    assert Path(name).read_bytes() == written[1] + b" "


def test_sorted_folders_are_described_and_get_the_surface_model(capsys):
    write_images(Path("set/train"), [Sample(f"OK/{number}.png", []) for number in range(4)])
    write_images(Path("set/test"), [Sample("OK/5.png", []), Sample("NG/dent/6.png", [])])
    assert main(["inspect", "set"]) == 0
    report = re.sub(" +", " ", capsys.readouterr().out)
    assert all(line in report for line in ("good 3 1 1", "dent 0 0 1", "config surface/baseline.yaml"))
    write_images(Path("set"), [Sample("other/7.png", [])])
    assert main(["inspect", "set"]) == 1
    assert "other/7.png: not sorted" in capsys.readouterr().err
