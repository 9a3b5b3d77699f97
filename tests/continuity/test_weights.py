import torch
from hypothesis import given
from hypothesis import strategies as st

from contreg_d2.continuity import region_weights
from contreg_d2.continuity.terms import border_share, edge_excess
from tests.continuity.reference import painted_weights

BOXES = st.tuples(*[st.integers(-6, 30)] * 2, *[st.integers(0, 20)] * 2).map(
    lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3])
)


def test_check_values():
    boxes = torch.tensor([[8, 0, 20, 8], [12, 0, 16, 8]])
    expected = torch.tensor([[[1, 0.3, 0.65], [1, 1, 1]]])
    torch.testing.assert_close(region_weights([boxes], (16, 24), (2, 3), 0.3), expected)


@given(st.lists(st.lists(BOXES, max_size=5), min_size=1, max_size=3))
def test_weights_are_the_painted_union_resized_by_area(images):
    found = region_weights([torch.tensor(boxes).view(-1, 4) for boxes in images], (24, 32), (3, 4), 0.2)
    torch.testing.assert_close(found, torch.stack([painted_weights(b, (24, 32), 8, 0.2) for b in images]))


def test_mask_scale_grows_a_box_about_its_centre():
    found = region_weights([torch.tensor([[8, 6, 16, 10]])], (24, 32), (6, 8), 0.3, mask_scale=1.5)
    torch.testing.assert_close(found[0], painted_weights([(6, 5, 18, 11)], (24, 32), 4, 0.3))


def test_the_border_is_a_band_one_cell_wide():
    found = border_share([torch.tensor([[8, 8, 40, 40]])], (48, 48), (6, 6), 1.0)
    band = painted_weights([(12, 12, 36, 36)], (48, 48), 8, 0) - painted_weights(
        [(4, 4, 44, 44)], (48, 48), 8, 0
    )
    torch.testing.assert_close(found[0], band)


def test_an_image_edge_counts_and_the_edge_of_padding_does_not():
    images, valid = torch.full((1, 3, 8, 32), 50.0), torch.ones(1, 8, 32, dtype=torch.bool)
    images[..., 12:], images[..., 24:], valid[..., 24:] = 90, 0, False
    # All of the gradient lies in one of three real cells: three times the mean.
    torch.testing.assert_close(edge_excess(images, valid, (1, 4)), torch.tensor([[[0.0, 2, 0, 0]]]))
