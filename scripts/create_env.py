"""Install the conda packages of an environment file into a folder, on a machine without conda."""

import asyncio
import sys
from pathlib import Path

import rattler
import yaml


async def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_bytes())
    # The nested `pip:` entry is left to the Makefile.
    specs = [spec for spec in environment["dependencies"] if isinstance(spec, str)]
    records = await rattler.solve(
        environment["channels"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix.absolute(), show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
