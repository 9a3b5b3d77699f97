"""Decoding a JPEG so that lost data is an error.

libjpeg paints the rest of the image grey when it meets the end marker early, and Pillow does not pass its
warning on.
"""

from io import BytesIO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_END, _SCAN = b"\xff\xd9", b"\xff\xda"
_LOOK_AHEAD = b"\xff\x00" * 8  # the decoder reads up to 64 bits past the last one that it needs
_FILLER = bytes(range(1, 255))


def load_jpeg(content: bytes, notes: list[str]) -> Image.Image:
    """The decoded image. Raises OSError if its data ends early; `notes` is told of a missing end marker."""
    stream = BytesIO(content)
    JpegImageFile(stream)
    start = stream.tell()  # of the first scan: a thumbnail before it has an end marker of its own
    end = content.find(_END, start)
    data = content[:end] if end >= 0 else content.rstrip(b"\0")  # zeros: reserved, and never written
    if data.find(_SCAN, start) < 0:
        # Without the marker, the decoder waits for more data, which Pillow does report.
        image = _loaded(data + _LOOK_AHEAD)
    else:
        # Several scans need the marker. Whole ones never read what is put before it.
        image = _loaded(data + _END)
        if image.tobytes() != _loaded(data + _FILLER + _END).tobytes():
            raise OSError("its data ends early")
    if end < 0:
        notes.append("JPEG files that lack their end marker, but no pixels")
    return image


def _loaded(content: bytes) -> Image.Image:
    image = JpegImageFile(BytesIO(content))
    image.load()
    return image
