"""Check a folder of labelled images as training will, describe it, and advise on settings.

It reads the folders that labelling tools export, masks, and images sorted into folders such as OK and NG.
It changes nothing in them.

example:
  contreg inspect my_folder
  contreg inspect my_folder --group-pattern '^(part[0-9]+)_' --to-coco output/all.json
"""

import argparse
import tempfile
from dataclasses import fields
from functools import partial
from pathlib import Path

from contreg_d2.data.options import MASK_BACKGROUNDS, MASK_CLASSES, ReadOptions
from contreg_d2.errors import UserError
from contreg_d2.files import replacing, write_json

_SHEET_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="the folder that holds images and labels")
    add(
        "--format",
        default="auto",
        help="which labels to read if there are several kinds, such as coco or masks (DATASETS.FORMAT)",
    )
    add("--good", default="", metavar="DIR", help="a folder of good parts (DATASETS.GOOD)")
    add(
        "--group-pattern",
        default="",
        metavar="REGEX",
        help="images whose file names give the same captures share a split (DATASETS.GROUP_PATTERN)",
    )
    add("--max-pixels", type=int, metavar="N", help="refuse larger images (DATASETS.MAX_PIXELS; 250 million)")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the contact sheet, .jpg or .png (default: output/inspect/<folder name>.png)",
    )
    add("--to-coco", type=Path, metavar="FILE", help="write all splits as one COCO file")
    group = parser.add_argument_group(
        "where the files leave doubt (in training: DATASETS.ENCODING and so on)"
    )
    add = group.add_argument
    add("--encoding", metavar="NAME", help="of the label files, such as gbk (utf-8)")
    add("--crowd-as-targets", action="store_true", help="learn and score iscrowd boxes too")
    add("--accept-prelabels", action="store_true", help="read model-labelled files, once checked")
    add(
        "--accept-empty", action="store_true", help="take doubtful images without boxes as good, once checked"
    )
    add("--mask-classes", choices=MASK_CLASSES, help="what gives a region its class")
    add("--mask-background", choices=MASK_BACKGROUNDS, help="the colour of good surface")
    add("--mask-max-gap", type=int, metavar="PX", help="join regions this close (%(default)s)")
    add("--mask-min-area", type=int, metavar="PX", help="drop smaller specks (%(default)s)")
    parser.set_defaults(**vars(ReadOptions()))


def run(args: argparse.Namespace) -> None:
    """Print the description, and write the contact sheet and any COCO file."""
    from contreg_d2.data.dataset.advice import advise, measure_edge_width, measure_intensity_range
    from contreg_d2.data.dataset.folder import load_dataset
    from contreg_d2.data.dataset.summary import describe, every_image, preview
    from contreg_d2.data.formats.registry import NoLabels
    from contreg_d2.data.records import to_coco
    from contreg_d2.runs.output import writing_file
    from contreg_d2.runtime.imaging.images import DEFAULT_MAX_PIXELS

    folder = args.path.expanduser().resolve()
    for flag, file in (("--output", args.output), ("--to-coco", args.to_coco)):
        if file and _is_inside(file, folder):
            raise UserError(
                f"{flag} {file} is inside the data set, which is never changed; choose another place"
            )
        if file and file.is_dir():
            raise UserError(f"{flag} {file} is a folder; give the name of a file")
    if args.output and args.output.suffix.lower() not in _SHEET_FORMATS:
        raise UserError(f"--output {args.output} must end in .jpg or .png")
    max_pixels = DEFAULT_MAX_PIXELS if args.max_pixels is None else args.max_pixels

    load = partial(
        load_dataset,
        args.path,
        format=args.format,
        group_pattern=args.group_pattern,
        max_pixels=max_pixels,
        options=ReadOptions(**{option.name: getattr(args, option.name) for option in fields(ReadOptions)}),
        good=args.good,
    )
    try:
        dataset = load()
    except NoLabels as no_labels:
        try:
            dataset = load(needs_boxes=False)
        except UserError as error:
            raise UserError(f"{no_labels}\nThat config cannot read it yet: {error}") from error
    intensity_range = measure_intensity_range(dataset.splits["train"], max_pixels)
    edge_width = measure_edge_width(dataset.splits["train"], intensity_range, max_pixels)
    advice = advise(dataset.splits["train"], scale=0, edge_width=edge_width)
    print(describe(dataset, advice, intensity_range) + "\n")

    if args.to_coco:
        records = every_image(dataset)
        coco = to_coco(records, dataset.categories, polygons=True)
        with writing_file(args.to_coco) as path:
            write_json(path, coco)
        changed = sum(image["id"] != record.id for image, record in zip(coco["images"], records, strict=True))
        remark = f" ({changed:,} image ids changed, because the splits' ids clash)" if changed else ""
        print(f"COCO file: {args.to_coco}{remark}")
    sheet = args.output or _default_sheet(folder)
    picture = preview(dataset, advice, intensity_range, max_pixels)
    with writing_file(sheet, movable=not args.output) as path, replacing(path) as stream:
        picture.save(stream, _SHEET_FORMATS[sheet.suffix.lower()], quality=92, subsampling=0)
    print(f"Contact sheet: {sheet}")


def _default_sheet(folder: Path) -> Path:
    sheet = Path("output", "inspect", f"{folder.name}.png")
    return Path(tempfile.mkdtemp(prefix="contreg_"), sheet.name) if _is_inside(sheet, folder) else sheet


def _is_inside(file: Path, folder: Path) -> bool:
    # The parent is resolved alone, because writing replaces a link and not the file that it points to.
    return file.parent.resolve().is_relative_to(folder)
