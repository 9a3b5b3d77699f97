import ast
import json
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
import torch
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.inference.export import save_onnx
from contreg_d2.inference.int8 import quantise
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.runtime.station.command import REQUIREMENTS
from contreg_d2.scoring import quantising
from tests.tiny import contents, read_json

RELEASED = Path(__file__).parents[1] / "released/6a64689"
# What pip installs for requirements.txt, by the names of the folders.
INSTALLED = ["numpy", "onnxruntime", "PIL", "tifffile"]
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}


def export(weights, *flags):
    return main(["export", "--weights", *map(str, [weights, *flags])])


def test_with_only_its_requirements_it_writes_what_predict_writes(finished_run, bundle, surfaces, tmp_path):
    for name in INSTALLED:
        home = Path(__import__(name).__file__).parent
        (tmp_path / "site").mkdir(exist_ok=True)
        for folder in (home, *home.parent.glob(f"{'pillow' if name == 'PIL' else name}.libs")):
            (tmp_path / "site" / folder.name).symlink_to(folder)
    job = shutil.copytree(surfaces / "images/test", tmp_path / "job")
    pixels = np.asarray(Image.open(job / "test_0001.png"))
    tifffile.imwrite(job / "lzw.tif", pixels, compression="lzw")
    Image.fromarray(pixels * 0).save(job / "black.png")

    def flags(output):
        return ["--input", str(job), "--output", str(tmp_path / output), "--labels", "voc"]

    command = [sys.executable, "-SB", bundle / "predict.py", *flags("theirs")]
    result = subprocess.run(command, env={"PYTHONPATH": tmp_path / "site"}, cwd=job, capture_output=True)
    assert result.returncode == 3, result.stderr
    assert main(["predict", "--weights", str(bundle), *flags("ours")]) == 3
    assert main(["predict", "--weights", str(finished_run / "model_best.pth"), *flags("torch")]) == 3
    ours, theirs, by_torch = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for folder in (tmp_path / "ours", tmp_path / "theirs", tmp_path / "torch")
    )
    assert ours == theirs
    assert by_torch.keys() == theirs.keys()
    verdicts = [
        [row.split(b",")[:3] for row in own[Path("verdicts.csv")].split()] for own in (by_torch, theirs)
    ]
    assert verdicts[0] == verdicts[1]


