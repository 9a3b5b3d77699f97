import ast
import re
import runpy
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import setuptools

ROOT = Path(__file__).parents[1]


def imported_packages():
    for path in ROOT.glob("contreg_d2/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def plain(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")


def test_setup_lists_what_the_package_imports(monkeypatch):
    declared = {}
    monkeypatch.setattr(setuptools, "setup", declared.update)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    listed = set(map(plain, declared["install_requires"] + declared["extras_require"]["all"]))
    providers = packages_distributions()
    foreign = set(imported_packages()) - sys.stdlib_module_names - {"contreg_d2"}
    assert {name for name in foreign if listed.isdisjoint(map(plain, providers[name]))} == {"detectron2"}
