import shutil

import pytest

from contreg_d2.data.dataset.fingerprint import fingerprint
from contreg_d2.data.dataset.folder import load_dataset
from tests.data.exports import export, write, write_image


def of(root):
    return fingerprint(load_dataset(root / "data", good=root / "fine"))


@pytest.fixture
def root(tmp_path):
    export(tmp_path / "here/data", "voc")
    write_image(tmp_path / "here/fine/x.png")
    return tmp_path / "here"


def test_it_survives_a_copy(root, tmp_path):
    assert of(shutil.copytree(root, tmp_path / "there", copy_function=shutil.copy)) == of(root)


@pytest.mark.parametrize(
    ("old", "new"), [("<xmax>10<", "<xmax>10.01<"), ("scratch", "pit"), ("scratch", "cut")]
)
def test_it_notices_a_label(root, old, new):
    before, label = of(root), root / "data/labels/b.xml"
    write(label, label.read_text().replace(old, new))
    assert "labels" in of(root).differences(before)


@pytest.mark.parametrize(("file", "part"), [("data/images/c.png", "images"), ("fine/x.png", "good")])
def test_it_notices_an_image(root, tmp_path, file, part):
    before = of(root)
    shutil.copy(write_image(tmp_path / "other.png"), root / file)
    assert of(root).differences(before) == [part]
