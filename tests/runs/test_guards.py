import shutil

import pytest

from contreg_d2.commands import main
from tests.tiny import CONFIG, tiny_overrides, tiny_run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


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
