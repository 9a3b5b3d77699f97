import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.data.dataset.summary import covered_area


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 2, *[st.integers(1, 12)] * 2), max_size=12))
def test_covered_area_equals_the_count_of_painted_pixels(boxes):
    canvas = np.zeros((24, 24), bool)
    for x, y, width, height in boxes:
        canvas[y : y + height, x : x + width] = True
    corners = np.array([[x, y, x + width, y + height] for x, y, width, height in boxes], float).reshape(-1, 4)
    assert covered_area(corners) == canvas.sum()
