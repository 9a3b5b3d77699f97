"""Telling by their content which images show the same part.

A neighbour search over thumbnails proposes pairs. Each pair is aligned, and matches if its fine grain
correlates. A few images that match are shots of one part. Many may share only a fixture or a design, so
what they all have in common is subtracted, and the rest decides.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft
from scipy.cluster.hierarchy import DisjointSet, fcluster, linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from tqdm import tqdm

from contreg_d2.runtime.imaging.images import to_uint8

Signatures = Sequence[np.ndarray] | np.ndarray

_THUMB, _GRAIN = 44, 128  # sides in pixels
SIGNATURE_BYTES = _THUMB**2 + _GRAIN**2 // 8 + 2
_NEIGHBOURS = 16
_MISSES = 5  # an image's further neighbours are not tried after so many that do not match
_MATCH = 0.25  # a correlation of the grain; that of unrelated images is about 0.05
_STRONG = 0.6  # which a shared design reaches only where it leaves no room for a part's own grain
_FEW = 12  # more matching images than this may be a design
_SERIES = 8  # so many shots show how much a part changes
_BLOCK = 1000  # images of one design that are compared with each other
_LINEAR, _TREES = 0, 1  # FLANN's kinds of index


def signature(pixels: np.ndarray) -> np.ndarray:
    """`SIGNATURE_BYTES` uint8 for an image of any size and depth: a thumbnail, its grain, and its size."""
    image = to_uint8(pixels)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2] == 3 else image[:, :, 0]
    sides = np.minimum(grey.shape, _GRAIN)
    # The first step saves memory, and the second keeps fractions of a grey level.
    small = _resized(_resized(grey, np.minimum(grey.shape, 4 * _GRAIN)).astype(np.float32), sides)
    # Faint noise of the image's own, so that flat areas match nothing.
    small += 0.05 * np.random.default_rng(zlib.crc32(small.data)).standard_normal(small.shape, np.float32)
    small = cv2.resize(small, (_GRAIN, _GRAIN), interpolation=cv2.INTER_CUBIC)
    thumb = _resized(small, (_THUMB, _THUMB)).round().clip(0, 255)
    size = (16 * np.log2(grey.shape)).round().clip(max=255)
    return np.concatenate([thumb.ravel(), np.packbits(_whitened(small, sides) > 0), size]).astype(np.uint8)


def find_alike(signatures: Signatures, known: Signatures, copies_only: bool = False) -> np.ndarray:
    """For each signature, the index of one in `known` that shows the same part, or -1.

    With `copies_only`, it must be the same picture, which may have been saved again or resized.
    """
    found = np.full(len(signatures), -1)
    if not len(signatures) or not len(known):
        return found
    exact = {_digest(own): index for index, own in reversed(list(enumerate(known)))}
    near = _neighbours(_descriptors(signatures), _descriptors(known), _NEIGHBOURS * (1 if copies_only else 3))
    if copies_only:
        for index, own in enumerate(signatures):
            found[index] = next((other for other, _ in near[index] if _is_copy(own, known[other])), -1)
    else:
        # Each is followed by its neighbours, so that they come into one block.
        rows = ([len(known) + index, *row[:, 0].tolist()] for index, row in enumerate(near))
        order, every = list(dict.fromkeys(index for row in rows for index in row)), [*known, *signatures]
        groups = dict(zip(order, group_alike([every[index] for index in order]).tolist(), strict=True))
        shown_by = {groups[index]: index for index in reversed(order) if index < len(known)}
        found[:] = [shown_by.get(groups[index], -1) for index in range(len(known), len(every))]
    return np.array([exact.get(_digest(own), index) for own, index in zip(signatures, found, strict=True)])


def group_alike(signatures: Signatures, suspects: Iterable[tuple[int, int]] = ()) -> np.ndarray:
    """A group number for each signature, from 0. Those that show the same part share one.

    `suspects` are pairs of indices to compare besides those that the search finds.
    """
    parts, first_with = DisjointSet(range(len(signatures))), dict[bytes, int]()
    for index, own in enumerate(signatures):
        parts.merge(first_with.setdefault(_digest(own), index), index)
    for family, matches in _families(signatures, parts, suspects):
        few = len(family) <= _FEW or len({parts[index] for index in family}) <= _FEW // 4
        one_part = np.mean([match.flawless for match in matches.values()]) > 0.75
        for pair, match in matches.items():
            if (few and match.plausible) or (one_part and match.flawless):
                parts.merge(*pair)
        for start in range(0, len(family), _BLOCK):
            block = family[start : start + _BLOCK]
            if len({parts[index] for index in block}) > 1:
                for first, second in _pairs_within_design([signatures[index] for index in block]):
                    parts.merge(block[first], block[second])
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(parts[index], len(numbers)) for index in range(len(signatures))], int)


class _View:
    """A signature, unpacked and given one of the eight flips and quarter turns."""

    def __init__(self, signature: np.ndarray, turn: int = 0) -> None:
        self._bits, self._turn = signature[_THUMB**2 : -2], turn
        self.thumb = _turned(_thumb(signature), turn)
        self.coarse = _contrast(self.thumb, 2)
        self.size = 2 ** (signature[-2:][:: 1 if turn & 4 else -1] / 16)  # roughly the width and height
        # The correlation that makes a match. Chance reaches further in a tiny image.
        self.needed = max(_MATCH, 14 / self.size.clip(max=_GRAIN).prod() ** 0.5)

    @cached_property
    def grain(self) -> np.ndarray:
        bits = _turned(np.unpackbits(self._bits).reshape(_GRAIN, _GRAIN), self._turn)
        return _blur(bits - np.float32(0.5), 0.6)


class _Match(NamedTuple):
    """How well two images agree once they are aligned."""

    correlation: float
    plausible: bool  # they differ nowhere by more than a change of light explains
    flawless: bool  # the grain agrees everywhere, and the thumbnails differ by noise alone

    @property
    def certain(self) -> bool:
        return self.flawless and self.correlation > _STRONG


_Matches = dict[tuple[int, int], _Match]


def _families(
    signatures: Signatures, parts: DisjointSet, suspects: Iterable[tuple[int, int]]
) -> Iterator[tuple[list[int], _Matches]]:
    """The sets of images that matches connect, with the matches. Those beyond doubt are merged in `parts`."""
    members = searching = sorted(map(min, parts.subsets()))
    descriptors, families = _descriptors(signatures), DisjointSet(members)
    found: _Matches = {}
    tried: set[tuple[int, int, int]] = set()

    def compared(view: _View, index: int, other: int, turn: int) -> _Match | None:
        pair = min(index, other), max(index, other)
        # Seen from the other image, only the two quarter turns are another turn.
        attempt = *pair, turn if index < other else {5: 6, 6: 5}.get(turn, turn)
        if pair not in found and attempt not in tried:
            tried.add(attempt)
            if match := _compare(view, _View(signatures[other], turn)):
                found[pair] = match
                families.merge(*pair)
                if match.certain:
                    parts.merge(*pair)
        return found.get(pair)

    while searching and len(members) > 1:
        near, before = _neighbours(descriptors[searching], descriptors[members], _NEIGHBOURS), len(members)
        for index, row in zip(
            tqdm(searching, "Comparing images", leave=False, disable=None, delay=2), near, strict=True
        ):
            view, misses, doubts = _View(signatures[index]), 0, 0
            for other, turn in ((members[number], turn) for number, turn in row.tolist()):
                if parts.connected(index, other) or (doubts >= 2 and families.connected(index, other)):
                    continue
                match = compared(view, index, other, turn)
                misses, doubts = misses + (not match), doubts + bool(match and not match.certain)
                if misses == _MISSES:
                    break
        # Many shots of one part hide all other neighbours, so each family searches again as one image.
        members = sorted(map(min, families.subsets()))
        searching = [index for index in members if families.subset_size(index) > 2 and len(members) < before]
    for index, other in suspects:
        if index in families and other in families and not families.connected(index, other):
            compared(_View(signatures[index]), index, other, 0)
    matches: dict[int, _Matches] = defaultdict(dict)
    for pair, match in found.items():
        matches[families[pair[0]]][pair] = match
    for root, own in matches.items():
        yield sorted(families.subset(root)), own


def _descriptors(signatures: Signatures) -> np.ndarray:
    """N×8×8: the lowest cosine frequencies of each thumbnail, which a small shift changes little."""
    window = np.outer(*2 * [np.hanning(_THUMB + 2)[1:-1] ** 0.3]).astype(np.float32)
    lowest = np.zeros((len(signatures), 8, 8), np.float32)
    for index, own in enumerate(signatures):
        lowest[index] = cv2.dct(_contrast(_thumb(own), 8) * window)[:8, :8]
    lowest *= np.exp(-(np.hypot(*np.mgrid[:8, :8]) ** 2) / 60)
    return lowest / np.linalg.norm(lowest, axis=(1, 2), keepdims=True).clip(min=1e-6)


def _neighbours(queries: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """N×count×2: for each query, nearest first, an index into `known` and the turn that brings it there."""
    each_turn, points = min(count, len(known)), known.reshape(len(known), -1)
    cv2.setRNGSeed(0)  # the trees are randomised
    # Trees raise an error when asked for nearly all their points, so a small set is searched whole.
    index = cv2.flann.Index(points, {"algorithm": _TREES if len(points) > _BLOCK else _LINEAR, "trees": 4})
    signs, found = np.array([1, -1] * 4, np.float32), []
    for chunk in np.split(queries, range(_BLOCK, len(queries), _BLOCK)):
        results = []
        for turn in range(8):  # a flip changes the sign of the odd frequencies
            undone = chunk * (signs if turn & 1 else 1) * (signs[:, None] if turn & 2 else 1)
            flat = (undone.swapaxes(1, 2) if turn & 4 else undone).reshape(len(chunk), -1)
            results.append(index.knnSearch(flat, each_turn, params={"checks": 128 if turn else 512}))
        indices, distances = (np.hstack(each) for each in zip(*results, strict=True))
        best = np.argsort(distances, kind="stable")[:, :count]
        found.append(np.stack([np.take_along_axis(indices, best, 1), best // each_turn], 2).astype(np.int32))
    return np.concatenate(found)


def _is_copy(a: np.ndarray, b: np.ndarray) -> bool:
    difference = np.abs(_blur(_thumb(a) - _thumb(b), 1))
    if difference.max() > 6 or difference.mean() > 1.5:
        return False
    first, second = _View(a), _View(b)
    return _correlation(first.grain, second.grain) > max(first.needed, second.needed)


def _compare(a: _View, b: _View) -> _Match | None:
    """None if the images do not match."""
    ratio = a.size / b.size
    # Images of other sizes may be resized, or cut from one view.
    for scale in [np.ones(2), ratio][: 2 if 0.08 < np.abs(np.log(ratio)).max() < 0.6 else 1]:
        if (warp := _alignment(a, b, scale)) is not None:
            grain = _warped(b.grain, warp)
            if (correlation := _correlation(a.grain, grain)) > max(a.needed, b.needed):
                break
    else:
        return None
    warp = _rescaled(warp, _THUMB / _GRAIN)
    thumbs = a.thumb, _warped(b.thumb, warp, extend=True)
    burnt_out = (np.maximum(*thumbs) > 235) & (np.minimum(*thumbs) > 150)
    seen = _warped(np.ones_like(a.thumb), warp) * ~burnt_out
    seen = cv2.erode(seen, np.ones((7, 7)), borderValue=0) > 0.99
    x, y = (seen * _detail(thumb) for thumb in thumbs)
    y *= np.sqrt((np.vdot(x, x) + 1e-6) / (np.vdot(y, y) + 1e-6))  # another exposure
    difference, detail = _blur((x - y) ** 2, 1), _blur(x**2 + y**2, 1)
    noise = 8 * np.median(difference[seen]) + 0.2 if seen.any() else 1
    mismatch = (difference / (0.1 * detail + noise)).max()  # edges never align exactly
    agreement = _blur(_resized(a.grain * grain, x.shape), 2) / np.mean(a.grain**2)
    holes = seen & (agreement < 0.3 * correlation)
    other_content = (holes & (difference > 0.5 * detail + noise / 4)).any()
    everywhere = holes.mean() < 0.05 and not (holes & (agreement < correlation - 0.45)).any()
    flawless = everywhere and mismatch < 1 and _correlation(x, y) > 0.9
    return _Match(correlation, bool(mismatch < 3 and not other_content), bool(flawless))


def _pairs_within_design(signatures: Signatures) -> Iterator[tuple[int, int]]:
    """Pairs of images that are alike in how they differ from the others of their design."""
    views = dict(enumerate(map(_View, signatures)))
    for _ in range(3):  # a family may hold several designs, or one in several poses
        if len(views) < 4:
            return
        coarse = np.array([view.coarse.ravel() for view in views.values()])
        typical = views[list(views)[(coarse @ coarse.mean(0)).argmax()]]
        grains, details = {}, []
        for index, view in views.items():
            if (warp := _alignment(typical, view)) is None:
                continue
            if _correlation(typical.grain, grain := _warped(view.grain, warp)) > 0.6 * _MATCH:
                grains[index] = grain
                details.append(_detail(_warped(view.thumb, _rescaled(warp, _THUMB / _GRAIN), extend=True)))
        if len(fitting := list(grains)) >= 4:
            for first, second in _clustered(_likeness_of_the_rest(np.array(list(grains.values())))):
                yield fitting[first], fitting[second]
            # Parts without a grain of their own still differ by their defects.
            likeness = _likeness_of_the_rest(np.array(details)[:, 2:-2, 2:-2], damping=0)
            np.fill_diagonal(likeness, 0)
            for first, second in zip(fitting, np.take(fitting, likeness.argmax(1)).tolist(), strict=True):
                if (match := _compare(views[first], views[second])) and match.certain:
                    yield first, second
        views = {index: view for index, view in views.items() if index not in grains}


def _likeness_of_the_rest(images: np.ndarray, damping: float = 0.5) -> np.ndarray:
    """N×N correlations of N aligned images, without what they all share.

    Where the design explains nearly all, what is left may only tell how its edges fall on the pixels.
    So such places count less, and `damping` lowers the correlations of what is faint beside the design.
    """
    design = images.mean(0)
    weights = (1 - _blur(design**2, 3) / (_blur(np.mean(images**2, 0), 3) + 1e-6)) ** (4 * damping)
    own, design = (weights * images).reshape(len(images), -1), (weights * design).ravel()
    own -= np.outer(own @ design / (design @ design + 1e-6), design)
    products = own @ own.T
    norms = np.sqrt(products.diagonal() + damping * design @ design + 1e-6)
    return products / norms / norms[:, None]


def _clustered(likeness: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs that correlate, within clusters that do on average, so that one odd pair chains nothing."""
    tree = linkage(squareform(1 - likeness, checks=False).clip(min=0), "average")
    clusters = fcluster(tree, 1 - 0.07, "distance")
    best = (likeness - np.eye(len(likeness))).max(1)
    # Parts of one batch reach 0.23. Only images with a closer partner than that have weaker links too.
    shot_again = best > 0.28
    linked = (likeness > 0.4 * np.minimum(best[:, None], best)) & (clusters[:, None] == clusters)
    groups = connected_components(linked & shot_again & shot_again[:, None])[1]
    members = [np.flatnonzero(groups == number) for number in range(groups.max() + 1)]
    yield from ((own[0], index) for own in members for index in own[1:])
    if len(series := [own for own in members if len(own) >= _SERIES]) < 2:
        return
    # A part that wears or gets dirty also takes a stray that is more like it than like the other series.
    strays = np.flatnonzero(np.bincount(groups)[groups] < _SERIES)
    changing = [likeness[np.ix_(own, own)].min() < 0.15 for own in series]
    for index in strays:
        means = np.array([likeness[index, own].mean() for own in series])
        second, first = means.argsort()[-2:]
        # Where nearly every image is of a series, a stray most likely is too.
        if changing[first] and (
            len(strays) < 0.15 * len(groups) or means[first] > max(0.04, 2 * means[second])
        ):
            yield series[first][0], int(index)


