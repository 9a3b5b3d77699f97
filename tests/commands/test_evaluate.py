import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.engine import evaluate
from contreg_d2.errors import UserError
from contreg_d2.inference.export import export
from contreg_d2.report import pages
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.scoring.labelled import config_for, load_splits
from tests.tiny import contents, read_json, tiny_run


@pytest.fixture
def weights(finished_run):
    return finished_run / "model_best.pth"


def contreg(*arguments):
    return main([*map(str, arguments)])


def rows(path):
    with path.open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def with_rule(weights, path, rule):
    save_checkpoint(replace(load_checkpoint(weights), rule=rule), path)
    return path


def renamed(surfaces, folder, names):
    shutil.copytree(surfaces, folder)
    for path in folder.glob("annotations/*.json"):
        content = read_json(path)
        content["categories"] = [c | {"name": names.get(c["name"], c["name"])} for c in content["categories"]]
        path.write_text(json.dumps(content))
    return folder


def test_a_model_scores_as_in_its_run_and_its_page_shows_pictures(finished_run, weights, surfaces, tmp_path):
    moved = shutil.copytree(surfaces, tmp_path / "moved")
    assert contreg("evaluate", "--weights", weights, "--data", moved, "--output", tmp_path / "out") == 0
    # On some processors a score's last bit differs between the two.
    text = (finished_run / "results.json").read_text(encoding="utf-8")
    expected = json.loads(text, parse_float=lambda number: pytest.approx(float(number), rel=1e-6))
    assert read_json(tmp_path / "out/results.json") == expected
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Escape rate on test" in page and "data:image/jpeg" in page


