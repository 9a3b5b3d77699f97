"""Install the conda packages of an environment file into a folder, on a machine without conda."""

import argparse
import asyncio
import re
import sys
from pathlib import Path

import rattler
import yaml
from rattler.exceptions import SolverError

_BUILT_FOR_A_DEVICE = ("pytorch", "torchvision", "detectron2")


async def solve(environment_file: Path, cuda: str) -> list[rattler.RepoDataRecord]:
    """The packages to install.

    Args:
        cuda: "auto" to follow this machine's driver, "none", or the CUDA version of another machine's driver.
    """
    environment = yaml.safe_load(environment_file.read_bytes())
    overrides = rattler.VirtualPackageOverrides.from_env()
    if cuda != "auto":
        overrides.cuda = rattler.Override.string("" if cuda == "none" else cuda)
    machine = [package.into_generic() for package in rattler.VirtualPackage.detect(overrides=overrides)]
    driver = next((package.version for package in machine if package.name.normalized == "__cuda"), None)
    # The nested `pip:` entry is left to the Makefile.
    specs = [spec for spec in environment["dependencies"] if isinstance(spec, str)]
    if sys.platform == "linux":
        # Left to itself, the solver takes whichever build of Detectron2 is newer.
        specs += [f"{name} * {'cuda' if driver else 'cpu'}*" for name in _BUILT_FOR_A_DEVICE]
    builds = f"the builds for CUDA {driver}" if driver else "the builds for a CPU"
    print(f"Installing {builds}. To choose others: make env CUDA=12.9, or CUDA=none.")
    try:
        return await rattler.solve(environment["channels"], specs, virtual_packages=machine)
    except SolverError as error:
        sys.exit(f"{error}\nerror: {builds} cannot be installed on this machine; see docs/install.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--cuda", default="auto", help="auto, none, or a version such as 12.9")
    args = parser.parse_args()
    if not re.fullmatch(r"auto|none|\d+\.\d+", args.cuda):
        parser.error(f"CUDA must be auto, none, or a version such as 12.9, not {args.cuda}")
    records = asyncio.run(solve(args.environment_file, args.cuda))
    asyncio.run(rattler.install(records, args.prefix.absolute(), show_progress=sys.stderr.isatty()))


if __name__ == "__main__":
    main()
