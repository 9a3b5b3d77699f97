import pytest

from tests.surface.small import fit, small_dinov2, write_parts


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """The folder of a DINOv2 with two narrow blocks of random weights."""
    folder = tmp_path_factory.mktemp("dinov2")
    small_dinov2().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def sorted_run(dinov2, tmp_path_factory):
    """The folder of a surface model that learnt from OK and NG folders. No test may change it."""
    root = tmp_path_factory.mktemp("sorted")
    for seed, split in enumerate(("train", "val", "test")):
        write_parts(root / "data" / split / "OK", 20, seed)
        write_parts(root / "data" / split / "NG", 8, 10 + seed, spot=True)
    fit(root / "data", root / "run", dinov2)
    return root / "run"
