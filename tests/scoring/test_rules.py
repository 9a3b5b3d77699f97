"""The rule that a run stores, `contreg calibrate`, and how long a rule's claim lives."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.data.records import to_coco
from contreg_d2.engine import evaluate
from contreg_d2.inference import Predictor
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.schema.values import with_values
from tests.tiny import StopAt, read_json, tiny_run

HALF = ("TEST.RULE.ESCAPE_RATE", 0.5)
CAPABLE = {"SOLVER.MAX_ITER": 100, "SOLVER.BASE_LR": 0.01, "SOLVER.EMA_DECAY": 0.8, "TEST.EVAL_PERIOD": 100}


@pytest.fixture(scope="module")
def finished_run(surfaces, tmp_path_factory):
    """In place of the shared one, which is too short to earn a pass."""
    folder = tmp_path_factory.mktemp("capable")
    tiny_run(surfaces, folder, CAPABLE)
    return folder


@pytest.fixture
def weights(finished_run):
    return finished_run / "model_best.pth"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    root = tmp_path_factory.mktemp("fresh")
    write_surface_dataset(root, counts=(0, 0, 8), size=64, seed=11)
    return [each for records in load_dataset(root).splits.values() for each in records if len(each.boxes)]


def calibrate(weights, output, *arguments):
    return main([*map(str, ["calibrate", "--weights", weights, "--output", output, *arguments])])


def shoot(records, folder, shots=1, suffix="png"):
    """Other exposures of the records' images, with a label each, under new names."""
    folder.mkdir(exist_ok=True)
    (folder / "classes.txt").write_text("scratch\npit\nstain")
    for number, record in enumerate(records):
        for shot in range(shots):
            path = folder / f"{len(list(folder.iterdir()))}_{number}.{suffix}"
            pixels = np.asarray(Image.open(record.path)) * (1 - 0.02 * shot)
            Image.fromarray(pixels.astype(np.uint8)).save(path, quality=90)
            path.with_suffix(".txt").write_text("1 0.5 0.5 0.3 0.3")
    return folder


def defective(surfaces, split):
    return [record for record in load_dataset(surfaces).splits[split] if len(record.boxes)]


def test_a_run_stores_a_band_that_passes_no_defective_part_of_val(finished_run, weights, surfaces):
    checkpoint, parts = load_checkpoint(weights), read_json(finished_run / "results.json")["val"]["parts"]
    rule, predictor = checkpoint.rule, Predictor(weights)
    scores = [predictor.judge(record.path).top_score for record in defective(surfaces, "val")]
    assert 0 < rule.review_threshold < min(scores) and rule.threshold == checkpoint.threshold
    assert f"{len(scores)} defective parts of val" in rule.basis
    assert parts["escape_rate"] == 0


def test_a_run_that_cannot_reach_its_escape_rate_passes_nothing(weights, surfaces, tmp_path, caplog):
    keys = {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 1, HALF[0]: 0.5, "TEST.RULE.MIN_SIZE": 200}
    caplog.set_level("INFO")
    parts = tiny_run(surfaces, tmp_path, keys)["test"]["parts"]
    assert (parts["escape_rate"], parts["stopped_rate"]) == (0, 100)
    assert "MIN_SIZE 200" in parts["rule"]["basis"] and "chooses its own on val" in caplog.text


def test_a_resume_point_passes_nothing_and_the_resumed_run_has_its_band(weights, surfaces, tmp_path):
    keys = {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 3, "TEST.EVAL_PERIOD": 1, "SOLVER.BASE_LR": 1e-9}
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, tmp_path, keys, hooks=[StopAt(2)])
    assert Predictor(next(tmp_path.glob("checkpoint_*.pth"))).rule.passes_below == 0
    assert tiny_run(surfaces, tmp_path, keys, resume=True)["val"]["parts"]["rule"]["review_threshold"] > 0


def test_calibrate_without_keys_gives_a_model_without_a_band_the_default_one(weights, tmp_path):
    checkpoint = load_checkpoint(weights)
    save_checkpoint(replace(checkpoint, rule=None, seen={}), tmp_path / "bare.pth")
    assert calibrate(tmp_path / "bare.pth", tmp_path / "line.pth") == 0
    band = load_checkpoint(tmp_path / "line.pth").rule.review_threshold
    assert band == pytest.approx(checkpoint.rule.review_threshold, rel=1e-3)


def test_calibrate_stores_a_rule_that_holds_and_says_when_it_is_optimistic(weights, tmp_path, capsys):
    line = tmp_path / "line.pth"
    assert calibrate(weights, line, HALF[0], 0.05) == 1
    assert "takes 59 defective parts" in capsys.readouterr().err and not line.exists()
    assert calibrate(weights, line, *HALF, "--split", "val") == 0
    assert "also chose the checkpoint" in load_checkpoint(line).rule.basis
    assert calibrate(weights, line, *HALF, "TEST.RULE.PER_CLASS", True, "TEST.RULE.MIN_SIZE", 2) == 0
    rule = load_checkpoint(line).rule
    assert "optimistic" not in rule.basis and rule.class_thresholds and rule.min_size == 2
    parts = evaluate(line, tmp_path / "out")["test"]["parts"]
    assert (parts["escape_rate"], parts["rule"]) == (0, rule.to_json())
    assert calibrate(weights, weights) == 1


