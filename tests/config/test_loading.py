import json
import re
from pathlib import Path

import pytest
from detectron2.config import get_cfg

from contreg_d2.config import load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.config.loading import config_from_text
from contreg_d2.errors import UserError
from contreg_d2.schema.values import flatten

ROOT = Path(__file__).parents[2]


def test_later_bases_then_the_file_then_the_overrides_win(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "_BASE_: [dense/r18_baseline.yaml, base/mc.yaml]\nSOLVER: {BASE_LR: 1e-3, EPOCHS: 3}\nTEST:"
    )
    cfg = load_config(path, ["SOLVER.EPOCHS", "7", "INPUT.TILING.MODE", "on", "DATASETS.PATH", "2024"])
    assert (cfg.MODEL.CONTINUITY.DETECTOR, cfg.MODEL.CONTINUITY.METHOD) == ("DenseDetector", "mc")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.EPOCHS) == (0.001, 7.0)
    assert (cfg.INPUT.TILING.MODE, cfg.DATASETS.PATH) == ("on", "2024")
    assert json.dumps(config_from_text(cfg.dump(), "stored")) == json.dumps(cfg)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "DATASETS:\n  PATH: 불량\nINPUT:\n  TILING: {MODE: off}\n", encoding=encoding, newline="\r\n"
    )
    cfg = load_config(path)
    assert (cfg.DATASETS.PATH, cfg.INPUT.TILING.MODE) == ("불량", "off")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("SOLVER.BASELR 0.1", "did you mean SOLVER.BASE_LR?"),
        ("SOLVER 1", "SOLVER is a group of keys"),
        ("SEED", "SEED has no partner"),
        ("SOLVER.MAX_ITER 1.5", "SOLVER.MAX_ITER must be a whole number"),
        ("SOLVER.BASE_LR -1", "SOLVER.BASE_LR must be above 0"),
        ("DATASETS.TRAIN_FRACTION 25", "above 0 and at most 1"),
        ("MODEL.CONTINUITY.GAMMA 2", "MODEL.CONTINUITY.GAMMA must be between 0 and 1"),
        ("MODEL.CONTINUITY.METHOD both", "MODEL.CONTINUITY.METHOD must be one of"),
        ("MODEL.META_ARCHITECTURE Detr", "needs MODEL.META_ARCHITECTURE ContinuityDetector"),
        ("INPUT.SIZE 200", "a multiple of 32"),
        ("INPUT.MIN_SIZE_TEST 200", "use INPUT.SIZE"),
        ("MODEL.RESNETS.NORM bn", "MODEL.RESNETS.NORM must be one of BN"),
        ("MODEL.RESNETS.DEPTH 19", "MODEL.RESNETS.DEPTH must be one of 18"),
        ("MODEL.CONTINUITY.DETECTOR Nope", "unknown detector Nope"),
        ("MODEL.CONTINUITY.DETECTOR Yolo MODEL.YOLO.NAME nope", "MODEL.YOLO.NAME must be one of"),
        ("MODEL.CONTINUITY.KERNEL_1D 4", "MODEL.CONTINUITY.KERNEL_1D must be odd"),
        ("MODEL.TIMM.OUT_FEATURES [res3", "not valid YAML"),
        ("PLUGINS [absent_plugin]", "--plugin absent_plugin"),
        ("INPUT.AUGMENT.SCALE [2,1]", "[smallest, largest]"),
    ],
)
def test_a_mistake_is_one_line(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        load_config("quick/diff.yaml", overrides.split())
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SEED: [", "not valid YAML"),
        ("- SEED", "expected keys with values"),
        ("_BASE_: mine.yaml", "refer to each other"),
        ("CONTREG_VERSION: 3", "needs a newer contreg_d2"),
        ("SEED: " + "[" * 5000, "nested deeper"),
        ("#" * 200_000, "larger than the limit"),
        ("A: &a [*a]", "aliases expand"),
        ("SEED: !!python/object/apply:os.mkdir [MARK]", "not valid YAML"),
        ("SOLVER: {EPOCHS: 1}\nSOLVER: {BASE_LR: 1}", "SOLVER appears again on line 2"),
        ("SEED: __import__('os').mkdir('MARK')", "must be a whole number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_and_runs_no_code(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text.replace("MARK", str(tmp_path / "mark")))
    with pytest.raises(UserError, match=f"mine.yaml: .*{message}"):
        load_config(tmp_path / "mine.yaml")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("text", ["[res3,res4]", "['res3', 'res4']", "('res3','res4')"])
def test_a_list_on_the_command_line_may_be_written_as_in_a_file(text):
    assert load_config("dense/r18_mc.yaml", ["MODEL.TIMM.OUT_FEATURES", text]).MODEL.TIMM.OUT_FEATURES == [
        "res3",
        "res4",
    ]


@pytest.mark.parametrize("name", ["2024-13-45", "2024-12-01", "1e3", "(1, 2)", "None"])
def test_a_folders_name_stays_text(tmp_path, name):
    (tmp_path / "mine.yaml").write_text(f"OUTPUT_DIR: {name}")
    assert name == load_config(tmp_path / "mine.yaml").OUTPUT_DIR


def test_the_docs_name_every_key_that_this_project_adds():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    added = dict(flatten(default_config())).keys() - dict(flatten(get_cfg())).keys()
    assert [key for key in sorted(added) if not re.search(rf"[`.]{key.rpartition('.')[2]}`", text)] == []