def test_a_new_folder_is_scored_whole_with_the_verdicts_that_predict_gives(weights, surfaces, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(surfaces / "images/test", data / "images/test")
    shutil.copy(surfaces / "annotations/instances_test.json", data / "labels.json")
    records = load_dataset(surfaces).splits["test"]
    blank = next(record for record in records if len(record.boxes))
    Image.new("L", (64, 64)).save(data / blank.name)
    assert contreg("evaluate", "--weights", weights, "--data", data, "--output", tmp_path / "scored") == 0
    assert contreg("predict", "--weights", weights, "--input", data, "--output", tmp_path / "found") == 3

    verdicts = {row["image"]: row["verdict"] for row in rows(tmp_path / "found/verdicts.csv")}
    assert verdicts == {row["image"]: row["verdict"] for row in rows(tmp_path / "scored/test/verdicts.csv")}
    assert verdicts[blank.name] == "unreadable" and len(verdicts) == 7
    [parts] = (split["parts"] for split in read_json(tmp_path / "scored/results.json").values())
    bad, good = ([verdicts[r.name] for r in records if bool(len(r.boxes)) == kind] for kind in (True, False))
    assert parts["escape_rate"] == pytest.approx(100 * bad.count("pass") / (len(bad) - 1))
    assert parts["reject_rate"] == pytest.approx(100 * good.count("fail") / len(good))


def test_new_images_under_the_old_names_are_all_scored(weights, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "run").mkdir()
    names = [f"{number}.png" for number in range(12)]

    def shoot(seed):
        rng = np.random.default_rng(seed)
        for name in names:
            Image.fromarray(rng.integers(256, size=(64, 64), dtype=np.uint8)).save(tmp_path / "data" / name)
            (tmp_path / "data" / name).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")

    def tested():
        cfg = config_for(stored, tmp_path / "data", [])
        return len(load_splits(cfg, stored, tmp_path / "run/model_best.pth").splits["test"])

    shoot(0)
    stored, dataset = load_checkpoint(weights).cfg, load_dataset(tmp_path / "data")
    RunFolder(tmp_path / "run").begin(stored, dataset, fingerprint(dataset))
    assert tested() == len(dataset.splits["test"]) < 12
    shoot(1)
    assert tested() == 12


def test_good_parts_that_the_model_never_saw_all_count(finished_run, weights, tmp_path):
    (tmp_path / "good").mkdir()
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(128, 8, (64, 64))
        Image.fromarray(noise.astype(np.uint8)).save(tmp_path / f"good/{seed}.png")
    before = read_json(finished_run / "results.json")
    after = evaluate(weights, tmp_path / "out", ["DATASETS.GOOD", tmp_path / "good"])
    assert (
        sum(after[s]["parts"]["good"]["images"] - before[s]["parts"]["good"]["images"] for s in after) == 10
    )
    assert after["test"]["AP"] == before["test"]["AP"]


def test_two_models_get_a_paired_difference_and_onnx_scores_as_its_checkpoint(quick_weights, tmp_path):
    pytest.importorskip("onnxruntime")
    export(with_rule(quick_weights, tmp_path / "lax.pth", AcceptanceRule(1)), tmp_path / "lax.onnx")
    output = tmp_path / "out"
    assert contreg("evaluate", "--weights", quick_weights, "--output", output) == 0
    assert (
        contreg(
            "evaluate",
            "--weights",
            quick_weights,
            tmp_path / "lax.onnx",
            "--split",
            "all",
            "--output",
            output,
        )
        == 0
    )
    difference, first = (
        read_json(output / "difference.json")["test"],
        read_json(output / "A/results.json")["test"],
    )
    assert difference["AP50"]["a"] == pytest.approx(first["AP50"])
    assert difference["AP50"]["interval"] == pytest.approx([0, 0], abs=0.1)
    escapes = difference["escape_rate"]
    assert (escapes["a"], escapes["b"]) == pytest.approx((first["parts"]["escape_rate"], 100))
    assert 0 < escapes["interval"][0] < escapes["difference"] <= escapes["interval"][1]
    assert "so its scores run high" in (output / "report.html").read_text(encoding="utf-8")
    assert not (output / "results.json").exists()


def test_every_changed_verdict_is_listed_with_its_picture(quick_weights, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(pages, "_PICTURES_IN_PAGE", 2)
    strict = with_rule(quick_weights, tmp_path / "strict.pth", AcceptanceRule(1, review_threshold=0))
    lax, output = with_rule(quick_weights, tmp_path / "lax.pth", AcceptanceRule(1)), tmp_path / "out"
    assert contreg("evaluate", "--weights", strict, lax, "--output", output) == 0
    listed, page = rows(output / "changes.csv"), (output / "report.html").read_text(encoding="utf-8")
    first = [row for split in ("val", "test") for row in rows(output / f"A/{split}/verdicts.csv")]
    expected = [(row["image"], row["truth"]) for row in sorted(first, key=lambda row: row["truth"])]
    assert [(row["image"], row["truth"]) for row in listed] == expected
    assert {(row["truth"], row["verdict_a"], row["verdict_b"], row["change"]) for row in listed} == {
        ("defective", "review", "pass", "defective, now passes"),
        ("good", "review", "pass", "good, now passes"),
    }
    assert all(row["image"] in page and Image.open(output / row["picture"]).width > 600 for row in listed)
    assert [f'src="{row["picture"]}"' in page for row in listed[:3]] == [False, False, True]
    assert f"only B passes: {listed[0]['image']}, " in capsys.readouterr().out

    assert contreg("evaluate", "--weights", lax, lax, "--output", output) == 0
    assert rows(output / "changes.csv") == [] and not (output / "changes").exists()


def test_the_gate_sets_the_exit_status(quick_weights, tmp_path, capsys):
    def status(*models, split="all"):
        return contreg(
            "evaluate", "--weights", *models, "--split", split, "--output", tmp_path / "o", "--gate"
        )

    strict = with_rule(quick_weights, tmp_path / "strict.pth", AcceptanceRule(1, review_threshold=0))
    lax = with_rule(quick_weights, tmp_path / "lax.pth", AcceptanceRule(1))
    save_checkpoint(replace(load_checkpoint(quick_weights), rule=None, threshold=None), tmp_path / "mute.pth")
    for models, split, expected, reason in [
        ((lax, lax), "all", 0, "B is no worse than A."),
        ((strict, lax), "all", 4, "defective images that A stops."),
        ((lax, strict), "all", 4, "B passes none."),
        ((lax, tmp_path / "mute.pth"), "all", 4, "B gives no verdicts"),
        ((lax, lax), "train", 4, "no readable defective image that B did not train on"),
    ]:
        assert status(*models, split=split) == expected and reason in capsys.readouterr().out
        assert read_json(tmp_path / "o/difference.json")["gate"]["no_worse"] == (expected == 0)
    assert status(lax) == 1 and not (tmp_path / "o/difference.json").exists()


@pytest.mark.parametrize("name", ["test/verdicts.csv", "train/ground_truth.json", "B/results.json"])
def test_a_users_file_survives_beside_earlier_scores_which_do_not(quick_weights, tmp_path, capsys, name):
    assert contreg("evaluate", "--weights", quick_weights, "--output", tmp_path) == 0
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert contreg("evaluate", "--weights", quick_weights, quick_weights, "--output", tmp_path) == 1
    assert f"would overwrite your {name}" in capsys.readouterr().err
    assert [own for path, own in contents(tmp_path).items() if own and ".contreg" not in path.parts] == [
        b"mine"
    ]


def test_no_scores_stay_after_a_call_that_fails(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    again = ["train", "--config-file", run / "config.yaml", "--eval-only", "OUTPUT_DIR", run, "MODEL.WEIGHTS"]
    for command in (["evaluate", "--output", run, "--weights"], again):
        assert contreg(*command, run / "model_best.pth") == 0 and (run / "eval/results.json").exists()
        assert contreg(*command, run / "absent.pth") == 1
        assert [path.name for path in (run / "eval").iterdir()] == [".contreg"]


def test_scores_without_a_record_are_kept_aside(quick_weights, tmp_path):
    assert contreg("evaluate", "--weights", quick_weights, quick_weights, "--output", tmp_path) == 0
    shutil.rmtree(tmp_path / ".contreg")
    before = (tmp_path / "B/test/verdicts.csv").read_bytes()
    assert contreg("evaluate", "--weights", quick_weights, "--output", tmp_path) == 0
    assert (tmp_path / "kept/B/test/verdicts.csv").read_bytes() == before and not (tmp_path / "B").exists()


def test_other_data_is_scored_at_the_stored_rule_too_and_on_the_shared_classes(
    finished_run, weights, surfaces, tmp_path
):
    data, before = (
        renamed(surfaces, tmp_path / "data", {"pit": "dent"}),
        read_json(finished_run / "results.json"),
    )
    model = with_rule(weights, tmp_path / "lax.pth", AcceptanceRule(1))
    after = evaluate(model, tmp_path / "out", ["DATASETS.PATH", data])["test"]
    shared = [before["test"]["per_class"][name]["AP"] for name in ("scratch", "stain")]
    assert after["AP"] == pytest.approx(np.mean(shared))
    assert after["stored_rule"]["recall"] == 0 < after["recall"]
    assert after["parts"]["defective"]["images"] == before["test"]["parts"]["defective"]["images"]
    assert after["parts"]["per_class"]["dent"]["escapes"] > 0

    other = renamed(surfaces, tmp_path / "other", {"pit": "a", "scratch": "b", "stain": "c"})
    with pytest.raises(UserError, match="trained on scratch, pit, stain; the data has b, a, c"):
        evaluate(weights, tmp_path / "out", ["DATASETS.PATH", other])


def test_a_wrong_class_heads_the_suspect_labels(weights, surfaces, tmp_path):
    data = renamed(surfaces, tmp_path / "data", {"stain": "scratch", "scratch": "stain"})
    for folder, output in ((surfaces, tmp_path / "clean"), (data, tmp_path / "o")):
        flags = ["--weights", weights, "--data", folder, "--split", "train", "--output", output]
        assert contreg("evaluate", *flags) == 0

    def places(output):
        listed = rows(tmp_path / output / "suspect_labels.csv")
        return {(row["image"], row["x0"], row["y0"]): row for row in listed}

    own_mistakes = places("clean")  # the tiny model makes a few
    new = [row for place, row in places("o").items() if place not in own_mistakes]
    # A detection that no longer matches its own label may also dispute a pit that it overlaps.
    first = [row for row in new if row["labelled"] != "pit"][:4]
    assert [(row["split"], row["problem"]) for row in first] == [("train", "wrong class")] * 4
    assert all({row["labelled"], row["detected"]} == {"scratch", "stain"} for row in first)
    listed = {row["problem"] for row in rows(tmp_path / "o/suspect_labels.csv")}
    assert {shown["finding"] for shown in read_json(tmp_path / "o/examples.json")["suspects"]} == listed


@pytest.mark.parametrize("inside", ["", "images", "scores"])
def test_no_output_goes_among_the_data(weights, surfaces, tmp_path, capsys, inside):
    data = shutil.copytree(surfaces, tmp_path / "data")
    before = sorted(data.rglob("*"))
    assert contreg("evaluate", "--weights", weights, "--data", data, "--output", data / inside) == 1
    assert "among the data" in capsys.readouterr().err
    with pytest.raises(UserError, match="among the data"):
        evaluate(weights, data / inside, ["DATASETS.PATH", data])
    assert sorted(data.rglob("*")) == before


def test_a_users_own_file_and_a_rule_that_would_be_ignored_are_refused(weights, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="would overwrite your"):
        evaluate(weights, tmp_path)
    with pytest.raises(UserError, match="contreg calibrate"):
        evaluate(weights, tmp_path / "out", ["TEST.RULE.MIN_SIZE", 5])


def test_training_stores_the_rule_of_its_config(surfaces, weights, tmp_path):
    keys = {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 1, "TEST.RULE.CLASS_THRESHOLDS": "[[pit, 0.4]]"}
    results = tiny_run(
        surfaces, tmp_path / "run", keys | {"TEST.RULE.ESCAPE_RATE": 0.5, "TEST.RULE.REVIEW": True}
    )
    for name in ("model_best.pth", "model_final.pth"):
        rule = load_checkpoint(tmp_path / "run" / name).rule
        assert rule.class_thresholds == {"pit": 0.4} and rule.review_threshold and "optimistic" in rule.basis
        assert results["val"]["parts"]["rule"] == rule.to_json()
    for change, message in [
        ({"TEST.RULE.ESCAPE_RATE": 0.05}, "takes 59"),
        ({"TEST.RULE.ESCAPE_RATE": 5}, "a share, such as 0.05"),
        ({"TEST.RULE.CLASS_THRESHOLDS": "[[pitt, 0.4]]"}, "names pitt"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny_run(surfaces, tmp_path / "refused", keys | change)


def test_a_model_without_a_hit_on_val_gets_no_threshold_and_no_rates(surfaces, tmp_path):
    data = shutil.copytree(surfaces, tmp_path / "data")
    labels = read_json(data / "annotations/instances_val.json")
    labels["annotations"] = [labels["annotations"][0] | {"bbox": [63, 63, 1, 1], "segmentation": []}]
    (data / "annotations/instances_val.json").write_text(json.dumps(labels))
    parts = tiny_run(data, tmp_path / "run", {"SOLVER.MAX_ITER": 1})["test"]["parts"]
    assert load_checkpoint(tmp_path / "run/model_best.pth").default_rule is None
    assert parts["escape_rate"] is parts["reject_rate"] is None
    assert (
        contreg("evaluate", "--weights", tmp_path / "run/model_best.pth", "--output", tmp_path / "run") == 0
    )
    assert "gives no verdicts" in (tmp_path / "run/eval/report.html").read_text(encoding="utf-8")
