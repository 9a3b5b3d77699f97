"""A stopped run goes on only with the data that it began with, and from a point that is whole."""

import json
import shutil

import cv2
import pytest

from contreg_d2.errors import UserError
from contreg_d2.runs.folder import RunFolder
from tests.tiny import StopAt, final_weights, read_json, same_tensors, tiny_run

EACH_STEP = {"SOLVER.CHECKPOINT_PERIOD": 1}


@pytest.fixture(scope="module")
def stopped_once(surfaces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        tiny_run(surfaces, folder, EACH_STEP, hooks=[StopAt(3)])
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def move_a_box(data):
    labels = read_json(path := data / "annotations/instances_val.json")
    labels["annotations"][0]["bbox"][2] -= 1
    path.write_text(json.dumps(labels))


def repaint_an_image(data):
    path = next(data.glob("images/train/*.png"))
    cv2.imwrite(path, 255 - cv2.imread(path))


@pytest.mark.parametrize(("edit", "part"), [(move_a_box, "labels"), (repaint_an_image, "images")])
def test_changed_data_is_refused(surfaces, stopped, tmp_path, edit, part):
    data = shutil.copytree(surfaces, tmp_path / "data")
    edit(data)
    with pytest.raises(UserError, match=f"data's {part} have changed"):
        tiny_run(data, stopped, resume=True)


def test_moved_data_resumes_but_old_scores_are_not_given_for_new_labels(surfaces, stopped, tmp_path):
    data = shutil.copytree(surfaces, tmp_path / "data")
    tiny_run(data, stopped, resume=True)
    move_a_box(data)
    with pytest.raises(UserError, match="labels have changed"):
        tiny_run(data, stopped, resume=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:9000],
        lambda whole: b"",
        lambda whole: whole[:-99000] + bytes(4000) + whole[-95000:],
    ],
    ids=["cut", "empty", "overwritten"],
)
def test_a_damaged_resume_point_gives_way_to_an_older_one(surfaces, stopped, tmp_path, caplog, damage):
    intact = shutil.copytree(stopped, tmp_path / "intact")
    older, newest = RunFolder(stopped).checkpoints()
    newest.write_bytes(damage(newest.read_bytes()))
    for folder in (stopped, intact):
        tiny_run(surfaces, folder, resume=True)
    assert f"Resuming from {older.name} instead" in caplog.text
    assert same_tensors(final_weights(intact), final_weights(stopped))


def test_with_no_whole_resume_point_nothing_is_removed(surfaces, stopped):
    for path in RunFolder(stopped).checkpoints():
        path.write_bytes(b"PK")
    with pytest.raises(UserError, match="No other resume point loads"):
        tiny_run(surfaces, stopped, resume=True)
    assert len(RunFolder(stopped).checkpoints()) == 2
