"""examples/plugin/, installed and not, through the commands. Each is a new process, as for a user."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from contreg_d2.commands import main
from tests.tiny import logged, read_json

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/plugin"
HOOK = """
from pathlib import Path
from detectron2.engine import CallbackHook
from detectron2.utils import comm
from contreg_d2.plugins import register_config, register_hook

@register_config
def add_keys(cfg):
    cfg.MARK = "unmarked"

@register_hook
def build(cfg):
    return CallbackHook(after_train=lambda _: Path(cfg.OUTPUT_DIR, f"{cfg.MARK}{comm.get_rank()}").touch())
"""


def contreg(*arguments, cwd, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    command = [sys.executable, "-P", "-m", "contreg_d2", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "packages", source], check=True, capture_output=True)
    return [folder / "packages"]


def test_the_example_is_short():
    assert len((EXAMPLE / "example_plugin.py").read_text().splitlines()) < 60


def test_installed_it_trains_ablates_predicts_and_exports(installed, surfaces, tmp_path, capsys):
    def run(*arguments):
        contreg(*arguments, cwd=tmp_path, path=installed)

    short = ["DATASETS.PATH", surfaces, "INPUT.SIZE", 64, "SOLVER.MAX_ITER"]
    run("train", "--config-file", EXAMPLE / "config.yaml", *short, 60, "OUTPUT_DIR", "run")
    assert logged(tmp_path / "run")[0]["loss_continuity_uniformity"] > 0
    run("ablate", "--config-file", EXAMPLE / "study.yaml", *short, 2, "SEEDS", 0, "OUTPUT_DIR", "study")
    assert "uniformity" in (tmp_path / "study/summary.csv").read_text()
    weights, images = tmp_path / "run/model_best.pth", surfaces / "images/test"
    run("predict", "--weights", weights, "--input", images, "--output", "found")
    run("export", "--weights", weights, "--output", "model.onnx")

    # This process lacks the plug-in: the graph needs none, and the checkpoint names it.
    predict = ["predict", "--input", str(images), "--output", str(tmp_path / "from_onnx"), "--weights"]
    assert main([*predict, str(tmp_path / "model.onnx")]) == 0
    expected, found = (
        read_json(tmp_path / f"{n}/predictions.json")["annotations"] for n in ("found", "from_onnx")
    )
    assert found[0]["bbox"] == pytest.approx(expected[0]["bbox"], abs=0.01)
    assert main([*predict, str(weights)]) == 1
    assert "the plug-in example_plugin is needed" in capsys.readouterr().err
    assert "example_plugin" not in sys.modules


def test_a_run_that_does_not_use_an_installed_plugin_does_not_need_it(installed, surfaces, tmp_path):
    overrides = ["DATASETS.PATH", surfaces, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", "run"]
    contreg("train", "--config-file", "quick/diff.yaml", *overrides, cwd=tmp_path, path=installed)
    export = [
        "export",
        "--weights",
        str(tmp_path / "run/model_best.pth"),
        "--output",
        str(tmp_path / "m.pth"),
    ]
    assert main(export) == 0


def test_named_plugins_reach_every_rank_with_their_keys_and_hooks(surfaces, tmp_path):
    shutil.copy(EXAMPLE / "example_plugin.py", tmp_path)
    (tmp_path / "marks.py").write_text(HOOK)
    flags = ["--plugin", "example_plugin", "--plugin", "marks", "--num-gpus", 2]
    overrides = ["DATASETS.PATH", surfaces, "SOLVER.MAX_ITER", 2, "OUTPUT_DIR", "run", "MARK", "rank"]
    contreg("train", "--config-file", EXAMPLE / "config.yaml", *flags, *overrides, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("run/rank?")) == ["rank0", "rank1"]
    assert "PLUGINS:\n- example_plugin\n- marks\n" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "cannot be imported"), ("mine.py", "say my_plugin")]
)
def test_a_plugin_that_cannot_be_found_is_one_line(tmp_path, capsys, name, message):
    assert main(["inspect", str(tmp_path), "--plugin", name]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