def test_shots_of_one_part_count_once(weights, fresh, tmp_path, capsys):
    assert calibrate(weights, tmp_path / "a.pth", "--data", shoot(fresh[:3], tmp_path / "in", 4), *HALF) == 1
    assert "has 3," in capsys.readouterr().err


@pytest.mark.parametrize("signatures", [True, False])
def test_resaved_training_images_have_no_say(weights, surfaces, fresh, tmp_path, capsys, signatures):
    checkpoint, moved = load_checkpoint(weights), tmp_path / "moved.pth"
    save_checkpoint(checkpoint if signatures else replace(checkpoint, seen={}), moved)
    data = shoot(defective(surfaces, "train"), tmp_path / "in", suffix="jpg")
    assert calibrate(moved, tmp_path / "a.pth", "--data", data, *HALF) == 1
    assert "trained on the parts" in capsys.readouterr().err
    assert calibrate(moved, tmp_path / "a.pth", "--data", shoot(fresh, data), *HALF) == 0
    assert f"on {len(fresh)} defective parts" in load_checkpoint(tmp_path / "a.pth").rule.basis


def test_a_fine_tuned_model_remembers_what_its_start_trained_on(weights, surfaces, tmp_path, capsys):
    write_surface_dataset(tmp_path / "next", counts=(4, 4, 0), size=64, seed=12)
    tiny_run(tmp_path / "next", tmp_path / "run", {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 1})
    flags = ("--data", surfaces, "--split", "train")
    assert calibrate(tmp_path / "run/model_best.pth", tmp_path / "a.pth", *flags) == 1
    assert "trained on the parts" in capsys.readouterr().err


def test_cross_validation_counts_the_training_parts_too(weights, surfaces, tmp_path, capsys):
    line, wanted, checkpoint = tmp_path / "line.pth", (HALF[0], 0.3), load_checkpoint(weights)
    weights = tmp_path / "short.pth"  # whose folds take few steps
    save_checkpoint(replace(checkpoint, cfg=with_values(checkpoint.cfg, {"SOLVER.MAX_ITER": 10})), weights)
    assert calibrate(weights, line, *wanted) == 1
    assert "--folds" in capsys.readouterr().err
    assert calibrate(weights, line, "--folds", 3, *wanted) == 0
    parts = sum(len(defective(surfaces, split)) for split in ("train", "val", "test"))
    assert f"Cross-validated on {parts} defective parts" in load_checkpoint(line).rule.basis


def test_a_split_that_leaks_is_kept_and_scored_without_its_leaks_too(
    weights, finished_run, surfaces, tmp_path
):
    data, clean = (
        shutil.copytree(surfaces, tmp_path / "data"),
        read_json(finished_run / "results.json")["test"],
    )
    test, train = (read_json(data / f"annotations/instances_{split}.json") for split in ("test", "train"))
    label = train["annotations"][0]
    image = next(image for image in train["images"] if image["id"] == label["image_id"])
    Image.open(data / image["file_name"]).save(data / "images/test/copy.jpg", quality=90)
    test["images"].append(image | {"id": 9999, "file_name": "images/test/copy.jpg"})
    test["annotations"].append(label | {"id": 9999, "image_id": 9999})
    (data / "annotations/instances_test.json").write_text(json.dumps(test))
    scores = evaluate(weights, tmp_path / "out", ["DATASETS.PATH", data])["test"]
    without = scores["without_leaks"]
    assert (without["leaked"], without["images"], clean["without_leaks"]) == (1, 7, None)
    assert without["AP"] == pytest.approx(clean["AP"], abs=1e-3) != scores["AP"]
    assert without["escape_rate"] == clean["parts"]["escape_rate"]


def test_a_claim_ends_with_any_change_of_the_rule(weights, surfaces, tmp_path):
    bundle = tmp_path / "bundle"
    assert main(["export", "--weights", str(weights), "--bundle", str(bundle)]) == 0
    inspector = Inspector(bundle)
    own = inspector.rule
    inspector.rule = replace(own, one_per_place=True)
    assert inspector.rule.claims and not Inspector(bundle, check_frames=False).rule.claims
    inspector.rule = replace(own, min_size=30)
    assert not inspector.rule.claims and not inspector.rule_at(0.5).claims

    edited = shutil.copytree(bundle, tmp_path / "edited")
    (edited / "rule.json").write_text(json.dumps(own.to_json() | {"review_threshold": 0.9}))
    assert not Inspector(edited).rule.claims
    graph = onnx.load(bundle / "model.onnx")
    onnx.helper.set_model_props(graph, {p.key: p.value for p in graph.metadata_props if p.key != "checksum"})
    onnx.save(graph, tmp_path / "changed.onnx")
    assert not Inspector(tmp_path / "changed.onnx").rule.claims
    flags = ["--input", surfaces / "images/test", "--output", tmp_path / "out", "--pictures", "none"]
    assert main([*map(str, ["predict", "--weights", bundle, "--min-size", 30, *flags])]) == 0
    assert "not known" in read_json(tmp_path / "out/predictions.json")["info"]["rule"]["basis"]


