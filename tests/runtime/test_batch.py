"""Judging folders, through the command line that `contreg predict` and a bundle share."""

import csv
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.options import ReadOptions
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.runtime.command import bundle_main, predict_files
from contreg_d2.runtime.folders import OutputFolder, list_inputs
from contreg_d2.runtime.prelabels import SUFFIXES
from tests.tiny import read_json


@pytest.fixture(scope="module")
def bundle(quick_bundle):
    return quick_bundle


@pytest.fixture
def job(surfaces, tmp_path):
    return shutil.copytree(surfaces / "images/test", tmp_path / "job")


@pytest.fixture
def judge(bundle):
    def run(source, output, *flags, status=0):
        assert bundle_main(bundle, list(map(str, ["--input", source, "--output", output, *flags]))) == status
        return table(output / "verdicts.csv") if status != 1 else None

    return run


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return {row["image"]: row for row in csv.DictReader(stream)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_image_goes_missing(judge, job, tmp_path, caplog):
    image = Image.open(job / "test_0001.png")
    for name in ("a.pnm", "b.jp2", "cut.jpg"):
        image.save(job / name)
    whole = (job / "cut.jpg").read_bytes()
    (job / "cut.jpg").write_bytes(whole[: len(whole) * 2 // 3] + b"\xff\xd9")
    tifffile.imwrite(job / "pages.tif", np.stack([image, np.zeros_like(image)]))
    (job / "loop.png").symlink_to("loop.png")
    (job / "frame.xyz").touch()
    rows = judge(job, tmp_path / "out", "--threshold", 1, status=3)
    assert {name: row["verdict"] for name, row in rows.items() if not name.startswith("test")} == {
        **dict.fromkeys(["a.pnm", "pages.tif"], "pass"),
        **dict.fromkeys(["b.jp2", "cut.jpg", "loop.png", "pages.tif#2"], "unreadable"),
    }
    assert "too dark" in rows["pages.tif#2"]["error"]
    assert "not judged: 1 .xyz" in caplog.text


def test_flags_change_the_rule_and_pictures_carry_the_verdict(judge, job, tmp_path):
    colours = set()
    for verdict, flags in {
        "fail": ["--threshold", "5e-05"],
        "review": ["--threshold", 1, "--review", 0],
        "pass": ["--threshold", 0, "--min-size", 100],
    }.items():
        assert {row["verdict"] for row in judge(job, tmp_path / "out", *flags).values()} == {verdict}
        colours.add(Image.open(tmp_path / "out/pictures/test_0001.png.jpg").getpixel((256, 511)))
    assert len(colours) == 3
    assert read_json(tmp_path / "out/predictions.json")["info"]["rule"]["min_size"] == 100


def test_a_call_that_is_killed_leaves_no_earlier_verdicts(judge, bundle, job, tmp_path):
    def until_killed(items):
        yield next(iter(items))
        raise KeyboardInterrupt

    output = tmp_path / "out"
    judge(job, output)
    folder, rule = OutputFolder(output), AcceptanceRule(0.5)
    with pytest.raises(KeyboardInterrupt), folder.cleared([]):
        predict_files(Inspector(bundle), list_inputs(job), folder, rule, "all", progress=until_killed)
    assert results(output) == []


def results(folder):
    return [path.name for path in folder.rglob("*") if path.suffix in (".csv", ".json", ".jpg")]


@pytest.mark.parametrize(
    "flags",
    [
        ["--weights", "absent.onnx"],
        ["--weights"],
        ["--input", "absent"],
        ["--input"],
        ["--threshold", "high"],
        ["--min-size", "-1"],
        ["--plugin", "absent"],
        ["--p"],
    ],
)
def test_a_call_that_fails_leaves_no_earlier_verdicts(judge, bundle, job, tmp_path, flags):
    image, output = job / "test_0001.png", tmp_path / "out"
    for call in (
        lambda argv: main(["predict", "--weights", str(bundle), *argv]),
        lambda argv: bundle_main(bundle, argv),
    ):
        judge(image, output)
        with pytest.raises(SystemExit, match=r"[12]"):
            sys.exit(call(["--input", str(image), *flags, f"--out={output}"]))
        assert results(output) == []


def test_asking_for_help_or_judging_a_result_removes_no_picture(judge, bundle, job, tmp_path):
    judge(job, output := tmp_path / "out")
    before = contents(output)
    with pytest.raises(SystemExit, match="0"):
        bundle_main(bundle, ["--output", str(output), "-h"])
    assert contents(output) == before
    for source in (output / "pictures", output / "pictures/test_0001.png.jpg"):
        judge(source, output, status=1)
    assert len(results(output)) == len(contents(output / "pictures")) == 7


def test_a_folder_is_one_calls_until_that_ends_or_is_killed(judge, job, tmp_path, capsys):
    code = """
import sys, pathlib, contreg_d2.runtime.folders as folders
with folders.OutputFolder(pathlib.Path(sys.argv[1])).cleared([]):
    print(flush=True)
    input()
"""
    output, pipe = tmp_path / "out", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code, output], stdin=pipe, stdout=pipe) as first:
        first.stdout.readline()
        judge(job, output, status=1)
        assert "in use" in capsys.readouterr().err and results(output) == []
        first.kill()
    assert len(judge(job, output)) == 7


def test_on_request_the_exit_status_tells_whether_all_passed(judge, job, tmp_path):
    judge(job, tmp_path / "out", "--require-pass", "--threshold", 1)
    judge(job, tmp_path / "out", "--require-pass", "--threshold", 0, status=4)
    judge(job, tmp_path / "out", "--require-pass", "--threshold", 1, "--review", 0, status=4)


def test_hidden_images_and_a_cameras_folder_are_judged_and_a_tools_are_named(judge, job, tmp_path, caplog):
    names = [".a.png", ".camera1/a.png", "camera2/a.png"]
    for name in (*names, "@eaDir/a.png", "._a.png", "camera2/config.yaml", "camera2/metrics.json"):
        (job / name).parent.mkdir(exist_ok=True)
        shutil.copy(job / "test_0001.png", job / name)
    assert [name for name in judge(job, tmp_path / "out") if not name.startswith("test")] == names
    assert "@eaDir" in caplog.text


def test_a_file_of_the_users_at_a_name_that_was_written_before_stays(judge, job, tmp_path):
    judge(job, output := tmp_path / "out")
    mine = [output / "pictures/test_0001.png.jpg", output / "predictions.json"]
    for path in mine:
        path.write_text("mine")
    judge(job, output, status=1)
    assert sorted(results(output)) == ["predictions.json", "test_0001.png.jpg"]
    assert mine[1].read_text() == "mine"
    mine[1].unlink()
    judge(job, output)
    assert mine[0].read_text() == "mine" and (output / "pictures/test_0001.png.2.jpg").exists()


def test_edited_verdicts_are_kept_but_not_as_the_next_calls(judge, job, tmp_path):
    judge(job, output := tmp_path / "out")
    edited = (output / "verdicts.csv").read_bytes() + b"checked by eye\n"
    (output / "verdicts.csv").write_bytes(edited)
    judge(tmp_path / "absent", output, status=1)
    assert contents(output)[output / "earlier_verdicts.csv"] == edited
    assert results(output) == ["earlier_verdicts.csv"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_results_without_digests_are_told_from_later_files_by_their_age(judge, job, tmp_path, has_manifest):
    judge(job, output := tmp_path / "out")
    manifest, mine = output / ".contreg_output", output / "pictures/test_0001.png.jpg"
    manifest.write_text("".join(line.split()[0] + "\n" for line in manifest.read_text().splitlines()))
    if not has_manifest:
        manifest.unlink()
    os.utime(mine, (0, mine.stat().st_mtime + 3600))
    judge(job, output, "--pictures", "none")
    assert list(output.glob("pictures/*")) == [mine]


def test_earlier_results_are_replaced_and_never_judged(judge, job):
    judge(job, job / "monday")
    judge(job, job / "tuesday")
    (job / "test_0000.png").unlink()
    assert len(judge(job, job / "tuesday")) == len(list(job.glob("tuesday/pictures/*"))) == 6


def test_nothing_of_the_users_is_skipped_or_touched(judge, job):
    (job / "pictures").mkdir()
    Image.open(job / "test_0001.png").save(job / "pictures/test_0001.png.jpg", quality=95)
    before = contents(job)
    for _ in range(2):
        assert len(judge(job, job)) == len(before)
        assert before.items() <= contents(job).items()


def test_a_table_of_the_users_is_not_overwritten(judge, job, capsys):
    (job / "verdicts.csv").write_text("part,inspector\n")
    judge(job, job, status=1)
    assert "not from an earlier prediction" in capsys.readouterr().err
    assert (job / "verdicts.csv").read_text() == "part,inspector\n"


@pytest.mark.parametrize("kind", SUFFIXES)
def test_labels_read_back_as_the_defects_once_they_are_moved_to_their_images(judge, bundle, job, kind):
    judge(job, job, "--labels", kind, "--threshold", 0.02, "--pictures", "none")
    labels = sorted(job.glob("model_labelled/*"))
    assert kind == "yolo" or all(b"model-labelled" in path.read_bytes() for path in labels)
    for path in labels:
        path.rename(job / path.name)
    dataset, inspector = load_dataset(job, options=ReadOptions(accept_prelabels=True)), Inspector(bundle)
    records = [record for split in dataset.splits.values() for record in split]
    assert len(records) == 7 < sum(len(record.boxes) for record in records)
    for record in records:
        defects = inspector.judge(record.path, 0.02).defects
        assert [dataset.categories[label].name for label in record.classes] == defects.names
        np.testing.assert_allclose(record.boxes, defects.boxes, atol=1 if kind == "voc" else 0.01)


def test_no_label_is_overwritten_and_the_unlabelled_are_ranked(judge, job, tmp_path):
    images = job.rename(tmp_path / "images")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/test_0000.txt").touch()
    (images / "test_0001.xml").touch()
    output = tmp_path / "out"
    judge(images, output, "--labels", "yolo")
    (output / "model_labelled/test_0002.txt").write_text("corrected")
    judge(images, output, "--labels", "yolo")
    assert (output / "model_labelled/test_0002.txt").read_text() == "corrected"
    ranked = table(output / "to_label.csv")
    assert sorted(ranked) == [f"{path.stem}.png" for path in sorted(output.glob("model_labelled/test*"))]
    doubts = [float(row["doubt"]) for row in ranked.values()]
    assert len(doubts) == 5 and doubts == sorted(doubts, reverse=True) and doubts[0] > doubts[-1]
