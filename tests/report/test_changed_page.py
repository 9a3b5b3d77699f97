from io import BytesIO

import numpy as np
from PIL import Image

from contreg_d2.evaluation.paired import Change
from contreg_d2.report.pictures import draw_change
from contreg_d2.runtime import AcceptanceRule, Observation
from contreg_d2.runtime.detections import Category, Detections
from contreg_d2.runtime.pipeline import Pipeline
from tests.data.exports import record


def test_a_changed_verdict_shows_the_page_that_decided(tmp_path):
    dark, bright = (Image.new("L", (64, 64), level) for level in (40, 200))
    dark.save(tmp_path / "a.tif", save_all=True, append_images=[bright])
    found = Detections(np.array([[2.0, 2, 9, 9]]), np.array([0.6]), np.array([0]), [Category(1, "pit")])
    seen = Observation(found[:0], later_pages=(Observation(found),))
    verdicts = [AcceptanceRule(threshold).judge(seen) for threshold in (0.9, 0.5)]
    change = Change("test", record("a", path=tmp_path / "a.tif"), *verdicts)
    picture = Image.open(BytesIO(draw_change(change, [Pipeline(categories=[], size=64, tiled=False)] * 2)))
    assert [picture.getpixel((x, 200)) for x in (200, 500)] == [(200, 200, 200)] * 2