def test_it_imports_nothing_that_windows_lacks(bundle):
    nodes = [node for path in bundle.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    forks = [n for n in nodes if isinstance(n, ast.If) and ast.unparse(n.test) == "sys.platform == 'win32'"]
    elsewhere = {node for fork in forks for node in fork.orelse}
    nodes = [node for node in nodes if node not in elsewhere]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    others = {name.partition(".")[0] for name in names} - (sys.stdlib_module_names - UNIX_ONLY)
    assert others == {"contreg_d2", "shapely", *INSTALLED, *REQUIREMENTS} - {
        "onnxruntime"
    }  # imported by name
    assert all(package in (bundle / "requirements.txt").read_text() for package in REQUIREMENTS.values())


def test_it_replaces_an_earlier_bundle_and_no_other_folder(quick_weights, quick_bundle, tmp_path, capsys):
    rule = AcceptanceRule(0.4, {"pit": 0.2}, min_size=3)
    save_checkpoint(replace(load_checkpoint(quick_weights), rule=rule), tmp_path / "a.pth")
    earlier = shutil.copytree(quick_bundle, tmp_path / "earlier")
    (earlier / "station.py").write_text("mine")
    assert export(tmp_path / "a.pth", "--bundle", earlier) == 0
    assert Inspector(earlier).rule == Inspector(earlier / "model.onnx").rule == rule
    assert (earlier / "station.py").read_text() == "mine"
    assert export(tmp_path / "a.pth", "--bundle", tmp_path) == 1
    assert "is in use" in capsys.readouterr().err


def test_an_edited_rule_stays_with_its_model_and_is_kept_aside_for_another(quick_bundle, tmp_path, capsys):
    line = shutil.copytree(quick_bundle, tmp_path / "line")
    edited = json.dumps(read_json(line / "rule.json") | {"threshold": 0.0625})
    (line / "rule.json").write_text(edited)
    assert export(quick_bundle / "model.onnx", "--bundle", line) == 0
    assert Inspector(line).rule.threshold == 0.0625 and not (line / "kept").exists()
    assert export(RELEASED / "model.onnx", "--bundle", line) == 0
    assert Inspector(line).rule == Inspector(RELEASED / "model.onnx").rule
    assert {path.name: path.read_text() for path in (line / "kept").iterdir()} == {"rule.json": edited}
    assert "no longer apply" in capsys.readouterr().out


def test_a_bundle_without_a_record_is_replaced_and_loses_nothing(quick_bundle, tmp_path):
    line = shutil.copytree(quick_bundle, tmp_path / "line", ignore=shutil.ignore_patterns(".contreg"))
    (line / "requirements.txt").write_text("mine")
    assert export(quick_bundle / "model.onnx", "--bundle", line) == 0
    assert {path.name: path.read_text() for path in (line / "kept").iterdir()} == {"requirements.txt": "mine"}


def test_a_full_disk_leaves_the_earlier_bundle_as_it_was(quick_bundle, tmp_path):
    line = shutil.copytree(quick_bundle, tmp_path / "line")
    before, limits = contents(line), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((RELEASED / "model.onnx").stat().st_size - 1, limits[1]))
    try:
        status = export(RELEASED / "model.onnx", "--bundle", line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and contents(line) == before


def test_int8_replaces_an_export_of_its_own_model_and_no_other(quick_bundle, tmp_path, capsys):
    own, other = shutil.copy(quick_bundle / "model.onnx", tmp_path / "a.onnx"), tmp_path / "b.onnx"
    shutil.copy(RELEASED / "model.onnx", other)
    flags = ["--int8", "--max-ap-loss", 3, "--output"]
    assert [export(quick_bundle / "model.onnx", *flags, path) for path in (own, own, other)] == [0, 0, 1]
    assert "would be lost" in capsys.readouterr().err
    assert other.read_bytes() == (RELEASED / "model.onnx").read_bytes()


def test_int8_does_not_replace_the_float_model_that_it_is_made_of(quick_bundle, tmp_path, capsys):
    line = shutil.copytree(quick_bundle, tmp_path / "line")
    for place in (["--bundle", line], ["--output", line / "model.onnx"]):
        assert export(line / "model.onnx", "--int8", *place) == 1
        assert "would lose its float weights" in capsys.readouterr().err


def test_a_bundle_of_the_last_release_keeps_its_edited_rule(tmp_path):
    line = shutil.copytree(RELEASED.with_name("2ae794a") / "bundle", tmp_path / "line")
    (line / "rule.json").write_text(json.dumps(read_json(line / "rule.json") | {"threshold": 0.0625}))
    assert export(line / "model.onnx", "--bundle", line) == 0
    assert Inspector(line).rule.threshold == 0.0625


def test_a_released_onnx_file_becomes_a_bundle(tmp_path):
    assert export(RELEASED / "model.onnx", "--bundle", tmp_path) == 0
    assert len(Inspector(tmp_path).judge(RELEASED / "data/images/test/test_0001.png", 0).defects)


@pytest.mark.parametrize("threshold", [None, 0.5], ids=["today", "as released"])
def test_a_model_that_found_nothing_on_validation_gives_no_verdicts(
    quick_weights, tmp_path, capsys, threshold
):
    content = torch.load(quick_weights) | dict.fromkeys(["threshold", "recall_threshold"], threshold)
    content["rule"] = None
    if threshold:
        content = {key: content[key] for key in content if key != "rule"} | {"contreg_format_version": 1}
    torch.save(content, tmp_path / "a.pth")
    flags = ["--input", str(RELEASED / "data/images/test"), "--output", str(tmp_path / "out")]
    assert main(["predict", "--weights", str(tmp_path / "a.pth"), *flags]) == 1
    assert export(tmp_path / "a.pth", "--bundle", tmp_path / "bundle") == 1
    assert capsys.readouterr().err.count("a.pth has no threshold") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


def test_int8_is_checked_on_validation_and_finds_much_the_same(surfaces, bundle, tmp_path, capsys):
    assert export(bundle / "model.onnx", "--bundle", tmp_path, "--int8", "--max-ap-loss", 3) == 0
    assert "On 7 val images, AP is" in capsys.readouterr().out
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(tmp_path / "model.onnx").graph.node)
    floats, int8 = Inspector(bundle), Inspector(tmp_path)
    assert "INT8" in int8.rule.basis
    for path in surfaces.glob("images/test/*"):
        assert int8.judge(path).top_score == pytest.approx(floats.judge(path).top_score, abs=0.1)


def test_int8_passes_no_more_defective_parts_than_float(surfaces, quick_bundle, tmp_path, monkeypatch):
    def scoring_lower(*arguments):
        model = quantise(*arguments)
        next(node for node in model.graph.node if "scores" in node.output).output[0] = "unscaled"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.7), "factor"))
        model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], ["scores"]))
        return model

    floats = Inspector(quick_bundle)
    defective = [record.path for record in load_dataset(surfaces).splits["val"] if len(record.boxes)]
    # A threshold that the clearest defect just reaches.
    rule = AcceptanceRule(0.95 * max(floats.judge(path).top_score for path in defective))
    model = onnx.load(quick_bundle / "model.onnx")
    save_onnx(
        model, replace(floats.model.description, rule=rule).to_metadata({"iou": 0.5}), tmp_path / "a.onnx"
    )
    monkeypatch.setattr(quantising, "quantise", scoring_lower)
    assert export(tmp_path / "a.onnx", "--output", tmp_path / "b.onnx", "--int8", "--max-ap-loss", 3) == 0
    before, after = Inspector(tmp_path / "a.onnx"), Inspector(tmp_path / "b.onnx")
    assert 0.5 < after.rule.threshold / rule.threshold < 0.9
    escapes = [sum(own.judge(path).passed for path in defective) for own in (before, after)]
    assert escapes[1] <= escapes[0] < len(defective)


def test_int8_that_costs_too_much_is_not_written(quick_bundle, tmp_path, monkeypatch, capsys):
    # Ranges that are measured on padding alone clip every real activation.
    padding = [(np.zeros((1, 3, 64, 64), np.uint8), np.zeros((1, 2), np.int64))]
    monkeypatch.setattr(quantising, "_network_inputs", lambda *_: padding)
    assert export(quick_bundle / "model.onnx", "--output", tmp_path / "a.onnx", "--int8") == 1
    assert "loses more than --max-ap-loss 1," in capsys.readouterr().err
    assert (
        export(quick_bundle / "model.onnx", "--bundle", tmp_path, "--int8", "--data", tmp_path / "absent")
        == 1
    )
    assert "--data" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
