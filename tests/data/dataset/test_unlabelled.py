"""Listing DATASETS.UNLABELLED."""

import shutil
from dataclasses import replace

import pytest
from PIL import Image

from contreg_d2.data.dataset.bare import with_unlabelled
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import SPLITS
from contreg_d2.errors import UserError
from tests.data.exports import SHOT_SIZE, Sample, export, record, shot, write_pixels


def write(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        Image.new("L", (40, 30), sum(name.encode()) % 256).save(folder / name)
    return folder


def test_copies_of_known_images_are_left_out_under_any_name(surfaces, tmp_path):
    good = write(tmp_path / "good", *(f"{number}.png" for number in range(10)))
    dataset, folder = load_dataset(surfaces, good=good), write(tmp_path / "new", "fresh.bmp")
    for split, records in dataset.splits.items():
        shutil.copy(records[0].path, folder / f"from_{split}.png")
    shutil.copy(dataset.good["val"][0].path, folder / "held.png")
    found = with_unlabelled(dataset, folder)
    assert [(record.name, record.width, len(record.boxes)) for record in found.unlabelled] == [
        ("fresh.bmp", 40, 0)
    ]
    scored, known = found.notes[len(dataset.notes) :]
    assert "val or test has them too: 3" in scored and "from_train.png" in known


def test_another_picture_of_a_scored_part_is_left_out(surfaces, tmp_path):
    dataset = load_dataset(surfaces)
    part = dataset.splits["test"][0].path.stem
    found = with_unlabelled(dataset, write(tmp_path, f"{part}-again.png", "other-1.png"), r"([^/.-]+)[^/]*$")
    assert [record.name for record in found.unlabelled] == ["other-1.png"]
    assert "shows the same part" in found.notes[-1]


def test_shots_of_scored_parts_and_copies_of_trained_ones_are_known_by_their_content(tmp_path):
    samples = [Sample(f"{split}/{n}.png", [("pit", 1, 1, 5, 5)], SHOT_SIZE) for n, split in enumerate(SPLITS)]
    export(tmp_path / "data", "voc", samples)
    for part, sample in enumerate(samples):
        write_pixels(tmp_path / "data/images" / sample.name, shot(part))
        write_pixels(tmp_path / f"new/{part}_copy.jpg", shot(part), quality=85)
        write_pixels(tmp_path / f"new/{part}_again.png", shot(part, 3))
    write_pixels(tmp_path / "new/fresh.png", shot(9))
    found = with_unlabelled(load_dataset(tmp_path / "data"), tmp_path / "new")
    assert [record.name for record in found.unlabelled] == ["0_again.png", "fresh.png"]


def test_a_run_keeps_the_images_that_it_began_with(surfaces, tmp_path):
    dataset = load_dataset(surfaces)
    Image.open(dataset.splits["val"][0].path).save(write(tmp_path, "fresh.png") / "again.bmp")
    read = [record(path.name, path=path) for path in sorted(tmp_path.iterdir())]
    digest = fingerprint(replace(dataset, unlabelled=read)).unlabelled
    assert len(with_unlabelled(dataset, tmp_path, saved_digest=digest).unlabelled) == 2
    assert len(with_unlabelled(dataset, tmp_path, saved_digest="another").unlabelled) == 1


def test_a_new_image_changes_the_fingerprint(surfaces, tmp_path):
    dataset = load_dataset(surfaces)
    before, after = (
        fingerprint(with_unlabelled(dataset, write(tmp_path, name))) for name in ("a.png", "b.png")
    )
    assert before.differences(after) == ["unlabelled"]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder, data: folder.rmdir(), "is no folder"),
        (lambda folder, data: None, "holds no images"),
        (lambda folder, data: (folder / "torn.png").write_text("no picture"), "torn.png"),
        (lambda folder, data: shutil.copytree(data / "images/val", folder / "val"), "no image .* is left"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(surfaces, tmp_path, prepare, message):
    prepare(tmp_path, surfaces)
    with pytest.raises(UserError, match=message):
        with_unlabelled(load_dataset(surfaces), tmp_path)
