import shutil

import cv2
import numpy as np
import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.engine import evaluate
from contreg_d2.inference import Predictor
from contreg_d2.runs.checkpoint import load_checkpoint
from tests.tiny import CONFIG, final_weights, logged, read_json, same_tensors, tiny_overrides, tiny_run


def test_plain_pycocotools_scores_a_runs_files_to_its_results(finished_run):
    results = read_json(finished_run / "results.json")
    for split in ("val", "test"):
        truth = COCO(finished_run / split / "ground_truth.json")
        found = truth.loadRes(str(finished_run / split / "coco_instances_results.json"))
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert [results[split]["AP"], results[split]["AP50"]] == pytest.approx(100 * evaluation.stats[:2])
        assert results[split]["AP50"] > 1
    assert results["test"]["confidence"] == results["val"]["confidence"]


def test_the_best_checkpoint_is_that_of_the_best_validation(finished_run):
    results, best = read_json(finished_run / "results.json"), load_checkpoint(finished_run / "model_best.pth")
    scores = [line["val/AP"] for line in logged(finished_run) if "val/AP" in line]
    assert len(scores) == 3
    assert results["val"]["AP"] == pytest.approx(max(scores))
    assert best.threshold == results["val"]["confidence"]
    assert best.recall_threshold == results["val"]["operating_point"]["confidence"]


def test_each_term_and_each_embedding_scale_is_logged(finished_run):
    expected = {"loss_continuity_1d", "loss_continuity_2d", "embedding_scale/p3", "embedding_scale/p5", "lr"}
    assert expected <= logged(finished_run)[-1].keys()
    assert list((finished_run / "tensorboard").glob("events*"))


def test_eval_only_reproduces_a_run_and_leaves_its_files(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "moved")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert (
        main(["train", "--config-file", str(run / "config.yaml"), "--eval-only", "OUTPUT_DIR", str(run)]) == 0
    )
    assert read_json(run / "eval/results.json") == read_json(run / "results.json")
    assert all(path.read_bytes() == content for path, content in before.items())


def test_eval_only_uses_the_files_scoring_keys_and_names_those_it_cannot_use(finished_run, tmp_path, capsys):
    config, command = tmp_path / "config.yaml", ["MODEL.WEIGHTS", finished_run / "model_best.pth"]
    command = ["train", "--config-file", *map(str, [config, "--eval-only", *command, "OUTPUT_DIR", tmp_path])]
    text = (finished_run / "config.yaml").read_text(encoding="utf-8")
    config.write_text(text.replace("TARGET_RECALL: 0.95", "TARGET_RECALL: 0.5"), encoding="utf-8")
    assert main(command) == 0 and "scored with its own" not in capsys.readouterr().out
    assert read_json(tmp_path / "results.json")["test"]["operating_point"]["target_recall"] == 0.5
    config.write_text(text.replace("\n  SIZE: 64", "\n  SIZE: 96"), encoding="utf-8")
    assert main(command) == 0 and "scored with its own INPUT.SIZE, not" in capsys.readouterr().out


@pytest.mark.parametrize("arm", ["mc", "diff"])
def test_with_weight_0_the_wrapped_detector_trains_as_the_bare_one(surfaces, tmp_path, arm):
    # With dropout, so that a regulariser which drew random numbers would show.
    common = {"MODEL.DETR.DROPOUT": 0.1}
    bare = {"MODEL.META_ARCHITECTURE": "Detr"}
    tiny_run(surfaces, tmp_path / "bare", common | bare, "fast_detr/r18_baseline.yaml")
    for weight in (0, 1):
        changes = common | {"MODEL.CONTINUITY.WEIGHT": weight}
        tiny_run(surfaces, tmp_path / str(weight), changes, f"fast_detr/r18_{arm}.yaml")
    assert same_tensors(final_weights(tmp_path / "bare"), final_weights(tmp_path / "0"))
    assert not same_tensors(final_weights(tmp_path / "bare"), final_weights(tmp_path / "1"))


def test_a_seed_repeats_exactly_with_any_workers_and_another_differs(surfaces, tmp_path):
    for name, changes in {"a": {}, "b": {"DATALOADER.NUM_WORKERS": 2}, "other": {"SEED": 1}}.items():
        tiny_run(surfaces, tmp_path / name, changes)
    assert same_tensors(final_weights(tmp_path / "a"), final_weights(tmp_path / "b"))
    assert not same_tensors(final_weights(tmp_path / "a"), final_weights(tmp_path / "other"))


def test_a_finished_run_is_not_overwritten(surfaces, tmp_path, capsys):
    command = ["train", "--config-file", CONFIG, *tiny_overrides(surfaces, tmp_path)]
    assert main(command) == 0
    assert (tmp_path / "report.html").is_file()
    written = (tmp_path / "model_best.pth").stat().st_mtime_ns
    assert main(command) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert main([*command, "SOLVER.BASE_LR", "0.1", "--resume"]) == 1
    assert "SOLVER.BASE_LR was 0.002 and is now 0.1" in capsys.readouterr().err
    assert (tmp_path / "model_best.pth").stat().st_mtime_ns == written


