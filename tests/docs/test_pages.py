"""The manual: its snippets run, its links lead somewhere, and its reference is whole."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from contreg_d2.config import load_config
from contreg_d2.data.dataset.synthetic import write_surface_dataset
from contreg_d2.engine import train
from tests.docs import snippets

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What `make demo` leaves, from so few images that every run in the manual takes seconds."""
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_surface_dataset(Path("output/demo/data"), counts=(16, 8, 8))
        for arm in ("baseline", "mc", "diff"):
            run = ["DATASETS.PATH", "output/demo/data", "OUTPUT_DIR", f"output/demo/{arm}"]
            train(load_config(f"quick/{arm}.yaml", [*run, "SOLVER.MAX_ITER", 40, "TEST.EVAL_PERIOD", 40]))
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.mark.parametrize("page", list(filter(snippets.blocks, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page, demo, monkeypatch):
    monkeypatch.chdir(demo)
    try:
        if any("register" in code for _, code in snippets.blocks(page)):  # which would last for good
            subprocess.run([sys.executable, "-P", snippets.__file__, page], check=True)
        else:
            snippets.run_page(page)
    finally:
        for path in set(demo.glob("output/*")) - {demo / "output/demo"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                link
            )


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_reference_has_what_each_public_module_exports():
    sections = re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", prose(ROOT / "docs/api.md"), re.M | re.S)
    assert len(sections) >= 8
    for name, text in sections:
        module, listed = (
            importlib.import_module(name),
            re.findall(r"`@?(\w+)", "".join(re.findall(r"^\|(.*?)\|", text, re.M))),
        )
        assert set(listed) == set(getattr(module, "__all__", listed)), name
        assert all(getattr(module, entry).__doc__ for entry in listed), name
