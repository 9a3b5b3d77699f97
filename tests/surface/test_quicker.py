"""A surface model on the other back ends."""

from contreg_d2.commands import main
from contreg_d2.inference import int8
from contreg_d2.inference.export import export
from contreg_d2.runtime import Inspector
from contreg_d2.runtime.backends import BACKENDS, Backend
from contreg_d2.scoring.quantising import Trials


def test_its_graph_follows_the_back_end_and_keeps_the_verdicts(sorted_run, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_LARGE", 1000)
    export(sorted_run / "model_best.pth", tmp_path / "a.onnx")
    trials = Trials(tmp_path / "a.onnx", sorted_run / "model_best.pth", None, 1, tmp_path)
    for backend in (own for own in BACKENDS[1:4] if not own.obstacle()):
        inspector = trials.inspector(backend)
        check = trials.check(backend, inspector)
        assert inspector.model.surface_graph.backend == backend
        assert (check.moved < 1e-3) == (backend == Backend("OpenVINO")) and not check.new_escapes
        if backend.precision == "float32":
            assert not check.changed and not check.loss(1)


def test_a_model_without_a_detector_gets_its_quickest_bundle(sorted_run, tmp_path, capsys):
    flags = ["--weights", str(sorted_run / "model_best.pth"), "--bundle", str(tmp_path), "--fastest"]
    assert main(["export", *flags]) == 0
    assert "it is only for a detector" in capsys.readouterr().out
    assert not any(Inspector(tmp_path).judge(path).passed for path in sorted_run.parent.glob("data/val/NG/*"))
