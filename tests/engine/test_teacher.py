"""Training on unlabelled images. The runs start from a model that finds some defects."""

import shutil

import pytest
from detectron2.engine import HookBase
from PIL import Image

from contreg_d2.engine import evaluate
from contreg_d2.errors import UserError
from contreg_d2.runs.checkpoint import load_checkpoint
from tests.tiny import StopAt, final_weights, logged, same_tensors, start_command, tiny_overrides, tiny_run

CONFIG = "dense/r18_teacher.yaml"


@pytest.fixture
def keys(finished_run, unlabelled):
    return {
        "MODEL.WEIGHTS": finished_run / "model_best.pth",
        "DATASETS.UNLABELLED": unlabelled,
        "TEACHER.SURVEYS": [0, 0.5],
        "TEACHER.IMS_PER_BATCH": 2,
        "SOLVER.BASE_LR": 1e-4,
        "SOLVER.MAX_ITER": 6,
    }


class Inputs(HookBase):
    """Keeps every batch that the model trains on."""

    def before_train(self):
        self.batches = []
        self.trainer.wrapper.register_forward_pre_hook(lambda _, given: self.batches.append(given[0]))


@pytest.mark.parametrize(
    "changes",
    [{}, {"INPUT.TILING.MODE": "on", "DATALOADER.NUM_WORKERS": 1, "MODEL.CONTINUITY.METHOD": "masked"}],
)
def test_pseudo_labels_join_the_batch_and_the_run_resumes_exactly(surfaces, keys, tmp_path, changes):
    keys, inputs = keys | changes, Inputs()
    tiny_run(surfaces, tmp_path / "unbroken", keys, CONFIG, hooks=[inputs])
    assert [len(batch) for batch in inputs.batches] == [6] * 6
    assert any(len(item["instances"]) for batch in inputs.batches for item in batch[4:])
    for stop in (2, 3):  # within a lesson, and just before a survey
        with pytest.raises(KeyboardInterrupt):
            tiny_run(surfaces, tmp_path / "resumed", keys, CONFIG, resume=True, hooks=[StopAt(stop)])
    tiny_run(surfaces, tmp_path / "resumed", keys, CONFIG, resume=True)
    assert same_tensors(final_weights(tmp_path / "unbroken"), final_weights(tmp_path / "resumed"))


def test_the_model_is_the_baselines_and_needs_the_folder_no_longer(surfaces, finished_run, keys, tmp_path):
    folder = shutil.copytree(keys["DATASETS.UNLABELLED"], tmp_path / "new")
    tiny_run(surfaces, tmp_path / "run", keys | {"DATASETS.UNLABELLED": folder}, CONFIG)
    shutil.rmtree(folder)
    assert "AP50" in evaluate(tmp_path / "run/model_best.pth", tmp_path / "scores")["test"]
    taught, plain = (load_checkpoint(run / "model_best.pth") for run in (tmp_path / "run", finished_run))
    assert taught.detector.keys() == plain.detector.keys() and taught.cfg.MODEL.DENSE == plain.cfg.MODEL.DENSE


def test_a_stored_model_teaches_the_images_that_the_fraction_drops(surfaces, keys, tmp_path, caplog):
    keys |= {"TEACHER.WEIGHTS": keys.pop("MODEL.WEIGHTS"), "DATASETS.UNLABELLED": ""}
    keys |= {"DATASETS.TRAIN_FRACTION": 0.5, "DATASETS.REST_UNLABELLED": True, "INPUT.SIZE": 96}
    with caplog.at_level("INFO"):
        tiny_run(surfaces, tmp_path, keys, CONFIG)
    assert "defects in 8 unlabelled images" in caplog.text
    assert logged(tmp_path)[0]["teacher/boxes_per_image"] > 0


@pytest.mark.parametrize(("family", "soft"), [("dense", True), ("fast_detr", False)])
def test_only_a_detector_that_weighs_them_gets_soft_labels(surfaces, keys, tmp_path, family, soft):
    keys |= {"TEACHER.WEIGHTS": keys.pop("MODEL.WEIGHTS"), "TEACHER.SURVEYS": [0], "SOLVER.MAX_ITER": 3}
    tiny_run(surfaces, tmp_path, keys, f"{family}/r18_teacher.yaml", hooks=[inputs := Inputs()])
    taught = [item["instances"] for batch in inputs.batches for item in batch[4:] if len(item["instances"])]
    assert {targets.has("gt_certainties") for targets in taught} == {soft}


def test_a_teacher_that_finds_nothing_says_so_and_teaches_nothing(surfaces, keys, tmp_path, caplog):
    del keys["MODEL.WEIGHTS"]
    tiny_run(surfaces, tmp_path, keys | {"TEACHER.SURVEYS": [0]}, CONFIG, hooks=[inputs := Inputs()])
    assert "sees only background" in caplog.text
    assert {len(batch) for batch in inputs.batches} == {4}


def test_a_teacher_that_finds_far_less_than_before_is_reported(surfaces, keys, tmp_path, caplog):
    folder = shutil.copytree(keys["DATASETS.UNLABELLED"], tmp_path / "new")

    class Blank(HookBase):
        def after_step(self):
            for path in sorted(folder.iterdir())[1:]:
                Image.new("L", (64, 64), 128).save(path)
            min(folder.iterdir()).write_bytes(b"torn")

    tiny_run(surfaces, tmp_path / "run", keys | {"DATASETS.UNLABELLED": folder}, CONFIG, hooks=[Blank()])
    assert "drifting to background" in caplog.text and "The teacher leaves out" in caplog.text


def test_without_a_teacher_unlabelled_images_feed_the_regulariser_alone(surfaces, keys, tmp_path):
    keys |= {"TEACHER.SURVEYS": [], "MODEL.CONTINUITY.METHOD": "diff", "SOLVER.MAX_ITER": 1}
    tiny_run(surfaces, tmp_path / "with", keys, CONFIG)
    tiny_run(surfaces, tmp_path / "without", keys | {"DATASETS.UNLABELLED": ""}, CONFIG)
    used, unused = (logged(tmp_path / run)[0] for run in ("with", "without"))
    assert used["loss_cls"] == unused["loss_cls"]
    assert used["loss_continuity_first"] != unused["loss_continuity_first"]


def test_two_processes_share_a_survey(surfaces, keys, tmp_path):
    overrides = tiny_overrides(surfaces, tmp_path, keys | {"MODEL.CONTINUITY.METHOD": "masked"})
    process = start_command("train", "--config-file", CONFIG, "--num-gpus", 2, *overrides)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert output.count("defects in 12 unlabelled images") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"TEACHER.SURVEYS": [0.5, 0.2]}, "TEACHER.SURVEYS must be a rising list"),
        ({"TEACHER.WEIGHTS": "absent.pth"}, "absent.pth"),
    ],
)
def test_a_teacher_that_cannot_work_is_refused_before_training(surfaces, keys, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        tiny_run(surfaces, tmp_path, keys | changes, CONFIG)
    assert not list(tmp_path.glob("*.pth"))
