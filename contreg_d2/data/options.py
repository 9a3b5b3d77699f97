"""What the user can say about a folder where its files leave room for doubt."""

from dataclasses import dataclass

MASK_CLASSES = ("auto", "value", "folder", "one")
MASK_BACKGROUNDS = ("auto", "black", "white")


@dataclass(frozen=True)
class ReadOptions:
    """Settings of the readers. In upper case, each is a key under DATASETS.

    Attributes:
        encoding: of text, YAML, JSON and XML files that have no byte-order mark or declaration.
        crowd_as_targets: whether boxes marked `iscrowd` are learnt and scored like any other.
        mask_classes: where the class of a mask's region comes from; one of `MASK_CLASSES`.
        mask_background: the colour of good surface in a mask; one of `MASK_BACKGROUNDS`.
        mask_max_gap: regions of one class with at most this many pixels between them are one defect.
        mask_min_area: a defect of fewer pixels is dropped, unless the mask has none that is larger.
    """

    encoding: str = "utf-8"
    crowd_as_targets: bool = False
    mask_classes: str = "auto"
    mask_background: str = "auto"
    mask_max_gap: int = 2
    mask_min_area: int = 4
