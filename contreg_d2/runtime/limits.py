"""A part's specification: from which size in millimetres a defect counts, and in which zones of the image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from contreg_d2.errors import UserError
from contreg_d2.files import read_json

from .detections import Detections
from .imaging.decoding import decode
from .imaging.images import DEFAULT_MAX_PIXELS
from .outlines import Mask
from .sizes import measure

Limit = float | Mapping[str, float]  # for all classes, or by class name

_EDGE = 1.0  # pixels: a defect that ends this near to the image's edge may go on beyond it
_TOUCH = 2  # pixels by which a box or an outline may fall short of what the defect touches
_IGNORED = (math.inf, math.inf)


@dataclass(frozen=True, kw_only=True)
class _Area:
    """A defect counts if it reaches either limit of its class. In a class without any, every one counts."""

    min_length_mm: Limit = field(default_factory=dict)
    min_area_mm2: Limit = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in ("min_length_mm", "min_area_mm2"):
            if isinstance(own := getattr(self, key), Mapping):
                own = {name: _number(value, f"{key} of {name}") for name, value in own.items()}
            object.__setattr__(self, key, own if isinstance(own, dict) else _number(own, key))

    def __str__(self) -> str:
        parts = []
        for limit, unit in (self.min_length_mm, "mm"), (self.min_area_mm2, "mm²"):
            by_class = limit if isinstance(limit, Mapping) else {"any defect": limit}
            parts += [f"{name} from {value:g} {unit}" for name, value in by_class.items()]
        return ", ".join(parts) or "any defect"

    def least(self, name: str) -> tuple[float, float]:
        """The length and the area from which a defect of this class counts."""
        limits = self.min_length_mm, self.min_area_mm2
        length, area = (own.get(name, math.inf) if isinstance(own, Mapping) else own for own in limits)
        return (0, 0) if (length, area) == _IGNORED else (length, area)


@dataclass(frozen=True, kw_only=True)
class Zone(_Area):
    """A part of the image with limits of its own, in place of the general ones.

    Attributes:
        name: for people.
        ignore: whether no defect counts here.
        polygon: its corners as [x, y], in the image's pixels.
        runs: in place of those, its pixels as `Mask.to_text` gives them. They come from a mask image.
    """

    name: str = ""
    ignore: bool = False
    polygon: Sequence[Sequence[float]] = field(default_factory=list)
    runs: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.ignore, bool):
            raise UserError(f"ignore must be true or false, not {self.ignore!r}")
        if self.ignore and (self.min_length_mm or self.min_area_mm2):
            raise UserError("an ignored zone can have no limits")
        points = self.polygon
        Mask.from_text(str(self.runs))
        if bool(len(points)) == bool(self.runs):
            raise UserError("it needs either a polygon or a mask")
        if len(points) in (1, 2) or any(np.shape(point) != (2,) for point in points):
            raise UserError("its polygon must list three or more corners as [x, y]")
        object.__setattr__(self, "polygon", [[_number(v, "a corner") for v in point] for point in points])

    def least(self, name: str) -> tuple[float, float]:
        return _IGNORED if self.ignore else super().least(name)


@dataclass(frozen=True, kw_only=True)
class Limits(_Area):
    """Which defects are out of specification. By default, all. Where there is doubt, a defect counts.

    Attributes:
        mm_per_pixel: the scale, or 0 if it is not known.
        margin: a detection counts from this share below a length, and likewise in both sides of an area.
        image_width, image_height: of the images that the zones were drawn for.
        zones: a defect is held to the strictest limits of all the places that it touches.
    """

    mm_per_pixel: float = 0.0
    margin: float = 0.15
    image_width: int = 0
    image_height: int = 0
    zones: Sequence[Zone] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, kind in (
            ("mm_per_pixel", float),
            ("margin", float),
            ("image_width", int),
            ("image_height", int),
        ):
            object.__setattr__(self, key, kind(_number(getattr(self, key), key)))
        object.__setattr__(self, "zones", list(self.zones))
        if self.margin >= 1:
            raise UserError(f"margin must be a share, such as 0.1 for 10 %, not {self.margin:g}")
        if self.in_mm and not self.mm_per_pixel:
            raise UserError(
                "a limit in millimetres needs a scale: set INPUT.MM_PER_PIXEL, or mm_per_pixel here"
            )
        if self.zones and not 0 < self.image_width * self.image_height <= DEFAULT_MAX_PIXELS * 100:
            raise UserError("zones need the image_width and image_height that they were drawn for")
        for number, (zone, mask) in enumerate(zip(self.zones, self.zone_masks, strict=True), 1):
            right, bottom = np.max([mask.box[2:], *zone.polygon], 0)
            if right > self.image_width or bottom > self.image_height:
                raise UserError(f"zone {number} reaches outside an image of {self._size_text}")
            if not mask or (zone.polygon and max(right, bottom) <= 1):
                raise UserError(f"zone {number} covers nothing: its corners must be in pixels")

    @classmethod
    def from_json(cls, content: Any, folder: Path | None = None, mm_per_pixel: float = 0.0) -> "Limits":
        """From plain values.

        Args:
            folder: where the images lie that zones name as their `mask`.
            mm_per_pixel: the scale, unless `content` states one.
        """
        content = _entries(cls, content)
        content["mm_per_pixel"] = content.get("mm_per_pixel") or mm_per_pixel
        if not isinstance(listed := content.pop("zones", []), list):
            raise UserError("zones must be a list")
        zones = []
        for number, zone in enumerate(listed, 1):
            try:
                zone = _entries(Zone, zone, *["mask"] * bool(folder))
                if folder and "mask" in zone:
                    zone["runs"] = _read_zone(folder / str(zone.pop("mask")), content).to_text()
                zones.append(Zone(**zone))
            except (UserError, TypeError, ValueError) as error:
                raise UserError(f"zone {number}: {error}") from error
        return cls(**content, zones=zones)

    @classmethod
    def read(cls, path: str | Path, class_names: Sequence[str], mm_per_pixel: float = 0.0) -> "Limits":
        """From a JSON file, for a model of these classes. Without a scale of its own it gets this one."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise UserError(f"{path}: no such file of limits")
        content = read_json(path)
        try:
            limits = cls.from_json(content, path.parent, mm_per_pixel)
            limits.require_classes(class_names)
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        return limits

    def require_classes(self, names: Sequence[str]) -> None:
        """Refuse a limit for any other class than these."""
        for limit in self._limits:
            if unknown := [name for name in limit if name not in names] if isinstance(limit, Mapping) else []:
                raise UserError(f"the model has no class {unknown[0]!r}, only {', '.join(names)}")

    def __str__(self) -> str:
        zones = (
            f"; in {zone.name or f'zone {number}'}: {'none' if zone.ignore else zone}"
            for number, zone in enumerate(self.zones, 1)
        )
        return f"Limits for detections and labels alike: {super().__str__()}{''.join(zones)}"

    def __bool__(self) -> bool:
        """Whether they can spare any defect."""
        return bool(self.zones) or self.in_mm

    @property
    def in_mm(self) -> bool:
        """Whether any limit is a size."""
        return any(self._limits)

    @property
    def _limits(self) -> list[Limit]:
        return [limit for own in (self, *self.zones) for limit in (own.min_length_mm, own.min_area_mm2)]

    @property
    def _size_text(self) -> str:
        return f"{self.image_width} × {self.image_height} px"

    @cached_property
    def zone_masks(self) -> list[Mask]:
        """The pixels of each zone."""
        size = self.image_height, self.image_width
        return [
            Mask.from_text(zone.runs) if zone.runs else Mask.of_outline([np.array(zone.polygon)], *size)
            for zone in self.zones
        ]

    @cached_property
    def _places(self) -> list[tuple[_Area, Mask]]:
        """Each zone with its pixels, and the general limits with all others."""
        rest = Mask.of_box((0, 0, self.image_width, self.image_height)) - Mask.union(self.zone_masks)
        return [(self, rest), *zip(self.zones, self.zone_masks, strict=True)]

    def decide_like(self, other: "Limits") -> bool:
        """Whether both count the same defects. A scale alone decides nothing."""
        return other == (self if self.in_mm else replace(self, mm_per_pixel=other.mm_per_pixel))

    def misfit(self, height: int, width: int) -> str:
        """Why an image of this size cannot be judged, or "" if it can."""
        if self.zones and (height, width) != (self.image_height, self.image_width):
            return f"wrong size: {width} × {height} px, but the zones are for {self._size_text}"
        return ""

    def ignores(self, points: np.ndarray) -> np.ndarray:
        """Whether each of N×2 points (x, y) lies in an ignored zone and in no other. See `misfit` too."""
        ignored, watched = np.zeros((2, len(points)), bool)
        for zone, mask in zip(self.zones, self.zone_masks, strict=True):
            (ignored if zone.ignore else watched)[mask.contains(points)] = True
        return ignored & ~watched

    def scaled(self, found: Detections) -> Detections:
        """`found` at this scale, if there is one."""
        return replace(found, mm_per_pixel=self.mm_per_pixel) if self.mm_per_pixel else found

    def counted(self, found: Detections, floor: float = 0.0) -> Detections:
        """The detections that count. Of those that score below `floor`, all but the best may be left out."""
        found = self.scaled(found)
        if not self or self.misfit(*found.image_size):
            return found
        kept: list[int] = []
        for index, counts in enumerate(self._decisions(found, 1 - self.margin, in_pieces=True)):
            kept += [index] * counts
            if kept and found.scores[index:].max() < floor:
                break
        return found[np.array(kept, int)]

    def tolerated(self, labels: Detections) -> np.ndarray:
        """Whether each of an image's labels is within specification. They need no margin."""
        return ~np.fromiter(self._decisions(labels, 1, in_pieces=False), bool, len(labels))

    def _decisions(self, found: Detections, share: float, in_pieces: bool) -> Iterator[bool]:
        """Whether each counts, from this `share` of its limits. Masks are made only where a box cannot tell.

        Args:
            in_pieces: whether one defect may have come as several, each too small. A detection then counts
                if it is large enough together with the surer ones of its class that it touches.
        """
        (height, width), boxes = found.image_size, found.boxes
        inside = ((boxes[:, :2] > _EDGE) & (boxes[:, 2:] < (width - _EDGE, height - _EDGE))).all(1)
        pixels = (share / self.mm_per_pixel if self.mm_per_pixel else 1) ** np.array([1, 2])
        groups, least, masks = np.full(len(found), -1), np.zeros((len(found), 2)), {}
        for index, name in enumerate(found.names):
            least[index] = self._least(name, found, index) * pixels
            longer = (boxes[index, 2:] - boxes[index, :2]).max()
            if (ignored := np.isinf(least[index]).all()) or not inside[index] or longer >= least[index, 0]:
                yield not ignored
                continue
            masks[index] = found.mask(index)
            if _reaches(boxes[index], masks[index], least[index]):
                yield True
                continue
            near = (boxes[:, :2] <= boxes[index, 2:] + _TOUCH) & (boxes[:, 2:] >= boxes[index, :2] - _TOUCH)
            joined = groups[near.all(1) & (found.labels == found.labels[index]) & (groups >= 0)]
            groups[index] = index
            if not (in_pieces and len(joined)):
                yield False
                continue
            groups[np.isin(groups, joined)] = index
            own = np.flatnonzero(groups == index)
            around = np.append(boxes[own, :2].min(0), boxes[own, 2:].max(0))
            yield _reaches(
                around, Mask.union(filter(None, (masks[i] for i in own.tolist()))), least[own].min(0)
            )

    def _least(self, name: str, found: Detections, index: int) -> np.ndarray:
        """The strictest length and area of the places that a detection touches."""
        if not self.zones:
            return np.array(self.least(name))
        box = found.boxes[index]
        # Outwards, so that a speck between the centres of pixels touches some.
        whole = np.append(np.floor(box[:2]), np.ceil(box[2:])).tolist()
        touched = [(place, part) for place, mask in self._places if (part := mask.within(whole))]
        # The box of a slanted scratch reaches into places that the scratch does not.
        if len(touched) > 1 and (mask := found.mask(index)) and measure(box, mask).span >= 1 - self.margin:
            grown = Mask.union(mask.moved(*step) for step in product((-_TOUCH, 0, _TOUCH), repeat=2))
            touched = [(place, part) for place, part in touched if part & grown]
        return np.min([place.least(name) for place, _ in touched] or [(0, 0)], 0)


