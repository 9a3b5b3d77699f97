"""Masks: images that mark the defective pixels of other images. Each region becomes a box."""

import posixpath
from collections import Counter
from contextlib import suppress

import numpy as np
from tqdm import tqdm

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats.masks.classes import MaskFile, name_classes
from contreg_d2.data.formats.masks.pairing import class_folder, pair_masks
from contreg_d2.data.formats.masks.pixels import WHITE, edge_colour, read_mask
from contreg_d2.data.formats.names import in_good_folder
from contreg_d2.data.formats.registry import Entry, Labels, categories_by_name, register_format
from contreg_d2.data.formats.shapes import Box, find_regions
from contreg_d2.data.formats.tree import Tree

_SAMPLED_MASKS = 16
_MOST_VALUES = 256
_MOST_REGIONS = 20_000


def recognise(tree: Tree) -> list[str]:
    """The masks that have an image."""
    return sorted(pair_masks(tree).images)


# Last, since sets with boxes often come with masks as well.
@register_format("masks", recognise, title="mask images", priority=-2)
def read(tree: Tree, recognised: list[str], findings: Findings) -> Labels:
    """A box, with its outline, for each region of each mask."""
    pairing = pair_masks(tree)
    # If all images seem to be masks, none is: they lie in a folder such as `solder_mask`.
    for path, cause in pairing.problems.items() if len(pairing.problems) < len(tree.images) else ():
        findings.problem(path, cause)
    background = _background(tree, recognised, findings)
    masks = []
    for path in tqdm(recognised, "Reading masks", leave=False, disable=None, delay=2):
        with findings.reading(path):
            masks.append(_read_file(path, pairing.images[path], background, tree))
    classes, by_folder = name_classes(masks, tree, findings) if masks else ({}, False)
    entries: dict[str, Entry] = {}
    for mask in masks:
        entry = entries.setdefault(mask.image, Entry(mask.image, mask.path, stated_size=mask.size))
        if entry.stated_size != mask.size:
            findings.problem(mask.path, f"is not the size of {entry.source}, a mask of the same image")
        entry.boxes += _boxes(mask, classes, tree.options.mask_min_area, findings)
        if mask.regions:
            entry.doubt = "their mask marks only pixels that nobody judged"
    categories = categories_by_name(entries.values())
    if by_folder:
        _doubt_class_folders(entries, {category.name for category in categories}, recognised, tree)
    return Labels(list(entries.values()), categories, other_files=recognised)


def _background(tree: Tree, masks: list[str], findings: Findings) -> tuple[int, ...]:
    """One for the whole set, since a single mask may well be mostly defect."""
    if tree.options.mask_background != "auto":
        return (WHITE if tree.options.mask_background == "white" else 0,)
    sample, colours = masks[:: max(1, len(masks) // _SAMPLED_MASKS)], Counter[tuple[int, ...]]()
    for path in sample:
        with suppress(Malformed):  # reported when the mask is read
            if colour := edge_colour(tree.root / path, tree.max_pixels):
                colours[colour[:1] if len(set(colour)) == 1 else colour] += 1
    for colour, count in colours.most_common(1):
        if any(colour) and count > len(sample) / 2 and not colours[0,]:
            findings.note(
                f"most masks have the value {', '.join(map(str, colour))} all round, which is taken for good "
                "surface; if it marks defects, set DATASETS.MASK_BACKGROUND (--mask-background) to black"
            )
            return colour
    return (0,)


def _read_file(path: str, image: str, background: tuple[int, ...], tree: Tree) -> MaskFile:
    mask = read_mask(tree.root / path, background, tree.max_pixels, tree.options.mask_classes == "value")
    values = np.unique(mask.values[mask.values > 0]).tolist()
    if len(values) > _MOST_VALUES:
        raise Malformed(f"has {len(values):,} colours, but a mask may have {_MOST_VALUES}")
    regions = {value: find_regions(mask.values == value, tree.options.mask_max_gap) for value in values}
    if (count := sum(map(len, regions.values()))) > _MOST_REGIONS:
        raise Malformed(f"has {count:,} regions, but a mask may have {_MOST_REGIONS:,}")
    height, width = mask.values.shape
    return MaskFile(path, image, (width, height), regions, mask.soft, mask.indices, mask.peak)


def _boxes(
    mask: MaskFile, classes: dict[tuple[str, int], str], min_area: int, findings: Findings
) -> list[Box]:
    found = [
        (region, classes[mask.path, value])
        for value, regions in mask.regions.items()
        if (mask.path, value) in classes
        for region in regions
    ]
    # Dropping all that a mask marks would turn a defective part into a good one.
    kept = [(region, name) for region, name in found if region.area >= min_area] or found
    for _ in range(len(found) - len(kept)):
        findings.note(f"specks dropped from masks, under DATASETS.MASK_MIN_AREA {min_area}", mask.path)
    return [Box(region.corners, name, outline=region.outline) for region, name in kept]


def _doubt_class_folders(entries: dict[str, Entry], names: set[str], masks: list[str], tree: Tree) -> None:
    """An image that was filed under a kind of defect needs a mask to say that it has none."""
    folders = {posixpath.dirname(image) for image in entries if class_folder(image) in names}
    for image in sorted(set(tree.images) - set(masks)):
        if image not in entries and posixpath.dirname(image) in folders and not in_good_folder(image):
            entries[image] = Entry(image, "", doubt="they lie in the folder of a class, but have no mask")
