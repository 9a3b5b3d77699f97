"""From a folder to a bundle's verdicts, with and without a detector."""

import csv
import shutil
from pathlib import Path

import onnx
import pytest
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.errors import UserError
from contreg_d2.inference import Predictor
from contreg_d2.inference.export import export
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runtime import AcceptanceRule, Inspector
from tests.surface.small import fit, part, surface_keys, write_parts
from tests.tiny import pairs, read_json, start_command, tiny_run


def run(*arguments):
    return main([*map(str, arguments)])


@pytest.fixture(scope="module")
def good_run(dinov2, tmp_path_factory):
    root = tmp_path_factory.mktemp("good")
    write_parts(root / "data", 24, 0)
    fit(root / "data", root / "run", dinov2)
    return root / "run"


@pytest.fixture(scope="module")
def joined_run(surfaces, dinov2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    changes = {
        "SOLVER.MAX_ITER": 100,
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.EMA_DECAY": 0.8,
        "TEST.EVAL_PERIOD": 100,
    }
    changes |= {"MODEL.CONTINUITY.METHOD": "none", "MODEL.DENSE.FLIP_AVERAGING": "off"}
    tiny_run(surfaces, folder, changes | surface_keys(dinov2))
    return folder


def test_good_images_alone_give_a_verdict_and_an_unknown_escape_rate(good_run):
    parts = read_json(good_run / "results.json")["val"]["parts"]
    assert parts["escape_rate"] is None and parts["stopped_rate"] == 0
    predictor = Predictor(good_run / "model_best.pth")
    verdict = predictor.judge(part(99, (42, 14)))
    assert verdict.outcome == "fail" and verdict.defects.names == ["unknown"] and not predictor.rule.claims
    x0, y0, x1, y1 = verdict.defects.boxes[0]
    assert 28 <= x0 < 51 < x1 <= 70 and 0 <= y0 < 23 < y1 <= 42
    assert sum(predictor.judge(part(seed)).passed for seed in range(100, 120)) >= 12


def test_no_rule_makes_a_model_without_a_detector_pass_everything(good_run):
    predictor = Predictor(good_run / "model_best.pth")
    with pytest.raises(UserError, match="would pass every part"):
        predictor.rule = AcceptanceRule(0.5)
    with pytest.raises(UserError, match="a threshold is for a detector"):
        predictor.judge(part(0), threshold=0.5)


def test_visualize_says_where_to_see_a_model_without_a_detector(good_run, tmp_path, capsys):
    assert run("visualize", "--weights", good_run / "model_best.pth", "--output", tmp_path) == 1
    assert "`contreg predict` draws its heat maps" in capsys.readouterr().err


def test_sorted_folders_give_an_escape_rate_that_evaluate_repeats(sorted_run, tmp_path):
    parts = read_json(sorted_run / "results.json")["test"]["parts"]
    assert parts["auroc"] == 100 and parts["escape_rate"] == 0 and parts["stopped_rate"] <= 25
    assert run("evaluate", "--weights", sorted_run / "model_best.pth", "--output", tmp_path) == 0
    assert read_json(tmp_path / "results.json")["test"]["parts"] == parts


def test_one_surface_model_never_overwrites_another(good_run, sorted_run, tmp_path):
    for name in ("model.pth", "model.onnx"):
        for _ in range(2):
            export(good_run / "model_best.pth", tmp_path / name)
        with pytest.raises(UserError, match="would be lost"):
            export(sorted_run / "model_best.pth", tmp_path / name)


@pytest.mark.parametrize("name", ["sorted_run", "joined_run"])
def test_a_bundle_gives_the_verdicts_of_its_checkpoint(name, request, tmp_path):
    weights = request.getfixturevalue(name) / "model_best.pth"
    assert run("export", "--weights", weights, "--bundle", tmp_path) == 0
    predictor, inspector = Predictor(weights), Inspector(tmp_path)
    assert inspector.rule == predictor.rule and inspector.rule.joined
    data = load_checkpoint(weights).cfg.DATASETS.PATH
    for path in sorted(Path(data).glob("**/test/**/*.png")):
        ours, theirs = predictor.judge(path), inspector.judge(path)
        assert (ours.outcome, ours.regions.names) == (theirs.outcome, theirs.regions.names)
        assert ours.suspicion == pytest.approx(theirs.suspicion, rel=1e-3, abs=1e-3)


def test_a_file_whose_surface_model_is_damaged_or_gone_is_refused(sorted_run, tmp_path):
    export(sorted_run / "model_best.pth", tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    texts = {entry.key: entry.value for entry in model.metadata_props}
    graph = texts["surface_graph"]
    spoilt = texts | {"surface_graph": graph[:9000] + graph[9000:9100].swapcase() + graph[9100:]}
    for changed in (spoilt, {key: text for key, text in texts.items() if not key.startswith("surface")}):
        onnx.helper.set_model_props(model, changed)
        onnx.save(model, tmp_path / "model.onnx")
        with pytest.raises(UserError, match="damaged"):
            Inspector(tmp_path / "model.onnx")


def test_a_kind_that_the_detector_never_saw_is_stopped_shown_and_listed(joined_run, surfaces, tmp_path):
    verdicts = csv.DictReader((joined_run / "val/verdicts.csv").read_text("utf-8-sig").splitlines())
    truth = read_json(joined_run / "val/ground_truth.json")
    assert all(row["verdict"] != "pass" for row in verdicts if row["truth"] == "defective")
    checkpoint = load_checkpoint(joined_run / "model_best.pth")
    for name, tensor in checkpoint.detector.items():
        if name.endswith("bias") and tensor.shape == (len(checkpoint.categories),):
            tensor.fill_(-1000)  # so that the detector finds nothing, even by chance
    save_checkpoint(checkpoint, tmp_path / "blind.pth")
    (tmp_path / "in").mkdir()
    for image in truth["images"]:
        shutil.copy(surfaces / image["file_name"], tmp_path / "in")
    odd = Image.open(surfaces / truth["images"][0]["file_name"]).convert("RGB")
    odd.paste((0, 255, 0), (0, 0, 26, 26))
    odd.save(tmp_path / "in/odd.png")
    flags = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--labels", "yolo", "--no-frame-check"]
    assert run("predict", "--weights", tmp_path / "blind.pth", *flags) == 0
    content = read_json(tmp_path / "out/predictions.json")
    [number] = [image["id"] for image in content["images"] if image["file_name"] == "odd.png"]
    unknown = content["categories"][-1]
    places = [
        a["bbox"]
        for a in content["annotations"]
        if (a["image_id"], a["category_id"]) == (number, unknown["id"])
    ]
    assert unknown["name"] == "unknown" and [0, 0] in [place[:2] for place in places]
    doubts = dict(csv.reader((tmp_path / "out/to_label.csv").read_text("utf-8-sig").splitlines()))
    assert float(doubts["odd.png"]) > float(doubts[Path(truth["images"][0]["file_name"]).name]) + 0.5
    picture = Image.open(tmp_path / "out/pictures/odd.png.jpg")
    assert picture.getpixel((90, 110))[0] > 40


def test_new_good_parts_stop_being_stopped(good_run, tmp_path):
    weights, look = good_run / "model_best.pth", {"tint": (0, -25, -50)}
    write_parts(tmp_path / "new", 26, 5, **look)
    keys = {"MODEL.SURFACE.ENABLED": True, "DATASETS.GOOD": tmp_path / "new"}
    assert run("calibrate", "--weights", weights, "--output", tmp_path / "more.pth", *pairs(keys)) == 0
    before, after = (Predictor(path, check_frames=False) for path in (weights, tmp_path / "more.pth"))
    passes = [
        sum(own.judge(part(seed, **look)).passed for seed in range(100, 120)) for own in (before, after)
    ]
    assert passes[0] == 0 and passes[1] >= 12
    assert not after.judge(part(99, (42, 14), **look)).passed
    assert Predictor(tmp_path / "more.pth").judge(part(100, **look)).outcome != "unreadable"


def test_calibrate_removes_and_adds_a_surface_model_and_keeps_the_detector(joined_run, tmp_path):
    folder = shutil.copytree(joined_run, tmp_path / "run")
    first = load_checkpoint(folder / "model_best.pth")
    for source, name, enabled in (("model_best", "bare", False), ("bare", "again", True)):
        files = ["--weights", folder / f"{source}.pth", "--output", folder / f"{name}.pth"]
        assert run("calibrate", *files, "MODEL.SURFACE.ENABLED", enabled) == 0
    bare, again = (load_checkpoint(folder / f"{name}.pth") for name in ("bare", "again"))
    assert not bare.surface and not bare.rule.joined and bare.rule.review_threshold is not None
    assert again.rule.review_suspicion == pytest.approx(first.rule.review_suspicion, rel=1e-3)


@pytest.mark.parametrize("review", [False, True])
def test_a_bound_on_the_escape_rate_is_set_on_the_joined_score(sorted_run, tmp_path, review):
    keys = {"TEST.RULE.ESCAPE_RATE": 0.35, "TEST.RULE.REVIEW": review, "TEST.RULE.SURFACE_STOPS": 0}
    files = ["--weights", sorted_run / "model_best.pth", "--output", tmp_path / "line.pth"]
    assert run("calibrate", *files, *pairs(keys)) == 0
    predictor = Predictor(tmp_path / "line.pth")
    assert "at most 35 % with 95 % confidence" in predictor.rule.basis
    assert {predictor.judge(path).outcome for path in sorted_run.parent.glob("data/test/NG/*")} == {"fail"}


@pytest.mark.parametrize(
    ("config", "enabled"),
    [
        *((f"{name}_baseline.yaml", True) for name in ("dense/r18", "dense/r50", "fast_detr/r18")),
        *((f"{name}.yaml", False) for name in ("quick/mc", "detr/r50_paper_mc", "yolov8/m_baseline")),
    ],
)
def test_the_recipes_have_it_and_the_papers_configs_do_not(config, enabled):
    assert load_config(config).MODEL.SURFACE.ENABLED is enabled


def test_the_report_shows_heat_where_a_good_part_is_stopped(sorted_run, tmp_path):
    weights = shutil.copytree(sorted_run, tmp_path / "run") / "model_best.pth"
    strict = weights.with_name("strict.pth")
    assert run("calibrate", "--weights", weights, "--output", strict, "TEST.RULE.SURFACE_STOPS", 0.3) == 0
    assert run("evaluate", "--weights", strict, "--output", tmp_path / "scores") == 0
    assert 20 <= read_json(tmp_path / "scores/results.json")["val"]["parts"]["stopped_rate"] <= 30
    alarms = read_json(tmp_path / "scores/examples.json")["false_alarms"]
    assert alarms and all(max(map(max, alarm["heat"])) >= 0.5 for alarm in alarms)
    assert "surface model stops a good part" in (tmp_path / "scores/report.html").read_text()


def test_two_processes_fit_the_surface_model_of_one(sorted_run, tmp_path):
    config = sorted_run / "config.yaml"
    process = start_command("train", "--config-file", config, "--num-gpus", 2, "OUTPUT_DIR", tmp_path)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    one, two = (load_checkpoint(folder / "model_best.pth").rule for folder in (sorted_run, tmp_path))
    assert two.passes_below == pytest.approx(one.passes_below, rel=1e-3)
    assert (tmp_path / "test/verdicts.csv").read_text().count("fail") >= 8
