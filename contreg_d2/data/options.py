"""What the user can say about a folder where its files leave room for doubt."""

from dataclasses import dataclass

from contreg_d2.errors import UserError

MASK_CLASSES = ("auto", "value", "folder", "one")
MASK_BACKGROUNDS = ("auto", "black", "white")


@dataclass(frozen=True)
class ReadOptions:
    """Settings of the readers. In upper case, each is a key under DATASETS.

    Attributes:
        encoding: of all label files, class lists and split lists.
        crowd_as_targets: whether boxes marked `iscrowd` are learnt and scored like any other.
        accept_prelabels: whether model-labelled files are read, because a person has checked them.
        accept_empty: whether images without boxes count as good though they form a long stretch, or a name
            contradicts their empty label, because a person has checked them.
        mask_classes: where the class of a mask's region comes from; one of `MASK_CLASSES`.
        mask_background: the colour of good surface in a mask; one of `MASK_BACKGROUNDS`.
        mask_max_gap: regions of one class with at most this many pixels between them are one defect.
        mask_min_area: a defect of fewer pixels is dropped, unless the mask has none that is larger.
    """

    encoding: str = "utf-8"
    crowd_as_targets: bool = False
    accept_prelabels: bool = False
    accept_empty: bool = False
    mask_classes: str = "auto"
    mask_background: str = "auto"
    mask_max_gap: int = 2
    mask_min_area: int = 4

    def __post_init__(self) -> None:
        for name, choices in (("mask_classes", MASK_CLASSES), ("mask_background", MASK_BACKGROUNDS)):
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name in ("mask_max_gap", "mask_min_area"):
            self._require(name, getattr(self, name) >= 0, "0 or more")
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            self._require("encoding", False, "the name of a text encoding, such as gbk, cp949 or cp1252")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            key = f"DATASETS.{name.upper()} (--{name.replace('_', '-')})"
            raise UserError(f"{key} must be {expected}, not {getattr(self, name)!r}")
