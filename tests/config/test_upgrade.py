import json
from pathlib import Path

import pytest
from detectron2.config import get_cfg
from detectron2.modeling import build_model

from contreg_d2.config import add_contreg_config, load_config
from contreg_d2.config.defaults import default_config
from contreg_d2.config.loading import config_from_text, load_as_of
from contreg_d2.config.upgrade import CHANGES, DEFAULTS
from contreg_d2.engine import train
from contreg_d2.errors import UserError
from contreg_d2.schema.values import flatten
from tests.tiny import read_json

RELEASED = Path(__file__).parents[1] / "released"


def values(cfg):
    return json.loads(json.dumps(dict(flatten(cfg))))


def test_the_table_of_changes_has_todays_values():
    for name, changes in (entry for recipes in CHANGES.values() for entry in recipes.items()):
        today = values(default_config() if name == DEFAULTS else load_config(name))
        assert {key: today[key] for key in changes} == {key: pair[1] for key, pair in changes.items()}


@pytest.mark.parametrize(("version", "release"), [(0, "6a64689"), (1, "2ae794a")])
def test_the_table_has_every_default_that_has_changed(tmp_path, version, release):
    (tmp_path / "empty.yaml").touch()
    then, now = (
        read_json(RELEASED / release / "keys.json"),
        values(load_as_of(version, tmp_path / "empty.yaml")),
    )
    assert {key for key in then if now[key] != then[key]} == {"CONTREG_VERSION", "OUTPUT_DIR"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("auto", -1, 0.6)),
        ("CONTREG_VERSION: 1", ("centre", 0, 0)),
        ("CONTREG_VERSION: 1\nINPUT: {TILING: {WINDOW: 640}}", ("centre", 640, 0)),
        ("CONTREG_VERSION: 1\n_BASE_: dense/r18_mc.yaml", ("auto", -1, 0.6)),
        (f"_BASE_: [dense/r18_mc.yaml, {RELEASED}/6a64689/finished/config.yaml]", ("centre", 0, 0)),
    ],
    ids=["no version", "version 1", "own value", "shipped base", "stored base"],
)
def test_a_file_has_the_defaults_of_the_version_that_it_states(tmp_path, text, expected):
    (tmp_path / "mine.yaml").write_text(text)
    cfg = load_config(tmp_path / "mine.yaml")
    assert expected == (cfg.MODEL.DENSE_HEAD.ASSIGNMENT, cfg.INPUT.TILING.WINDOW, cfg.MODEL.DENSE.VOTE_IOU)
    assert cfg.CONTREG_VERSION == 2


def test_a_newer_version_is_refused_before_its_unknown_keys():
    with pytest.raises(UserError, match=r"^model.pth: format 3 needs a newer contreg_d2$"):
        config_from_text("NEW_KEY: 1\nCONTREG_VERSION: 3", "model.pth")
    cfg = default_config()
    cfg.CONTREG_VERSION = 3
    with pytest.raises(UserError, match="needs a newer contreg_d2"):
        train(cfg)


def test_detectron2s_loader_builds_a_stored_config_as_it_was_or_not_at_all():
    def build(release):
        cfg = get_cfg()
        add_contreg_config(cfg)
        cfg.merge_from_file(str(RELEASED / release / "finished/config.yaml"))
        cfg.MODEL.DEVICE = "cpu"
        return build_model(cfg).detector

    assert build("2ae794a").head.bins is not None
    with pytest.raises(UserError, match="load_config"):
        build("6a64689")
