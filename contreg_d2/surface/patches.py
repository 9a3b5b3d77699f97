"""The patches that a surface model learns from: a bounded sample of the training images, as features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import median_abs_deviation
from torch import Tensor
from tqdm import tqdm

from contreg_d2.data.dataset.groups import defective_as_a_whole
from contreg_d2.data.records import ImageRecord
from contreg_d2.evaluation.joining import NoNormalSurface
from contreg_d2.evaluation.parts import part_numbers
from contreg_d2.runtime.pipeline import Pipeline
from contreg_d2.runtime.surface import PATCH, cells_in, on_grid, tiles_of, window_of

from .synthetic import spoil

# These bound the time and the memory, whatever the size of the data. Each image gives a tile at least.
_GOOD_PATCHES = _DEFECTIVE_PATCHES = 120_000
_MOST_IMAGES = 300  # of either kind
_SPOILT_PATCHES, _MOST_SPOILT = 40_000, 100
_WITNESSES, _WITNESSES_NEEDED = 4096, 4  # patches: those that each is compared with, and the rank that counts
_ODD_PATCHES, _ODD_SHARE = 4, 0.05  # the patches that make an image odd, and the most that are left out
_ODD_FROM = 3.5  # standard deviations
_FROM_AN_IMAGE = 32  # defective patches, so that a speck weighs as much as a stain
_LEAST_COVERED = 0.3  # of a patch, for it to be defective; less if the whole defect is smaller


@dataclass(frozen=True)
class Patches:
    """Features of patches, each N×width, by what is known of them.

    Attributes:
        normal: of good images or, without any, from outside the labels.
        beside: normal too, but from around real and made-up defects.
        defective: from inside the labels, the same number for each image.
        bags: all patches of each image that is defective in an unknown place.
        spoilt: from inside made-up defects.
    """

    normal: Tensor
    beside: Tensor
    defective: Tensor
    bags: Sequence[Tensor]
    spoilt: Tensor


def sample_patches(
    encode: Callable[[np.ndarray], Tensor],
    sources: Sequence[Sequence[ImageRecord]],
    pipeline: Pipeline,
    scale: float,
    rng: np.random.Generator,
) -> Patches:
    """Draw alike from each list of training images in `sources`, however long it is.

    Args:
        encode: from a tile of H×W×C uint8 to the features of its patches, row by row.
    """
    shuffled = ([own[index] for index in rng.permutation(len(own))] for own in sources)
    records = [record for record in chain(*zip_longest(*shuffled)) if record]
    good, bad = ([r for r in records if bool(len(r.boxes)) == labelled] for labelled in (False, True))
    normal, outside, defective, bags = [], [], [], []
    clean: list[tuple[np.ndarray, Tensor]] = []  # tiles to draw defects on
    for record, tiles in _tiles(good, pipeline, scale, _GOOD_PATCHES, rng):
        normal.append((record, torch.cat([encode(pixels) for pixels, _ in tiles])))
        clean += tiles[: len(clean) < _MOST_SPOILT]
    normal = without_odd_parts(normal, sources, rng)
    for record, tiles in _tiles(bad, pipeline, scale, _DEFECTIVE_PATCHES, rng):
        features = torch.cat([encode(pixels) for pixels, _ in tiles])
        if defective_as_a_whole(record):
            bags.append(features)
            continue
        covered = torch.cat([shares.flatten() for _, shares in tiles])
        outside.append((record, features[torch.cat([_clear_of(shares) for _, shares in tiles])]))
        inside = features[covered >= min(_LEAST_COVERED, 0.7 * float(covered.max()))]
        defective.append(inside[rng.integers(len(inside), size=_FROM_AN_IMAGE)])
        clean += tiles[: not good and len(clean) < _MOST_SPOILT]
    normal, beside = (normal, [own for _, own in outside]) if normal else (outside, [])
    if not sum(len(own) for _, own in normal):
        raise NoNormalSurface("training")
    spoilt = []
    count = min(_MOST_SPOILT, -(-_SPOILT_PATCHES // clean[0][1].numel()))
    for pixels, labelled in _progress(list(islice(cycle(clean), count))):
        pixels, drawn = spoil(pixels, rng)
        features, shares = encode(pixels), F.avg_pool2d(torch.from_numpy(drawn).float()[None], PATCH)[0]
        spoilt.append(features[shares.flatten() > 0.1])
        beside.append(features[_clear_of(shares + labelled)])
    return Patches(
        normal=torch.cat([own for _, own in normal]),
        beside=torch.cat(beside),
        defective=torch.cat([spoilt[0][:0], *defective]),
        bags=bags,
        spoilt=torch.cat(spoilt),
    )


def without_odd_parts(
    images: list[tuple[ImageRecord, Tensor]],
    sources: Sequence[Sequence[ImageRecord]],
    rng: np.random.Generator,
) -> list[tuple[ImageRecord, Tensor]]:
    """Good images with their features, less the few of each source that are far from all other parts.

    A defective part among the good is likely to be one of those, and would make its defect look normal.
    """
    parts = part_numbers(record.part for record, _ in images)
    if len(set(parts)) <= _WITNESSES_NEEDED:
        return images
    samples = [own[rng.integers(len(own), size=_WITNESSES // len(images))] for _, own in images]
    witnesses, owners, likeness = torch.cat(samples).T, parts.repeat(len(samples[0])), []
    for (_, own), part in zip(images, parts, strict=True):
        # Not the nearest, which could be of the same defect in another part.
        nearness = (own @ witnesses).index_fill_(
            1, torch.tensor(np.flatnonzero(owners == part), device=own.device), -1
        )
        likeness.append(
            float(nearness.topk(_WITNESSES_NEEDED).values[:, -1].sort().values[:_ODD_PATCHES].float().mean())
        )
    # Only clear outliers: the rarer looks of sound parts are what the memory needs most.
    limit = np.median(likeness) - _ODD_FROM * median_abs_deviation(likeness, scale="normal")
    odd: set[int] = set()
    for source in map(set, sources):
        ranked = [index for index in np.argsort(likeness) if images[index][0] in source]
        odd.update(index for index in ranked[: int(_ODD_SHARE * len(ranked))] if likeness[index] < limit)
    return [image for index, image in enumerate(images) if index not in odd]


def _tiles(
    records: Sequence[ImageRecord], pipeline: Pipeline, scale: float, budget: int, rng: np.random.Generator
) -> Iterator[tuple[ImageRecord, list[tuple[np.ndarray, Tensor]]]]:
    """Images until the `budget` of patches is spent, with some tiles and their cells' labelled shares."""
    records, spent = records[:_MOST_IMAGES], 0
    for record in _progress(records):
        pixels = on_grid(pipeline.read(record.path), scale)
        grid = pixels.shape[0] // PATCH, pixels.shape[1] // PATCH
        covered = cells_in(record.boxes, (record.height, record.width), grid)
        tiles = [
            (window_of(tile).cut(pixels), torch.from_numpy(tile.cut(covered))) for tile in tiles_of(*grid)
        ]
        tiles = sorted((tiles[i] for i in rng.permutation(len(tiles))), key=lambda tile: not tile[1].any())
        if not defective_as_a_whole(record):  # for then the defect may lie in any tile
            tiles = tiles[: max(1, budget // len(records) // tiles[0][1].numel())]
        yield record, [(own.copy(), shares) for own, shares in tiles]
        if (spent := spent + sum(shares.numel() for _, shares in tiles)) >= budget:
            return


def _clear_of(shares: Tensor) -> Tensor:
    """For each cell, row by row, whether neither it nor a neighbour has any share."""
    return F.max_pool2d(shares[None], 3, 1, 1).flatten() == 0


def _progress(items: Sequence) -> Iterator:
    return iter(tqdm(items, desc="surface model", unit="image", delay=2, leave=False, disable=None))