@pytest.mark.parametrize(("key", "value"), [("SOLVER.BASE_RL", "1"), ("DATASETS.TRAIN_FRACTION", "25")])
def test_a_bad_key_is_one_line_before_any_work(surfaces, tmp_path, capsys, key, value):
    overrides = tiny_overrides(surfaces, tmp_path / "run", {key: value})
    assert main(["train", "--config-file", CONFIG, *overrides]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert key in line
    assert not (tmp_path / "run").exists()


def test_a_run_that_has_ceased_to_improve_stops(surfaces, tmp_path):
    still = {"SOLVER.BASE_LR": 1e-12, "SOLVER.MAX_ITER": 400, "TEST.EVAL_EPOCHS": 1}
    tiny_run(surfaces, tmp_path, still | {"SOLVER.PATIENCE_EPOCHS": 2, "SOLVER.PATIENCE_MIN_AP": 0})
    summary = read_json(tmp_path / "run.json")
    assert summary["iterations"] == summary["best_iteration"] + 8 < 400


def test_a_run_that_has_not_begun_to_learn_does_not_stop(surfaces, tmp_path):
    still = {"SOLVER.BASE_LR": 1e-12, "SOLVER.MAX_ITER": 20, "TEST.EVAL_EPOCHS": 1}
    tiny_run(surfaces, tmp_path, still | {"SOLVER.PATIENCE_EPOCHS": 1})
    summary = read_json(tmp_path / "run.json")
    assert summary["best_iteration"] + 4 < summary["iterations"] == 20


def test_a_fraction_leaves_val_and_test_alone(surfaces, finished_run, tmp_path):
    tiny_run(surfaces, tmp_path, {"DATASETS.TRAIN_FRACTION": 0.5})
    assert read_json(tmp_path / "run.json")["train_images"] == 8
    for name in ("val/ground_truth.json", "test/ground_truth.json"):
        assert read_json(tmp_path / name) == read_json(finished_run / name)


def test_weights_of_other_classes_fine_tune_by_name_and_score_on_the_shared_ones(
    surfaces, finished_run, tmp_path, caplog
):
    data, weights = shutil.copytree(surfaces, tmp_path / "data"), finished_run / "model_best.pth"
    for path in data.glob("annotations/*.json"):
        path.write_text(path.read_text().replace('"pit"', '"dent"'))
    caplog.set_level("INFO", "contreg_d2")
    tiny_run(data, tmp_path / "tuned", {"MODEL.WEIGHTS": weights, "SOLVER.BASE_LR": 1e-12})
    assert "kept by name; new are dent" in caplog.text
    before, after = load_checkpoint(weights).detector, final_weights(tmp_path / "tuned")
    rows = zip(*(weights["head.class_branches.0.2.weight"] for weights in (before, after)), strict=True)
    assert [torch.allclose(old, new, atol=1e-6) for old, new in rows] == [True, False, True]

    scored = evaluate(weights, tmp_path / "scored", ["DATASETS.PATH", data])["test"]["per_class"]
    own = read_json(finished_run / "results.json")["test"]["per_class"]
    assert "dent" not in scored
    assert all(scored[name]["AP50"] == own[name]["AP50"] for name in ("scratch", "stain"))


def test_registered_sets_train_as_their_folder_does(surfaces, tmp_path):
    for split in ("train", "val", "test"):
        register_coco_instances(
            f"mine_{split}", {}, surfaces / f"annotations/instances_{split}.json", surfaces
        )
    names = {"DATASETS.TRAIN": ["mine_train"], "DATASETS.TEST": ["mine_val", "mine_test"]}
    assert tiny_run("", tmp_path / "registered", names) == tiny_run(surfaces, tmp_path / "folder")
    assert same_tensors(final_weights(tmp_path / "registered"), final_weights(tmp_path / "folder"))


def test_tiling_and_the_intensity_window_travel_with_the_model(surfaces, tmp_path):
    data = shutil.copytree(surfaces, tmp_path / "data")
    for path in data.rglob("*.png"):
        deep = 1000 + 12 * cv2.imread(path, cv2.IMREAD_GRAYSCALE).astype(np.uint16)
        cv2.imwrite(path, np.pad(deep, ((0, 40), (0, 100)), constant_values=2500))
    for path in data.glob("annotations/*.json"):
        path.write_text(path.read_text().replace('"width": 64', '"width": 164').replace('t": 64', 't": 104'))
    tiny_run(data, tmp_path / "run", {"INPUT.TILING.MODE": "on"})

    predictor = Predictor(tmp_path / "run/model_best.pth")
    low, high = predictor.pipeline.intensity_range
    assert predictor.pipeline.tiled
    assert 1000 <= low < 2200 < 3000 < high <= 4060
    image = read_json(tmp_path / "run/test/ground_truth.json")["images"][0]
    scored = read_json(tmp_path / "run/test/coco_instances_results.json")
    expected = [found["score"] for found in scored if found["image_id"] == image["id"]]
    array = cv2.imread(data / image["file_name"], cv2.IMREAD_UNCHANGED)
    assert expected
    assert predictor(array, threshold=0).scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_mixed_precision_gives_nearly_the_same_first_loss(surfaces, tmp_path, family):
    for amp in (False, True):
        changes = {"SOLVER.AMP.ENABLED": amp, "SOLVER.MAX_ITER": 1}
        tiny_run(surfaces, tmp_path / str(amp), changes, f"{family}/r18_mc.yaml")
    full, mixed = (logged(tmp_path / str(amp))[0]["total_loss"] for amp in (False, True))
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.1)


def test_precision_follows_the_processor_and_a_resumed_run_keeps_its_own(surfaces, tmp_path):
    unset = {"SOLVER.AMP.ENABLED": None, "SOLVER.MAX_ITER": 1}
    tiny_run(surfaces, tmp_path / "here", unset)
    chosen = load_config(tmp_path / "here/config.yaml").SOLVER.AMP.ENABLED
    assert chosen is torch.cpu._is_avx512_bf16_supported()

    results = tiny_run(surfaces, tmp_path / "elsewhere", unset | {"SOLVER.AMP.ENABLED": not chosen})
    assert tiny_run(surfaces, tmp_path / "elsewhere", unset, resume=True) == results
