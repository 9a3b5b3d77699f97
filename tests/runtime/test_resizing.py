import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from contreg_d2.data.sampling.augment import rescale
from contreg_d2.runtime.imaging.images import resize


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 3]), st.floats(0.02, 3))
@example(64, 128, 3, 0.5)
@example(64, 128, 1, 0.25)
@example(70, 33, 3, 2)
def test_prediction_resizes_as_training_does(height, width, channels, scale):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    ours, theirs = resize(pixels, scale), rescale(pixels, scale)
    assert ours.shape == theirs.shape
    errors = np.abs(ours.astype(int) - theirs)
    assert errors.max() <= 1
    assert errors.sum() <= 2 + errors.size / 10  # a mean that ends in a half may go either way
