import json
from pathlib import Path

import pytest

from contreg_d2.config.loading import load_as_of
from contreg_d2.errors import UserError
from contreg_d2.study.jobs import Job, as_request
from contreg_d2.study.plan import Plan
from contreg_d2.study.running import list_runs, train_all
from contreg_d2.study.spec import load_study
from tests.report.fabricated import make_truth, write_run

STUDIES = Path(__file__).parents[2] / "configs/studies"
SEARCH = """
SEEDS: [0, 1]
ARMS:
  baseline: {CONFIG: quick/baseline.yaml}
  diff:
    CONFIG: quick/diff.yaml
    SEARCH: {MODEL.CONTINUITY.WEIGHT: [1, 2, 4]}
"""


def plan_of(folder, text, *overrides):
    (folder / "study.yaml").write_text(text)
    return Plan(load_study(folder / "study.yaml", ["OUTPUT_DIR", str(folder), *overrides]))


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_study_plans_a_folder_for_each_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("labelled", "good"):  # the data that good_parts.yaml names
        (tmp_path / "output/tiles" / name).mkdir(parents=True)
    *runs, _ = list_runs(Plan(load_study(path, ["OUTPUT_DIR", str(tmp_path / "study")])))
    assert len(set(runs)) == len(runs) >= 6
    assert not (tmp_path / "study").exists()


def test_a_search_chooses_on_validation_only(tmp_path):
    plan = plan_of(tmp_path, SEARCH)
    arm = plan.arms[1]
    for job, (on_val, on_test) in zip(plan.trials, [(50, 90), (60, 10), (55, 95)], strict=True):
        assert plan.choice(arm) is None
        write_run(job.folder, make_truth(), [], scores={"val": on_val, "test": on_test})
    jobs = plan.reported_jobs(arm).values()
    assert [(job.request["SEED"], job.request["MODEL.CONTINUITY.WEIGHT"]) for job in jobs] == [(0, 2), (1, 2)]


def test_a_folder_is_reused_only_for_the_same_config(tmp_path):
    def first_job(*overrides):
        plan = plan_of(tmp_path, SEARCH, *overrides)
        job = plan.reported_jobs(plan.arms[0])[0]
        job.prepare()
        return job.folder

    original, changed = first_job(), first_job("SOLVER.BASE_LR", "0.1")
    assert changed != original
    assert (first_job(), first_job("SOLVER.BASE_LR", "1e-1")) == (original, changed)


def test_a_study_that_the_first_release_began_keeps_its_recipes_and_its_runs(tmp_path):
    def jobs():
        plan = plan_of(tmp_path, "{SEEDS: [0, 1], ARMS: {dense: {CONFIG: dense/r18_baseline.yaml}}}")
        return plan.reported_jobs(plan.arms[0])

    today, released = jobs()[0], as_request(load_as_of(0, "dense/r18_baseline.yaml"))
    keys = json.loads((STUDIES.parents[1] / "tests/released/6a64689/keys.json").read_bytes())
    Job(
        today.folder, {key: released[key] for key in keys if key != "OUTPUT_DIR"} | {"CONTREG_VERSION": 1}
    ).prepare()
    for _ in range(2):
        old, new = jobs().values()
        old.prepare(), new.prepare()
        assert (old.folder, new.folder.name) == (today.folder, "seed1")
        assert new.request | {"SEED": 0} == old.request == released != today.request


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEARCH + "SEARCH_SEEDS: [1]", "overlap"),
        (SEARCH + "SEDS: [1]", "did you mean SEEDS"),
        (SEARCH + "BASELINE: none", "not one of the arms"),
        (SEARCH + "AXES: {DATASETS.TRAIN_FRACTION: [0.5, 25]}", "TRAIN_FRACTION must be"),
        (SEARCH + "AXES: {SOLVER.EPOCHS: [1, 1.0]}", "repeats a value"),
        (SEARCH + f"AXES: {{SOLVER.EPOCHS: {list(range(1, 2000))}}}", "past the limit"),
        (SEARCH + "FOLDS: 2", "from 3 up"),
        (SEARCH + "FOLDS: 3", "each fold needs as many seeds"),
        (SEARCH.replace("SEEDS: [0, 1]", "FOLDS: 3"), "would choose on test images"),
        (SEARCH + "SET: {DATASETS.FOLDS: 3}", "its own key FOLDS"),
        (SEARCH + "MINUTES: .nan", "MINUTES must be"),
        (SEARCH + "MINUTES: 5\nSET: {SOLVER.MAX_ITER: 9}", "the same time"),
        (SEARCH + "STUDY_VERSION: 2", "needs a newer"),
        ("SOLVER: {EPOCHS: 1}", "not a study file"),
    ],
    ids=range(14),
)
def test_a_bad_study_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=f"study.yaml.*{message}"):
        plan_of(tmp_path, text)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ("dense/r18", "MODEL.CONTINUITY.DETECTOR"),
        ("dense/r18", "MODEL.META_ARCHITECTURE"),
        ("dense/r18", "MODEL.CONTINUITY.METHOD"),
        ("dense/r18", "MODEL.BACKBONE.NAME"),
        ("dense/r18", "MODEL.TIMM.NAME"),
        ("dense/r18", "DATASETS.FORMAT"),
        ("yolo11/n", "MODEL.YOLO.NAME"),
    ],
)
def test_a_name_that_does_not_exist_is_refused_before_any_run(tmp_path, config, key):
    with pytest.raises(UserError, match=r"arm a: .*nope"):
        plan_of(tmp_path, f"ARMS: {{a: {{CONFIG: {config}_baseline.yaml}}}}", key, "nope")


def test_equal_minutes_override_each_configs_own_length(tmp_path):
    plan = plan_of(tmp_path, SEARCH.replace("quick/baseline", "yolo11/m_baseline"), "MINUTES", "2.5")
    for job in [*plan.trials, *plan.reported_jobs(plan.arms[0]).values()]:
        keys = ("MAX_MINUTES", "MAX_ITER", "PATIENCE_EPOCHS")
        assert [job.request[f"SOLVER.{key}"] for key in keys] == [2.5, 0, 0]


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "DATASETS.PATH", "DATASETS.GOOD"])
def test_a_missing_file_is_refused_by_a_dry_run_and_before_any_run(tmp_path, key):
    plan = plan_of(tmp_path, SEARCH, "DATASETS.PATH", str(tmp_path), key, str(tmp_path / "lost.pth"))
    for start in (list_runs, lambda plan: train_all(plan, None)):
        with pytest.raises(UserError, match=f"{key} .*lost.pth: no such"):
            start(plan)


def test_a_study_fits_a_surface_model_only_where_it_is_asked_for(tmp_path):
    (tmp_path / "own.yaml").write_text("_BASE_: dense/r18_baseline.yaml\nMODEL: {SURFACE: {ENABLED: True}}")
    arms = """
SEEDS: [0, 1]
ARMS:
  baseline: {CONFIG: dense/r18_baseline.yaml}
  by_key: {CONFIG: dense/r18_baseline.yaml, SET: {MODEL.SURFACE.ENABLED: True}}
  by_file: {CONFIG: own.yaml}
"""
    plan = plan_of(tmp_path, arms)
    enabled = [plan.reported_jobs(arm)[0].request["MODEL.SURFACE.ENABLED"] for arm in plan.arms]
    assert enabled == [False, True, True]
