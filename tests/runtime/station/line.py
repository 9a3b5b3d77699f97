"""A tiny model, images that it passes and fails, and a controller's side of a station."""

import json
import time
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
from PIL import Image

from contreg_d2.runtime.station.record import Record

RELEASED = Path(__file__).parents[2] / "released"
BUNDLE, OTHER_MODEL = RELEASED / "2ae794a/bundle", RELEASED / "6a64689/model.onnx"
IMAGES = RELEASED / "2ae794a/data/images/train"
# Their top scores are 0, 0.107 and 0.52, and the threshold is 0.118.
GOOD, DOUBTFUL, BAD = ((IMAGES / f"train_000{number}.png").read_bytes() for number in (1, 7, 3))


def saved(kind, *pages, gain=1, **options):
    """Image files as the pages of one file of another kind."""
    first, *later = (
        Image.fromarray((np.asarray(Image.open(BytesIO(page))) * float(gain)).clip(0, 255).astype("u1"))
        for page in pages
    )
    stream = BytesIO()
    first.save(stream, kind, **options, **({"save_all": True, "append_images": later} if later else {}))
    return stream.getvalue()


def until(condition):
    end = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.03)
    return result


class Client:
    def __init__(self, port, output):
        self.port, self.output = port, output

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=90)

    def call(self, path, body=None, headers=(), **query):
        """The status, and the JSON or else the bytes. With a body it is a POST."""
        connection = self.connect()
        connection.request(
            "GET" if body is None else "POST", f"{path}?{urlencode(query)}", body, dict(headers)
        )
        response = connection.getresponse()
        content = response.read()
        connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(content) if is_json else content

    def get(self, path, **query):
        return self.call(path, **query)[1]

    def judge(self, image, **query):
        return self.call("/judge", image, **query)[1]

    def notices(self):
        status = self.get("/status")
        return " ".join(status["faults"] + status["warnings"])

    def rows(self, at_least=0):
        record = Record(self.output)
        until(lambda: len(record.rows("SELECT id FROM verdicts")) >= at_least)
        return [dict(row) for row in record.rows("SELECT * FROM history ORDER BY id")]

    def files(self, at_least=0):
        return [(row["file"], row["verdict"]) for row in self.rows(at_least)]
