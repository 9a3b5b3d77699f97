"""Telling the lines of a YOLO pose set from polygons, which only all lines together can."""

import numpy as np

_KEYPOINT_MARGIN = 1.2  # keypoints may lie a little outside their box
_LEAST_INSIDE = 0.9


def hold_keypoints(lines: list[list[float]]) -> bool:
    """Whether lines of more than four coordinates are a box and its keypoints, rather than a polygon."""
    if len({len(line) for line in lines}) != 1:
        return False
    values = np.array(lines)
    centres, sides, rest = values[:, None, :2], values[:, None, 2:4], values[:, 4:]
    flagged = rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all()
    if flagged and (rest.shape[1] % 2 or (rest[:, 2::3] == 2).any()):
        return True  # no polygon has an odd count, or a corner so far outside the image
    if rest.shape[1] % 2:
        return False

    def in_box(points: np.ndarray) -> np.ndarray:
        return (2 * np.abs(points - centres) <= _KEYPOINT_MARGIN * sides).all(2)

    points = rest.reshape(len(values), -1, 3 if flagged else 2)[:, :, :2]
    inside = in_box(points) | (points == 0).all(2)
    # A polygon's second corner would lie among the others. A box's size, taken for a point, need not.
    return bool(inside.mean() >= _LEAST_INSIDE and (flagged or in_box(sides).mean() < 0.5))