def _reaches(box: np.ndarray, mask: Mask | None, least: np.ndarray) -> bool:
    """Whether a defect may have the length or the area of `least`, in pixels."""
    length, width, area, span = measure(box.tolist(), mask)
    # A box may hold a scratch from corner to corner, and a mask may lack a defect's faint ends.
    length, area = (length / span, area / span**2) if span else (math.hypot(length, width), area)
    return bool(length >= least[0] or area >= least[1])


def _read_zone(path: Path, limits: dict[str, Any]) -> Mask:
    """The bright pixels of an image. Its size is entered into `limits`, and must be any that they state."""
    levels = decode(path, DEFAULT_MAX_PIXELS).max(2)
    height, width = levels.shape
    stated = limits.setdefault("image_width", 0), limits.setdefault("image_height", 0)
    if any(stated) and stated != (width, height):
        raise UserError(f"{path} has {width} × {height} px, but the zones are for {stated[0]} × {stated[1]}")
    limits |= {"image_width": width, "image_height": height}
    top = float(levels.max())
    if levels.min() >= top / 4 or ((levels > top / 4) & (levels < top * 3 / 4)).mean() > 0.02:
        raise UserError(f"{path} must be white in the zone, and black elsewhere")
    return Mask.of_pixels(levels > top / 2)


def _entries(kind: type, content: Any, *others: str) -> dict[str, Any]:
    """A copy of `content`, which may hold only the fields of the dataclass `kind`, and `others`."""
    names = [*(own.name for own in fields(kind)), *others]
    if not isinstance(content, Mapping):
        raise UserError(f"expected an object with some of {', '.join(names)}, not {content!r:.40}")
    if unknown := [name for name in content if name not in names]:
        raise UserError(f"unknown entry {unknown[0]!r}; the entries are {', '.join(names)}")
    return dict(content)


def _number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1e9:
        raise UserError(f"{name} must be a number of 0 or more, not {value!r:.40}")
    return float(value)
