import shutil

from contreg_d2.commands import main
from contreg_d2.report import write_run_report
from tests.tiny import read_json, tiny_run


def test_one_key_takes_the_rates_out_of_results_console_and_pages(
    finished_run, surfaces, tmp_path, capsys, caplog
):
    caplog.set_level("INFO")
    changes = {
        "TEST.PART_RATES": False,
        "MODEL.WEIGHTS": finished_run / "model_best.pth",
        "SOLVER.MAX_ITER": 1,
    }
    results = tiny_run(surfaces, tmp_path / "run", changes)
    assert results["test"]["parts"] is None and results["test"]["AP50"] > 0
    weights = str(tmp_path / "run/model_best.pth")
    assert main(["evaluate", "--weights", weights, weights, "--output", str(tmp_path / "both")]) == 0
    assert "AP50" in read_json(tmp_path / "both/difference.json")["test"]
    pages = [write_run_report(tmp_path / "run"), tmp_path / "both/report.html"]
    for text in (caplog.text, capsys.readouterr().out, *(page.read_text(encoding="utf-8") for page in pages)):
        assert "escape rate" not in text.lower() and "stopped rate" not in text.lower()
    assert "Escape rate on test" in write_run_report(
        shutil.copytree(finished_run, tmp_path / "usual")
    ).read_text(encoding="utf-8")
