"""The wheel, installed outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from contreg_d2.commands import COMMANDS
from tests.tiny import read_json

ROOT = Path(__file__).parents[2]
# What Detectron2 brings, and what only its users need.
BEYOND_TORCH = (
    "detectron2",
    "fvcore",
    "iopath",
    "pycocotools",
    "yacs",
    "ultralytics",
    "transformers",
    "onnx",
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("contreg_d2", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", source / "dist", source], check=True, capture_output=True)
    [path] = source.glob("dist/*.whl")
    return path


def install(wheel, folder, leave_out=()):
    """A new environment with the wheel and links to this one's other packages. Returns a runner."""
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", wheel], check=True, capture_output=True)
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "contreg" not in path.name and not path.name.startswith(leave_out):
            (packages / path.name).symlink_to(path)

    def run(program, *arguments):
        command = [folder / "env/bin" / program, *map(str, arguments)]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        return subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True)

    return run


def test_the_wheel_trains_exports_and_predicts(wheel, surfaces, tmp_path):
    run = install(wheel, tmp_path)
    assert str(tmp_path) in run("python", "-c", "import contreg_d2; print(contreg_d2.__file__)").stdout
    assert list(tmp_path.glob("env/lib/*/site-packages/contreg_d2/runtime/station/page.html"))
    data = shutil.copytree(surfaces, tmp_path / "data")
    trained = run(
        "contreg", "train", "--config-file", "quick/diff.yaml", "DATASETS.PATH", "data", "SOLVER.MAX_ITER", 2
    )
    assert trained.returncode == 0, trained.stderr
    assert (tmp_path / "output/quick/diff/report.html").is_file()

    (data / "images/test").rename(tmp_path / "new")
    shutil.rmtree(data)
    exported = run("contreg", "export", "--weights", "output/quick/diff/model_best.pth", "--output", "m.onnx")
    assert exported.returncode == 0, exported.stderr
    predicted = run("contreg", "predict", "--weights", "m.onnx", "--input", "new", "--output", "found")
    assert predicted.returncode == 0, predicted.stderr
    assert len(read_json(tmp_path / "found/predictions.json")["images"]) == 7


def test_without_detectron2_the_method_works_and_commands_say_how_to_get_it(wheel, tmp_path):
    run = install(wheel, tmp_path, leave_out=BEYOND_TORCH)
    program = (
        "import torch; from contreg_d2.continuity import differencing_loss;"
        "print(differencing_loss(torch.arange(4.).view(1, 1, 2, 2), torch.ones(1, 2, 2), 2, 1).item())"
    )
    assert float(run("python", "-c", program).stdout) == pytest.approx(2)
    arguments = {
        "train": "--config-file a",
        "inspect": "a",
        "ablate": "--config-file a",
        "evaluate": "--weights a --output b",
        "calibrate": "--weights a --output b",
        "visualize": "--weights a --output b",
        "predict": "--weights a --input b --output c",
        "export": "--weights a --output b",
        "serve": "--weights a --output b",
        "records": "a --csv b",
    }
    for name in COMMANDS:
        refused = run("contreg", name, *arguments[name].split())
        assert refused.returncode == 1
        cause = "not a station's output" if name == "records" else "conda-forge python=3.12 detectron2=0.6"
        assert cause in refused.stderr
        helped = run("python", "-X", "importtime", "-m", "contreg_d2", name, "--help")
        assert f"  contreg {name} " in helped.stdout.partition("example")[2]
        assert "torch" not in helped.stderr
