"""Copy a data set with its good training images in a folder of their own, to give as DATASETS.GOOD.

Val and test keep their good images, so runs with and without that folder can be compared on the same ones.

example:
  python -m benchmarks.set_good_aside --data datasets/MagneticTile --output output/tiles
"""

import argparse
from dataclasses import replace
from pathlib import Path

from contreg_d2.data.dataset.folder import load_dataset

from .copies import copy_images, write_copy


def set_good_aside(data: Path, output: Path) -> None:
    """Write `output`/labelled and `output`/good."""
    dataset = load_dataset(data)
    defective = [record for record in dataset.splits["train"] if len(record.boxes)]
    good = [record for record in dataset.splits["train"] if not len(record.boxes)]
    write_copy(replace(dataset, splits=dataset.splits | {"train": defective}), output / "labelled")
    copy_images(good, output / "good")
    print(f"Kept {len(defective)} defective training images, and set {len(good)} good ones aside.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a labelled folder")
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    set_good_aside(args.data, args.output)


if __name__ == "__main__":
    main()
