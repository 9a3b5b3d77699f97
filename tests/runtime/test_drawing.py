import numpy as np
import pytest
from PIL import Image

from contreg_d2.runtime.acceptance import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.drawing import Preview, class_colour, contact_sheet, draw_boxes

RED = (255, 0, 0)


def extent_of(picture, colour):
    rows, columns = np.nonzero((np.asarray(picture) == colour).all(2))
    return [columns.min(), rows.min(), columns.max(), rows.max()]


@pytest.mark.parametrize("channels", [1, 3])
def test_boxes_scale_with_the_picture(channels):
    image = np.full((50, 100, channels), 90, np.uint8)
    picture = draw_boxes(image, np.array([[10, 20, 60, 40]]), [""], [RED], longest_side=200)
    assert (picture.size, picture.getpixel((70, 60))) == ((200, 100), (90, 90, 90))
    assert extent_of(picture, RED) == [20, 40, 120, 80]


def test_a_speck_stays_visible():
    picture = draw_boxes(
        np.zeros((400, 4000, 1), np.uint8), np.array([[1999, 199, 2001, 201]]), [""], [RED], 400
    )
    assert extent_of(picture, RED) == [195, 15, 205, 25]


def test_of_many_doubts_only_the_best_three_places_are_drawn():
    lefts = np.r_[10, np.arange(10, 500, 60)]
    boxes = np.stack([lefts, lefts * 0 + 200, lefts + 40, lefts * 0 + 240], 1).astype(float)
    found = Detections(boxes, np.linspace(0.3, 0.1, 10), np.zeros(10, int), [Category(1, "pit")])
    rule, preview = AcceptanceRule(0.9, review_threshold=0.02), Preview(np.zeros((512, 512, 1), np.uint8))
    picture = preview.draw(rule.judge(Observation(found)))
    drawn = [left for left in lefts[1:] if picture.getpixel((left + 20, 240)) == class_colour(0)]
    assert drawn == [10, 70, 130]
    nothing = AcceptanceRule(0.9, review_threshold=0).judge(Observation(found[:0]))
    assert preview.draw(nothing).getpixel((256, 511)) == picture.getpixel((256, 511))


def test_any_text_is_drawn_and_different_names_look_different():
    labels = ["긁힘", "찍힘", "$x^$", "<b>x</b>", "a\nb", "\udcff", "x" * 5000]
    image, box = np.zeros((60, 200, 1), np.uint8), np.array([[0, 0, 30, 20]])
    assert (
        len({draw_boxes(image, box, [label], longest_side=200, colours=[RED]).tobytes() for label in labels})
        == 7
    )
    assert not np.asarray(draw_boxes(image, np.zeros((0, 4)), [], [], 1024)).any()


def test_a_sheet_holds_each_picture_whole_in_rows():
    colours = [RED, (0, 255, 0), (0, 0, 255)]
    sizes = [(40, 30), (20, 50), (40, 10)]
    sheet = contact_sheet(list(map(Image.new, ["RGB"] * 3, sizes, colours)), ["long " * 50, "불량\nb", ""], 2)
    first, second, third = extents = [extent_of(sheet, colour) for colour in colours]
    assert [(x1 - x0 + 1, y1 - y0 + 1) for x0, y0, x1, y1 in extents] == sizes
    assert first[2] < second[0]
    assert second[3] < third[1]
