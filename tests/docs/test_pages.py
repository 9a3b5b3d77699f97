"""The manual's text: its links lead somewhere, its flags and keys exist, and its reference is whole."""

import argparse
import importlib
import re
from pathlib import Path

import pytest

from contreg_d2.commands import COMMANDS
from contreg_d2.config.defaults import default_config
from contreg_d2.schema.values import flatten
from tests.docs import snippets

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_the_pages_that_the_code_names_exist():
    folders = ("contreg_d2", "configs", "datasets", "examples", "scripts", "tools")
    files = [
        path
        for folder in folders
        for end in ("py", "yaml", "md")
        for path in ROOT.glob(f"{folder}/**/*.{end}")
    ]
    named = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_commands_that_are_not_run_have_valid_flags():
    lines = [
        w for page in PAGES for _, code in snippets.blocks(page, "bash") for w in snippets.commands(code)
    ]
    calls = [words[words.index("contreg") + 1 :] for words in lines if "contreg" in words[:2]]
    assert len(calls) > 5
    for name, *arguments in calls:
        assert name in COMMANDS
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"contreg_d2.commands.{name}").add_arguments(parser)
        parser.parse_intermixed_args(arguments)


def test_every_key_that_is_named_exists():
    keys = [f"{key}." for key, _ in flatten(default_config())]
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = set(
        re.findall(r"\b(?:DATASETS|DATALOADER|INPUT|MODEL|SOLVER|TEACHER|TEST)(?:\.[A-Z_0-9]+)+", text)
    )
    assert named and [name for name in named if not any(key.startswith(f"{name}.") for key in keys)] == []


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
