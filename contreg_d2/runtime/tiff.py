"""Grey and RGB TIFF files of any number type and layout, which Pillow refuses or misreads."""

from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ORIENTATION_TAG = 274


class TiffPage:
    """One image of a TIFF file. Thumbnails and masks do not count as pages.

    Attributes:
        pages: how many the file has.
        position: this one's place among all that the file holds, thumbnails included.
        plain: whether `pixels` can read it. A palette, CMYK, JPEG and few bits are left to Pillow.
    """

    def __init__(self, stream: BinaryIO, page: int) -> None:
        stored = list(tifffile.TiffFile(stream).pages)
        kinds = [page.keyframe for page in stored]
        full = [index for index, kind in enumerate(kinds) if kind and not (kind.is_reduced or kind.is_mask)]
        self.pages, self.position = len(full) or 1, (full or [0])[page]
        self._page = found = stored[self.position].aspage()
        self.width, self.height = found.imagewidth, found.imagelength
        self.orientation = found.tags.valueof(_ORIENTATION_TAG, 1)
        self.deep = int(np.max(found.bitspersample)) > 8
        jpeg = found.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        # LZW needs imagecodecs, which the bundle of an 8-bit model does without.
        self._decodable = found.compression in tifffile.TIFF.DECOMPRESSORS
        shallow = found.dtype == np.uint8 and self._decodable and not jpeg
        self.plain = found.photometric in _PLAIN and (self.deep or shallow)
        self.plain &= int(np.min(found.bitspersample)) >= 8

    def pixels(self, notes: list[str]) -> np.ndarray:
        """H×W×1 or H×W×3 as stored, with higher values brighter. `notes` is told of dropped bands."""
        page = self._page
        if not self._decodable:
            raise ImportError(
                f"its compression, {getattr(page.compression, 'name', 'unknown')}, needs imagecodecs"
            )
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not all(page.databytecounts) or ends.max() > page.parent.filehandle.size:
            raise OSError("part of its data is missing")  # tifffile would fill it with zeros
        if page.imagedepth > 1:
            raise ValueError("it holds a volume")
        planes, _, height, width, samples = page.shaped
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        pixels = np.moveaxis(stored, 0, 2).reshape(height, width, planes * samples)
        used = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        alphas = sum(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
        if pixels.shape[2] > used + alphas:
            notes.append(
                f"TIFF files with further bands, of which only {'RGB' if used == 3 else 'one'} is read"
            )
        pixels = pixels[:, :, :used]
        if page.photometric != PHOTOMETRIC.MINISWHITE:
            return pixels
        return 2**page.bitspersample - 1 - pixels if pixels.dtype.kind == "u" else -pixels
