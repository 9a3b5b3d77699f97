from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from contreg_d2.commands import main
from contreg_d2.continuity import region_weights
from contreg_d2.data.dataset.folder import load_dataset
from contreg_d2.data.records import Category, ImageRecord
from contreg_d2.inference import Detections
from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
from contreg_d2.runtime.acceptance import AcceptanceRule
from contreg_d2.schema.values import with_values
from contreg_d2.visualization.figure import draw_figure
from contreg_d2.visualization.probe import Probe, mark_outcomes, shared_maps, worst_errors
from tests.tiny import tiny_run


@pytest.fixture(scope="module")
def both(surfaces, finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    tiny_run(surfaces, folder, config="dense/r18_baseline.yaml")
    return [folder / "model_best.pth", finished_run / "model_best.pth"]


def test_the_command_draws_the_images_and_names_what_it_cannot_find(both, tmp_path, capsys):
    command = ["visualize", "--weights", *map(str, both), "--output", str(tmp_path)]
    assert main([*command, "--images", "test_0002", "--maps", "p3"]) == 0
    assert Image.open(tmp_path / "01_test_0002.png").width == 1400
    for flags, message in [
        (["--maps", "p9"], "share are res3, res4"),
        (["--images", "x"], "x: no such image"),
    ]:
        assert main([*command, *flags]) == 1
        assert message in capsys.readouterr().err


def test_panels_show_the_real_weights_and_share_their_scales(both, surfaces):
    probes, dataset = [Probe(path) for path in both], load_dataset(surfaces)
    record = next(record for record in dataset.splits["val"] if len(record.boxes))
    views = [probe.look(record, dataset.categories, shared_maps(probes, None)) for probe in probes]
    assert list(views[0].maps) == ["res3", "p3", "p4", "p5"]
    figure = draw_figure("$x^$", views)
    panels = {axes.get_title(): axes.images[0] for axes in figure.axes if axes.images}
    expected = region_weights([torch.tensor(record.boxes)], (64, 64), (8, 8), 0.3)[0]
    np.testing.assert_allclose(panels["B: p3 weights"].get_array(), expected, atol=1e-6)
    assert "B: p3 discrepancy" in panels and "A: p3 discrepancy" not in panels
    for kind in ("features", "roughness"):
        pair = [panels[f"{letter}: p3 {kind}"] for letter in "AB"]
        top = max(panel.get_array().max() for panel in pair)
        assert pair[0].get_clim() == pair[1].get_clim() == (0, top)


def test_misses_and_false_alarms_are_told_apart_by_class_name():
    pit, dent = Category(1, "pit"), Category(2, "dent")
    boxes = np.array([[0, 0, 10, 10], [20, 20, 30, 30]], float)
    record = ImageRecord(1, Path("a"), "a", 40, 40, boxes, np.array([0, 1]), np.zeros(2, bool))
    found = Detections(boxes[[0, 0, 1]], np.array([0.9, 0.8, 0.7]), np.array([1, 1, 1]), [dent, pit])
    marks = mark_outcomes(record, [pit, dent], found)
    assert {outcome: [text for _, text in entries] for outcome, entries in marks.items()} == {
        "found": [""],
        "missed": ["dent"],
        "correct": ["pit 0.90"],
        "false alarm": ["pit 0.80", "pit 0.70"],
    }


def test_a_tiled_models_maps_lie_on_the_worst_error_at_the_models_scale(finished_run, surfaces, tmp_path):
    checkpoint, dataset = load_checkpoint(finished_run / "model_best.pth"), load_dataset(surfaces)
    cfg = with_values(checkpoint.cfg, {"INPUT.TILING.MODE": "on", "INPUT.TILING.SCALE": 0.5})
    save_checkpoint(replace(checkpoint, cfg=cfg, rule=AcceptanceRule(1)), tmp_path / "tiled.pth")
    pixels = np.random.default_rng(0).integers(100, 156, (300, 400), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    box = np.array([[280.0, 180, 320, 220]])
    record = ImageRecord(
        1, tmp_path / "wide.png", "wide.png", 400, 300, box, np.array([0]), np.zeros(1, bool)
    )
    clean = next(record for record in dataset.splits["test"] if not len(record.boxes))
    probe = Probe(tmp_path / "tiled.pth")
    [(worst, centre)] = worst_errors([probe], [clean, record], dataset.categories).items()
    assert worst is record and centre.tolist() == [300, 200]

    view = probe.look(record, dataset.categories, ["p3"], centre + 10)
    assert view.window == (246, 146, 374, 274) and view.crop.shape[:2] == (64, 64)
    expected = region_weights([torch.tensor((box - [246, 146, 246, 146]) / 2)], (64, 64), (8, 8), 0.3)[0]
    np.testing.assert_allclose(view.maps["p3"]["weights"], expected, atol=1e-6)
    assert "input" in [axes.get_title() for axes in draw_figure("", [view, view]).axes]


def test_a_later_page_is_named_and_its_defects_are_not_drawn_on_the_first(both, surfaces, tmp_path):
    probe, dataset = Probe(both[1]), load_dataset(surfaces)
    records = sorted(dataset.splits["test"], key=lambda record: probe.rule.score(probe.observe(record)))
    first, last = (Image.open(record.path) for record in (records[0], records[-1]))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[last])
    view = probe.look(replace(records[0], path=tmp_path / "a.tif"), dataset.categories, ["p3"])
    assert view.verdict == "fail on page 2" and not view.marks["correct"] + view.marks["false alarm"]


def test_the_command_replaces_its_own_pictures_and_no_others(both, surfaces, tmp_path, capsys):
    def draw(name, output=tmp_path):
        flags = ["--images", name, "--maps", "p3", "--output", str(output)]
        return main(["visualize", "--weights", str(both[0]), *flags])

    (tmp_path / "01_test_0001.png").write_text("mine")
    assert draw("test_0002") == draw("test_0003") == 0
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["01_test_0001.png", "01_test_0003.png"]
    assert draw("test_0001") == 1
    assert [path.read_text() for path in tmp_path.glob("*.png")] == ["mine"]
    assert draw("test_0001", surfaces / "seen") == 1 and "among the data" in capsys.readouterr().err