def _alignment(a: _View, b: _View, scale: np.ndarray | tuple[int, int] = (1, 1)) -> np.ndarray | None:
    """The affine warp near `scale` that lays the grain of `b` on that of `a`. None if they look unlike."""
    spare = (1 - np.asarray(scale)) * (_THUMB - 1) / 2
    warp = np.column_stack([np.diag(scale), spare]).astype(np.float32)
    warp = _aligned(a.coarse, b.coarse, warp, _THUMB // 8 + int(np.abs(spare).max()))
    if _correlation(a.coarse, _warped(b.coarse, warp)) < 0.35:
        return None
    return _aligned(a.grain, b.grain, _rescaled(warp, _GRAIN / _THUMB), _GRAIN // 8)


def _aligned(fixed: np.ndarray, moving: np.ndarray, warp: np.ndarray, reach: int) -> np.ndarray:
    """`warp`, improved by the best shift of up to `reach` pixels, and then by small steps."""
    scores = fft.irfft2(fft.rfft2(_warped(moving, warp)) * fft.rfft2(fixed).conj())
    shifts = np.arange(-reach, reach + 1)
    best = shifts[list(cv2.minMaxLoc(scores[shifts][:, shifts])[3])].astype(np.float32)
    warp = np.column_stack([warp[:, :2], warp[:, 2] + warp[:, :2] @ best])
    with suppress(cv2.error):  # it gives up on images that have nothing in common
        stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 3e-3)
        better = cv2.findTransformECC(fixed, moving, warp.copy(), cv2.MOTION_AFFINE, stop, None, 1)[1]
        if np.abs(better - warp)[:, :2].max() < 0.25:
            return better
    return warp


def _rescaled(warp: np.ndarray, ratio: float) -> np.ndarray:
    """The same warp for images `ratio` times as large."""
    return np.column_stack([warp[:, :2], ratio * warp[:, 2] + (ratio - 1) / 2 * (1 - warp[:, :2].sum(1))])


def _warped(image: np.ndarray, warp: np.ndarray, extend: bool = False) -> np.ndarray:
    border = cv2.BORDER_REPLICATE if extend else cv2.BORDER_CONSTANT
    return cv2.warpAffine(image, warp, image.shape, None, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, border)


def _whitened(image: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The image with all frequencies equally strong, which leaves little of straight edges and stripes."""
    fade = np.minimum(np.arange(1, _GRAIN + 1), np.arange(_GRAIN, 0, -1)).clip(max=7).astype(np.float32)
    spectrum = fft.fft2(_contrast(image, 2) * fade * fade[:, None])
    power = fft.ifftshift(_blur(fft.fftshift(np.abs(spectrum) ** 2), 1))
    cycles = fft.fftfreq(_GRAIN, 1 / _GRAIN)
    radius = np.hypot(cycles[:, None] / sides[0], cycles / sides[1])  # per pixel that the image really has
    band = (1 - np.exp(-((radius / 0.06) ** 2))) * np.exp(-((radius / 0.42) ** 4))
    return fft.ifft2(spectrum * band / np.sqrt(power + 1e-9)).real


def _contrast(image: np.ndarray, sigma: float) -> np.ndarray:
    """The detail finer than `sigma`, about equally strong everywhere."""
    detail = image - _blur(image, sigma)
    energy = _blur(detail**2, 2 * sigma)
    return detail / np.sqrt(energy + 0.1 * np.median(energy[::4, ::4]) + 1e-6)


def _detail(thumb: np.ndarray) -> np.ndarray:
    return _blur(thumb, 0.7) - _blur(thumb, 2)


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / np.sqrt(np.vdot(a, a) * np.vdot(b, b) + 1e-9))


def _turned(image: np.ndarray, turn: int) -> np.ndarray:
    """One of the eight flips and quarter turns. 0 leaves the image as it is."""
    return (image.T if turn & 4 else image)[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1].copy()


def _digest(signature: np.ndarray) -> bytes:
    return hashlib.sha256(signature.tobytes()).digest()


def _thumb(signature: np.ndarray) -> np.ndarray:
    return signature[: _THUMB**2].reshape(_THUMB, _THUMB).astype(np.float32)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _resized(image: np.ndarray, shape: Sequence[int] | np.ndarray) -> np.ndarray:
    return cv2.resize(image, (int(shape[1]), int(shape[0])), interpolation=cv2.INTER_AREA)
