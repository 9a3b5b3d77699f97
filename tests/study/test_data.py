import shutil
from itertools import chain

import pytest

from contreg_d2.config.datasets import load_data
from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.runs.folder import RunFolder
from contreg_d2.study.jobs import as_config
from contreg_d2.study.plan import Plan
from contreg_d2.study.running import train_all
from contreg_d2.study.spec import load_study
from tests.data.exports import Sample, export, write
from tests.study.studies import write_study

NAMES = [f"images/{number:02}.png" for number in range(30)]
BY_HAND = {"train": NAMES[:18], "val": NAMES[18:24], "test": NAMES[24:]}


def add_images(data, numbers):
    return export(data, "voc", [Sample(f"{number:02}.png", [("pit", 1, 1, 5, 5)]) for number in numbers])


@pytest.fixture
def data(tmp_path):
    return add_images(tmp_path / "data", range(30))


def plan(data, arms="a", *overrides):
    path = write_study(data.parent, data, {arm: {"CONFIG": "quick/baseline.yaml"} for arm in arms})
    return Plan(load_study(path, overrides))


def finish(job, splits=None):
    """Leave what a finished run stores of its data, without training. Returns its splits."""
    folder, cfg = RunFolder(job.folder), as_config(job.request)
    dataset = load_data(cfg, splits or folder.given_data().splits, quiet=True)
    folder.begin(cfg, dataset, fingerprint(dataset))
    write(folder.results, "{}")
    return folder.saved_splits()


def finish_first(study, splits):
    job = next(iter(study.reported_jobs(study.arms[0]).values()))
    job.prepare()
    finish(job, splits)


def run(study, after_each=lambda: None):
    """The splits of each run that the study had left, by its folder."""
    splits = {}

    def executor(jobs):
        for job in jobs:
            splits[f"{job.folder.parent.name}/{job.folder.name}"] = finish(job)
            after_each()
            yield job, ""

    train_all(study, executor)
    return splits


def test_more_seeds_and_arms_get_the_split_of_a_stored_run(data):
    finish_first(plan(data), BY_HAND)
    assert run(plan(data, "ab", "SEEDS", "[3, 4]")) == dict.fromkeys(
        ["a/seed4", "b/seed3", "b/seed4"], BY_HAND
    )


def test_the_remaining_folds_fit_those_that_a_stored_run_used(data):
    keys = ["FOLDS", "5", "SEEDS", "[0, 1, 2, 3, 4]"]
    finish_first(plan(data, "a", *keys), BY_HAND)
    turns = [BY_HAND, *run(plan(data, "a", *keys)).values()]
    assert sorted(chain(*(turn["test"] for turn in turns))) == NAMES
    assert [turn["val"] for turn in turns] == [turn["test"] for turn in turns[1:] + turns[:1]]
    assert list(run(plan(data, "ab", *keys)).values()) == turns


def test_images_that_arrive_during_a_study_join_none_of_its_runs(data):
    first, second = run(plan(data, "ab"), lambda: add_images(data, range(30, 35))).values()
    assert first == second
    assert sorted(chain(*second.values())) == NAMES


@pytest.mark.parametrize("change", ["added", "removed", "moved"])
def test_a_run_on_other_images_or_other_splits_of_the_users_is_trained_anew(data, change):
    for split, names in BY_HAND.items():
        write(data / f"{split}.txt", "\n".join(names))
    assert run(plan(data)) == {"a/seed3": BY_HAND}
    wanted = {
        "added": BY_HAND | {"test": [*NAMES[24:], "images/30.png"]},
        "removed": BY_HAND | {"test": NAMES[24:-1]},
        "moved": BY_HAND | {"train": NAMES[:19], "val": NAMES[19:24]},
    }[change]
    shutil.rmtree(data)
    add_images(data, range(sum(map(len, wanted.values()))))
    for split, names in wanted.items():
        write(data / f"{split}.txt", "\n".join(names))
    assert run(plan(data)) == {"a/seed3-2": wanted}


def test_a_run_stores_the_part_of_each_image_that_has_one(data):
    shutil.copy(data / "images/03.png", data / "images/17.png")
    run(plan(data))
    parts = RunFolder(data.parent / "runs/a/seed3").saved_parts()
    assert parts == dict.fromkeys(["images/03.png", "images/17.png"], "images/03.png")
