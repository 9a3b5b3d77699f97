import shutil
from pathlib import Path

import pytest

from contreg_d2.commands import main
from tests.tiny import CONFIG, contents, tiny_overrides, tiny_run

RELEASED = Path(__file__).parents[1] / "released/6a64689"
WRITERS = [("export", "a.pth"), ("export", "a.onnx"), ("calibrate", "a.pth")]


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize(
    "name",
    ["config.yaml", "metrics.json", "splits.json", "report.html", "model_best.pth", "val/ground_truth.json"],
)
def test_a_users_file_by_the_name_of_a_runs_is_left_alone(surfaces, tmp_path, capsys, name, flags):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    assert main(["train", "--config-file", CONFIG, *flags, *tiny_overrides(surfaces, tmp_path)]) == 1
    assert f"would overwrite your {name}" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["val", "val/images", "val/annotations", "link", "."])
def test_a_run_may_not_write_among_its_data(surfaces, tmp_path, capsys, output):
    data = shutil.copytree(surfaces, tmp_path / "val")
    (tmp_path / "link").symlink_to(data)
    before = contents(tmp_path)
    assert main(["train", "--config-file", CONFIG, *tiny_overrides(data, tmp_path / output)]) == 1
    assert "among the data" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_run_may_have_a_folder_of_its_own_inside_the_data(surfaces, tmp_path):
    data = shutil.copytree(surfaces, tmp_path / "data")
    assert tiny_run(data, data / "runs/first") == tiny_run(data, data / "runs/first", resume=True)


def write(command, weights, output, *keys):
    return main([command, "--weights", str(weights), "--output", str(output), *keys])


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_a_model_replaces_its_own_earlier_copy_and_no_other_file(
    finished_run, tmp_path, capsys, command, name
):
    weights, output = finished_run / "model_best.pth", tmp_path / name
    keys = ["TEST.RULE.THRESHOLD", "0.3"] * (command == "calibrate")
    assert write(command, weights, output, *keys) == write(command, weights, output, *keys) == 0
    other = RELEASED / ("model.onnx" if name.endswith(".onnx") else "finished/model_best.pth")
    for content in (other.read_bytes(), b"notes"):
        output.write_bytes(content)
        assert write(command, weights, output, *keys) == 1
        assert "would be lost" in capsys.readouterr().err and output.read_bytes() == content


def test_neither_a_runs_checkpoint_nor_a_calibrated_rule_is_exported_over(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    weights, line = run / "model_best.pth", tmp_path / "line.pth"
    for threshold in ("0.3", "0.2"):
        assert write("calibrate", weights, line, "TEST.RULE.THRESHOLD", threshold) == 0
    before = contents(tmp_path)
    assert write("export", weights, line) == write("export", weights, run / "model_final.pth") == 1
    assert write("calibrate", line, weights) == write("calibrate", line, line) == 1
    assert contents(tmp_path) == before
