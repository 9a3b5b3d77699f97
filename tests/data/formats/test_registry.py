import pytest

from contreg_d2.commands import main
from contreg_d2.config import load_config
from contreg_d2.config.datasets import load_data
from contreg_d2.data import formats
from tests.data.exports import contents, export, refusal, write, write_image


@pytest.fixture
def own_format():
    @formats.register_format("marks", lambda tree: tree.ending(".marks"))
    def read(tree, files, findings):
        entries = []
        for file in files:
            with findings.reading(file):
                boxes = [formats.Box((1, 2, 8, 9), name) for _, name in tree.read_lines(file)]
                entries.append(formats.Entry(tree.image_for(file), file, boxes))
        return formats.Labels(entries, formats.categories_by_name(entries))

    yield read
    del formats.registry.FORMAT_REGISTRY["marks"]


@pytest.mark.parametrize("format", ["auto", "marks"])
def test_a_registered_format_works_in_configs_and_in_inspect(own_format, tmp_path, capsys, format):
    root = write_image(tmp_path / "set/a.png").parent
    write(root / "a.marks", "pit")
    cfg = load_config("quick/baseline.yaml", ["DATASETS.PATH", str(root), "DATASETS.FORMAT", format])
    assert contents(load_data(cfg, None)) == {"a.png": [("pit", 1, 2, 8, 9)]}
    assert main(["inspect", str(root), "--format", format, "--output", str(tmp_path / "sheet.png")]) == 0
    assert "Format: marks" in capsys.readouterr().out


def test_it_is_weighed_against_the_others(own_format, tmp_path):
    write(export(tmp_path, "voc") / "images/c.marks", "pit")
    assert "marks (images/c.marks)" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["coco", "auto", "two words"])
def test_a_name_must_be_free(own_format, name):
    with pytest.raises(ValueError, match="not taken"):
        formats.register_format(name, lambda tree: [])(own_format)
