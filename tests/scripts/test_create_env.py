"""The real solver, on a channel in a folder."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
import rattler
import yaml

from scripts.create_env import solve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds exist for Linux")


def environment_with_newer(kind, folder):
    """The project's environment file, on a channel whose newest Detectron2 is of this kind."""
    packages = [("python", "3.12", "0", 0, []), ("scipy", "1", "0", 0, []), ("pip", "1", "0", 0, [])]
    for build, needs in {"cpu": [], "cuda129": ["__cuda >=12"]}.items():
        packages += [
            ("pytorch", "2.10", build, 0, needs),
            ("torchvision", "0.25", build, 0, ["pytorch"]),
            ("detectron2", "0.6", build, int(build == kind), ["pytorch"]),
        ]
    fields = ("name", "version", "build", "build_number", "depends")
    records = {"{}-{}-{}.tar.bz2".format(*row): dict(zip(fields, row, strict=True)) for row in packages}
    for subdir, content in {"noarch": {}, str(rattler.Subdir.current()): records}.items():
        (folder / subdir).mkdir()
        repodata = {"info": {"subdir": subdir}, "packages": content}
        (folder / subdir / "repodata.json").write_text(json.dumps(repodata))
    environment = yaml.safe_load((Path(__file__).parents[2] / "environment.yml").read_bytes())
    (folder / "environment.yml").write_text(yaml.safe_dump(environment | {"channels": [folder.as_uri()]}))
    return folder / "environment.yml"


@pytest.mark.parametrize("newer", ["cpu", "cuda129"])
@pytest.mark.parametrize(
    ("driver", "cuda", "expected"),
    [("12.4", "auto", "cuda129"), ("", "auto", "cpu"), ("", "12.9", "cuda129"), ("12.4", "none", "cpu")],
)
def test_the_build_follows_the_driver_or_the_user(tmp_path, monkeypatch, newer, driver, cuda, expected):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", driver)
    records = asyncio.run(solve(environment_with_newer(newer, tmp_path), cuda))
    assert sorted(str(record.build) for record in records) == ["0"] * 3 + [expected] * 3


def test_a_driver_that_is_too_old_is_not_quietly_given_the_cpu_build(tmp_path):
    with pytest.raises(SystemExit, match=r"CUDA 11\.2 cannot be installed"):
        asyncio.run(solve(environment_with_newer("cpu", tmp_path), "11.2"))
