import base64
import csv
import re
from xml.etree import ElementTree

import pytest

from contreg_d2.errors import UserError
from contreg_d2.files import read_json, write_json
from contreg_d2.report import write_comparison, write_run_report
from contreg_d2.report.comparison import Arm, Comparison
from contreg_d2.report.exports import latex, markdown
from contreg_d2.report.pages import write_report
from contreg_d2.report.tables import Table
from contreg_d2.runs.finished import DETECTOR_LOSS, Run
from tests.report.fabricated import make_detections, make_truth, write_run

NAMES = ("<b>x</b>", "=1+1", r"$\frac$", "_균열")
TRUTH = make_truth(classes=NAMES)


def plot_texts(page):
    plots = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [{text.strip() for text in ElementTree.fromstring(base64.b64decode(p)).itertext()} for p in plots]


def test_a_comparison_is_self_contained_and_keeps_names_as_text(tmp_path):
    scores = {"_base": [50, 60, 55], "=1+1": [55, 65.2, 59.9], "<i>y</i>": [51, 58, 55]}
    runs = {
        name: [
            write_run(
                tmp_path / f"{index}{seed}",
                TRUTH,
                make_detections(TRUTH),
                seed,
                {"test": score},
                regularised=index == 1,
            )
            for seed, score in enumerate(values)
        ]
        for index, (name, values) in enumerate(scores.items())
    }
    page = write_comparison(runs, tmp_path / "out", "_base").read_text(encoding="utf-8")
    assert "=1+1: helps. +5.0 AP50" in page and "collapsed" in page
    assert "<b>x" not in page and "<i>" not in page and "&lt;b&gt;x&lt;/b&gt;" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    gains, learning, collapse, precision = plot_texts(page)
    assert (
        "<i>y</i>" in gains
        and set(scores) <= learning
        and "p3: gradient ratio" in collapse
        and set(NAMES) <= precision
    )
    with (tmp_path / "out/summary.csv").open(encoding="utf-8") as stream:
        base, better, same = csv.DictReader(stream)
    assert (base["AP50_mean"], base["AP50_sd"], base["verdict"]) == ("55", "5", "")
    assert (better["arm"], better["verdict"]) == ("'=1+1", "helps")
    assert (same["gain"], same["verdict"]) == ("-0.333333", "cannot tell")
    assert r"55.0 $\pm$ 5.0" in (tmp_path / "out/tables.tex").read_text(encoding="utf-8")


def test_every_table_marks_a_collapse_and_gives_its_figures(tmp_path):
    runs = {
        name: [write_run(tmp_path / name, TRUTH, make_detections(TRUTH), regularised=name == "diff")]
        for name in ("base", "diff")
    }
    page = write_comparison(runs, tmp_path / "out", "base").read_text(encoding="utf-8")
    texts = {path.name: path.read_text(encoding="utf-8") for path in (tmp_path / "out").glob("[!.]*")}
    assert "diff †" in page and "base †" not in page and "diff †" in texts["gains.svg"]
    assert (
        texts["tables.md"].count("| diff †")
        == texts["tables.md"].count("†: the continuity loss collapsed")
        == 2
    )
    assert texts["tables.tex"].count(r"diff \dag{} &") == 2 and "†" not in texts["tables.tex"]
    assert r"diff & 30.0 & 0.80 & 1 of 1 \\" in texts["tables.tex"]
    for name, column, values in (
        ("summary", "collapsed_runs", ["0", "1"]),
        ("runs", "collapsed", ["", "p3"]),
    ):
        base, diff = csv.DictReader(texts[f"{name}.csv"].splitlines())
        assert [base[column], diff[column]] == values
        assert (diff["embedding_rank"], diff["gradient_ratio"], base["gradient_ratio"]) == ("30", "0.008", "")


def test_a_runs_page_shows_each_sources_figures(tmp_path):
    page = write_run_report(write_run(tmp_path, TRUTH, [], regularised=True)).read_text(encoding="utf-8")
    cells = " ".join(re.findall(r"<td[^>]*>([^<]*)", page))
    assert "p3 30.0 0.80 yes p4 40.0 2.20 no" in cells
    assert {"p5: effective rank", "p5: gradient ratio", "p5: scale", "1 %"} <= plot_texts(page)[1]


