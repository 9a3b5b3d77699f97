"""What the manual's snippets print and write. Each page that has any needs a test of its name here."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from contreg_d2.inference import Predictor
from contreg_d2.runs.checkpoint import load_checkpoint
from tests.docs import snippets
from tests.tiny import logged, read_json

DOCS = Path(__file__).parents[2] / "docs"
OUTPUT = Path("output")
RUN = OUTPUT / "demo/diff"
IMAGE = OUTPUT / "demo/data/images/test/test_0001.png"


@pytest.fixture
def run_page(surfaces, finished_run, tmp_path, monkeypatch, capfd):
    """Runs a page beside a small stand-in for what `make demo` leaves, and gives what each block printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(surfaces, OUTPUT / "demo/data")
    shutil.copytree(finished_run, RUN)
    config = RUN / "config.yaml"
    config.write_text(config.read_text().replace(str(finished_run), str(RUN)))

    def run(name):
        page = DOCS / f"{name}.md"
        capfd.readouterr()
        if any("@register" in code for _, code in snippets.blocks(page)):  # which would last for good
            subprocess.run([sys.executable, "-P", snippets.__file__, page], check=True)
        else:
            snippets.run_page(page)
        return capfd.readouterr().out.split(snippets.END_OF_BLOCK)[:-1]

    return run


def assert_has_the_listed_files(folder, name):
    table = re.search(r"^\| File \|.*?\n\n", (DOCS / f"{name}.md").read_text(encoding="utf-8"), re.M | re.S)
    files = re.findall(r"`(.*?)`", "".join(re.findall(r"^\|(.*?)\|", table[0], re.M)))
    assert files and [file for file in files if not (folder / file).exists()] == []


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def verdicts(folder):
    return {Path(row["image"]).name: row["verdict"] for row in rows(folder / "verdicts.csv")}


def test_every_page_with_snippets_is_tested():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md")]
    assert [
        page.name for page in pages if snippets.blocks(page) and f"test_{page.stem}" not in globals()
    ] == []


def test_data(run_page):
    [printed] = run_page("data")
    written = read_json(OUTPUT / "all.json")
    originals = [read_json(path) for path in OUTPUT.glob("demo/data/annotations/*.json")]
    for key in ("images", "annotations"):
        assert len(written[key]) == sum(len(original[key]) for original in originals) > 0
    assert all(category["name"] in printed for category in written["categories"])
    assert "INPUT.SIZE" in printed
    assert Image.open(OUTPUT / "sheet.png").width > Image.open(IMAGE).width


def test_formats(run_page):
    assert json.loads(run_page("formats")[-1]) == [[16, 16, 24, 24]]


def test_training(run_page):
    printed, _ = run_page("training")
    assert_has_the_listed_files(OUTPUT / "first", "training")
    assert f"{read_json(OUTPUT / 'first/results.json')['test']['AP50']:.1f}" in printed
    before, tuned = (read_json(run / "results.json")["val"]["AP50"] for run in (RUN, OUTPUT / "tuned"))
    assert tuned > before / 2 > 0  # five steps from random weights would find nothing


def test_evaluation(run_page):
    scored, *_ = run_page("evaluation")
    trained = read_json(RUN / "results.json")["test"]
    assert_has_the_listed_files(OUTPUT / "scored", "evaluation")
    assert verdicts(OUTPUT / "scored/test") == verdicts(RUN / "test")
    assert f"{trained['AP50']:.1f}" in scored

    rule = load_checkpoint(OUTPUT / "strict.pth").rule
    assert (rule.class_thresholds, rule.min_size) == ({"scratch": 0.1}, 4)

    again = read_json(RUN / "eval/results.json")["test"]
    assert again["AP50"] == pytest.approx(trained["AP50"])
    assert again["operating_point"]["target_recall"] == 0.8

    compared = OUTPUT / "compared"
    a, b = (verdicts(compared / model / "val") | verdicts(compared / model / "test") for model in "AB")
    assert a == verdicts(RUN / "val") | verdicts(RUN / "test")
    changed = {Path(row["image"]).name for row in rows(compared / "changes.csv")}
    assert changed == {name for name in a if a[name] != b[name]}
    assert "gate" in read_json(compared / "difference.json")

    assert len(list(OUTPUT.glob("seen/*.png"))) == 2


def test_deployment(run_page):
    *_, judged, _ = run_page("deployment")
    measured = verdicts(RUN / "test")
    assert_has_the_listed_files(OUTPUT / "found", "deployment")
    assert verdicts(OUTPUT / "found") == verdicts(OUTPUT / "on_line") == measured
    verdict = Predictor(OUTPUT / "model.onnx").judge(IMAGE)
    assert judged.splitlines()[-1] == f"{measured[IMAGE.name]} {verdict.passed} {verdict.defects.names}"

    shapes = {path.stem: len(read_json(path)["shapes"]) for path in OUTPUT.glob("next/model_labelled/*.json")}
    assert shapes == {
        Path(row["image"]).stem: int(row["defects"]) for row in rows(OUTPUT / "found/verdicts.csv")
    }
    assert len(rows(OUTPUT / "next/to_label.csv")) == len(measured)


def test_method(run_page):
    [printed] = run_page("method")
    assert 0 < float(printed) < 10


def test_studies(run_page):
    [printed] = run_page("studies")
    assert len(set(re.findall(r"(baseline|mc|diff)/seed([0-4])", printed))) == 15
    assert list(OUTPUT.glob("studies/**/*.pth")) == []


def test_extending(run_page):
    *_, trained, _, predicted = run_page("extending")
    assert len(re.findall(r"^\d+\.\d+$", trained, re.M)) == 2  # the hook's line for each step
    assert any(line.get("loss_continuity_mirror", 0) > 0 for line in logged(OUTPUT / "mine"))
    assert any("embedding_scale/lateral" in line for line in logged(OUTPUT / "mine"))
    own = Predictor(RUN / "model_best.pth").observe(IMAGE).found.scores
    assert json.loads(predicted.splitlines()[-1])[:5] == pytest.approx(own[:5], abs=1e-4)


def test_api(run_page):
    [printed] = run_page("api")
    *_, scores, outcome = printed.splitlines()
    trained = read_json(RUN / "results.json")["test"]
    assert [*map(float, scores.split())] == pytest.approx([trained["AP50"], trained["parts"]["escape_rate"]])
    assert outcome == verdicts(RUN / "test")[IMAGE.name]
