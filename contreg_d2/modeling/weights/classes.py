"""Carries what a class head has learnt over to another list of classes, by name."""

from collections.abc import Sequence

import torch
from torch import Tensor


def keep_classes(
    name: str, fresh: Tensor, learnt: Tensor, one_more: Sequence[int], old: Sequence[str], new: Sequence[str]
) -> None:
    """Copy into `fresh` all of `learnt` that belongs to no class, or to a class in both `old` and `new`.

    Args:
        name: the weight's name in its detector.
        one_more: the shape that `fresh` would have with one more class, which shows where the classes lie.
    """
    places = []
    for axis, (size, learnt_size, grown) in enumerate(zip(fresh.shape, learnt.shape, one_more, strict=True)):
        each = grown - size
        others = size - each * len(new)
        if learnt_size != each * len(old) + others:  # a layer that is only as wide as the classes are many
            return
        theirs = {entry: index for index, entry in enumerate(_entries(name, axis, old, each, others))}
        pairs = [(i, theirs[e]) for i, e in enumerate(_entries(name, axis, new, each, others)) if e in theirs]
        if not pairs:
            return
        places.append(torch.tensor(pairs).view(-1, *[1] * (fresh.dim() - 1 - axis), 2))
    if all(size == grown for size, grown in zip(fresh.shape, one_more, strict=True)):
        fresh.copy_(learnt)
    else:
        fresh[tuple(place[..., 0] for place in places)] = learnt[tuple(place[..., 1] for place in places)]


def _entries(
    name: str, axis: int, classes: Sequence[str], each: int, others: int
) -> list[tuple[str | None, int]]:
    """What each index along an axis stands for: one of `each` entries of a class, or one of the `others`."""
    # Detectron2 gives each class its four box corrections in a row, and each anchor its class scores.
    if "bbox_pred" in name:
        own = [(label, entry) for label in classes for entry in range(each)]
    else:
        own = [(label, entry) for entry in range(each) for label in classes]
    rest = [(None, entry) for entry in range(others)]
    # Among outputs, "no object" follows the classes. Among inputs, the class scores follow the features.
    return [*own, *rest] if axis == 0 else [*rest, *own]