def test_int8_sets_its_own_band_and_inherits_no_bound(weights, tmp_path):
    assert calibrate(weights, tmp_path / "a.pth", *HALF) == 0
    rules = []
    for model in (weights, tmp_path / "a.pth"):
        flags = ["--output", str(tmp_path / f"{model.stem}.onnx"), "--int8", "--max-ap-loss", "4"]
        assert main(["export", "--weights", str(model), *flags]) == 0
        rules.append(Inspector(flags[1]).rule)
    assert rules[0].claims and "defective parts of the val split, in INT8" in rules[0].basis
    assert not rules[1].claims and "at most" not in rules[1].basis


def test_a_claim_ends_with_other_weights_or_another_input(weights, tmp_path):
    content = torch.load(weights, weights_only=True)
    torch.save(content, tmp_path / "same.pth")
    content["model"] = {name: tensor.half().to(tensor.dtype) for name, tensor in content["model"].items()}
    torch.save(content, tmp_path / "rounded.pth")
    assert [Predictor(tmp_path / f"{name}.pth").rule.claims for name in ("same", "rounded")] == [True, False]
    rule = evaluate(weights, tmp_path / "out", ["INPUT.SIZE", 96])["test"]["parts"]["rule"]
    assert "another INPUT.SIZE" in rule["basis"]


def without_signatures(weights, path, data):
    """A copy that lies away from its run, and knows only that it trained on some of `data`."""
    checkpoint = load_checkpoint(weights)
    cfg = with_values(checkpoint.cfg, {"DATASETS.PATH": data})
    save_checkpoint(replace(checkpoint, cfg=cfg, seen={}), path)
    return path


def test_a_model_that_cannot_tell_its_training_images_trusts_none_of_its_folder(
    weights, surfaces, fresh, tmp_path, capsys, caplog
):
    own = shoot(defective(surfaces, "train"), tmp_path / "own")
    model, line = without_signatures(weights, tmp_path / "model.pth", own), tmp_path / "line.pth"
    assert calibrate(model, line, *HALF) == 1
    assert "nothing tells on which images" in capsys.readouterr().err
    copy = shutil.copytree(own, tmp_path / "copy")
    assert calibrate(model, line, "--data", copy, *HALF) == 1
    printed = capsys.readouterr()
    assert "trained on the parts" in printed.err and printed.out.count("Data: ") == 1
    evaluate(model, tmp_path / "out")
    assert "its scores may run high" in caplog.text
    shutil.rmtree(own)
    assert calibrate(model, line, "--data", shoot(fresh, tmp_path / "new"), *HALF) == 0
    assert "only if it trained on none of these parts" in caplog.text


def test_training_images_do_not_set_the_thresholds_of_classes(weights, surfaces, tmp_path):
    def class_thresholds(*splits):
        records = [record for split in splits for record in defective(surfaces, split)]
        folder = tmp_path / str(len(splits))
        folder.mkdir()
        for record in records:
            shutil.copy(record.path, folder)
        named = [replace(r, id=n, name=r.path.name) for n, r in enumerate(records)]
        (folder / "labels.json").write_text(json.dumps(to_coco(named, load_dataset(surfaces).categories)))
        assert calibrate(weights, tmp_path / "a.pth", "--data", folder, "TEST.RULE.PER_CLASS", True) == 0
        return load_checkpoint(tmp_path / "a.pth").rule.class_thresholds

    assert class_thresholds("test", "train") == pytest.approx(class_thresholds("test"), abs=1e-5) != {}


def test_away_from_its_run_a_model_still_knows_its_good_training_images(weights, surfaces, tmp_path):
    flags = ["--weights", shutil.copy(weights, tmp_path), "--split", "train", "--output", tmp_path / "out"]
    assert main(["evaluate", *map(str, flags)]) == 0
    scores = read_json(tmp_path / "out/results.json")["train"]
    assert scores["parts"]["good"]["images"] > 0 == scores["without_leaks"]["images"]


def test_without_data_a_new_rule_stops_what_a_class_threshold_stopped(weights, tmp_path):
    model = without_signatures(weights, tmp_path / "model.pth", tmp_path / "gone")
    save_checkpoint(replace(load_checkpoint(model), rule=AcceptanceRule(0.5, {"pit": 0.01})), model)
    assert calibrate(model, tmp_path / "a.pth", "TEST.RULE.THRESHOLD", 0.9) == 0
    assert load_checkpoint(tmp_path / "a.pth").rule.passes_below == 0.01
