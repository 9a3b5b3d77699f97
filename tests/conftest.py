import os
import shutil

import pytest
from hypothesis import settings

# Tests run one to a core; subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def surfaces(tmp_path_factory):
    """A small COCO folder of 64 px images. No test may change it."""
    from contreg_d2.data.dataset.synthetic import write_surface_dataset

    root = tmp_path_factory.mktemp("surfaces")
    write_surface_dataset(root, counts=(16, 7, 7), size=64)
    return root


@pytest.fixture(scope="session")
def unlabelled(tmp_path_factory):
    """A folder of more images like those of `surfaces`, without labels. No test may change it."""
    from contreg_d2.data.dataset.synthetic import write_surface_dataset

    root = tmp_path_factory.mktemp("unlabelled")
    write_surface_dataset(root, counts=(12, 1, 1), size=64, seed=5)
    return root / "images/train"


@pytest.fixture(scope="session")
def finished_run(surfaces, tmp_path_factory):
    """The folder of a regularised run that is long enough to find some defects. No test may change it."""
    from tests.tiny import tiny_run

    folder = tmp_path_factory.mktemp("finished")
    tiny_run(surfaces, folder, {"SOLVER.MAX_ITER": 60, "SOLVER.BASE_LR": 0.01, "TEST.EVAL_PERIOD": 20})
    return folder


@pytest.fixture(scope="session")
def bundle(finished_run, tmp_path_factory):
    """The bundle of `finished_run`. No test may change it."""
    from contreg_d2.commands import main

    folder = tmp_path_factory.mktemp("bundle")
    assert main(["export", "--weights", str(finished_run / "model_best.pth"), "--bundle", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def quick_weights(finished_run, tmp_path_factory):
    """The best checkpoint of `finished_run` without flip averaging, for a far smaller graph."""
    from contreg_d2.runs.checkpoint import load_checkpoint, save_checkpoint
    from contreg_d2.schema.values import with_values

    path = shutil.copytree(finished_run, tmp_path_factory.mktemp("quick") / "run") / "model_best.pth"
    checkpoint = load_checkpoint(path)
    checkpoint.cfg = with_values(checkpoint.cfg, {"MODEL.DENSE.FLIP_AVERAGING": "off"})
    save_checkpoint(checkpoint, path)
    return path


@pytest.fixture(scope="session")
def quick_bundle(quick_weights, tmp_path_factory):
    """The bundle of `quick_weights`. No test may change it."""
    from contreg_d2.commands import main

    folder = tmp_path_factory.mktemp("quick_bundle")
    assert main(["export", "--weights", str(quick_weights), "--bundle", str(folder)]) == 0
    return folder