def test_a_run_without_detections_gets_its_page(tmp_path):
    page = write_run_report(write_run(tmp_path, TRUTH, [])).read_text(encoding="utf-8")
    assert "(missed)" in page and "_균열" in page and "Collapse" not in page
    assert len(plot_texts(page)) == 2


def test_the_plotted_loss_leaves_out_the_continuity_terms(tmp_path):
    plain, regularised = (
        Run(write_run(tmp_path / str(on), TRUTH, [], regularised=on)) for on in (False, True)
    )
    assert regularised.curves[DETECTOR_LOSS] == pytest.approx(plain.curves["total_loss"])


def test_markdown_and_latex_escape_names():
    table = Table("25 %", ["a_b", "n"], [["[x|<b>\n\\input{y}", "007"]])
    assert r"| \[x\|\<b\> \\input{y} | 007 |" in markdown(table)
    assert r"{[}x$|$$<$b$>$ \textbackslash{}input\{y\} & 007 \\" in latex(table)
    assert r"\caption{25 \%}" in latex(table)


def test_bad_folders_are_named(tmp_path):
    run = write_run(tmp_path / "run", TRUTH, [])
    with pytest.raises(UserError, match="same SEED"):
        write_comparison({"a": [run, run]}, tmp_path, "a")
    with pytest.raises(UserError, match="b is not one of the arms"):
        write_comparison({"a": [run]}, tmp_path, "b")
    with pytest.raises(UserError, match="not a finished run"):
        write_run_report(tmp_path)
    (run / "run.json").write_text("{")
    with pytest.raises(UserError, match=r"run\.json: not valid JSON"):
        write_run_report(run)


def test_control_characters_in_names_leave_every_file_valid(tmp_path):
    truth = make_truth(classes=("a\x01b\x00", "c\x0b\x1b\ufffe", "d\udc80"))
    runs = {
        name: [write_run(tmp_path / str(len(name)), truth, make_detections(truth))] for name in ("x", "y\x02")
    }
    for path in (write_comparison(runs, tmp_path / "out", "x"), write_run_report(runs["x"][0])):
        page = path.read_text(encoding="utf-8")
        assert "a\ufffdb\ufffd" in page and not re.search("[\x00-\x08\x0b-\x1f\ufffe]", page)
        assert {"a\ufffdb\ufffd", "d\ufffd"} <= plot_texts(page)[-1]
    assert "y\ufffd" in "".join(ElementTree.parse(tmp_path / "out/gains.svg").getroot().itertext())


def test_a_study_shows_the_scores_of_masks_and_can_go_by_them(tmp_path):
    runs = {}
    for name, values in {"base": [40, 42, 44], "better": [50, 52.5, 53.5]}.items():
        runs[name] = [write_run(tmp_path / f"{name}{n}", TRUTH, make_detections(TRUTH), n) for n in range(3)]
        for folder, value in zip(runs[name], values, strict=True):
            segm = dict.fromkeys(("AP", "AP50", "AP75", "mIoU", "defect_mIoU"), value) | {"per_class": {}}
            results = read_json(folder / "results.json")
            write_json(
                folder / "results.json", {split: own | {"segm": segm} for split, own in results.items()}
            )
    arms = [Arm(name, dict(enumerate(map(Run, folders)))) for name, folders in runs.items()]
    page = write_report(Comparison("", arms, "base", "segm.mIoU"), tmp_path / "out").read_text(
        encoding="utf-8"
    )
    assert "better: helps. +10.0 segm.mIoU" in page and "42.0 ± 2.0" in page
    with (tmp_path / "out/summary.csv").open(encoding="utf-8") as stream:
        assert [row["segm.mIoU_mean"] for row in csv.DictReader(stream)] == ["42", "52"]
    assert "test_segm.AP50" in (tmp_path / "out/runs.csv").read_text(encoding="utf-8")
    assert "segm.mIoU" in write_run_report(runs["base"][0]).read_text(encoding="utf-8")
