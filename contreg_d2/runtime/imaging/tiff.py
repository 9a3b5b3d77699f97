"""Grey and RGB TIFF files of any number type and layout, which Pillow refuses or misreads."""

from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ORIENTATION_TAG = 274
_NEARLY_BLACK = 16


class TiffPage:
    """One image of a TIFF file.

    Attributes:
        position: its place among all that the file holds, thumbnails included.
        plain: whether `pixels` can read it. A palette, CMYK, JPEG and few bits are left to Pillow.
    """

    def __init__(self, found: tifffile.TiffPage, position: int) -> None:
        self._page, self.position = found, position
        self.width, self.height = found.imagewidth, found.imagelength
        self.orientation = found.tags.valueof(_ORIENTATION_TAG, 1)
        self.deep = int(np.max(found.bitspersample)) > 8
        jpeg = found.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        # LZW needs imagecodecs, which the bundle of an 8-bit model does without.
        self._decodable = found.compression in tifffile.TIFF.DECOMPRESSORS
        shallow = found.dtype == np.uint8 and self._decodable and not jpeg
        self.plain = found.photometric in _PLAIN and (self.deep or shallow)
        self.plain &= int(np.min(found.bitspersample)) >= 8

    def require_whole(self) -> None:
        """Raise OSError if the file lacks data, in whose place decoders would silently put their own."""
        page, file = self._page, self._page.parent.filehandle
        ends = np.add(page.dataoffsets, page.databytecounts)
        if not all(page.databytecounts) or ends.max() > file.size:
            raise OSError("part of its data is missing")
        if page.compression == COMPRESSION.JPEG:
            file.seek(int(ends.max()) - 8)
            if not any(file.read(8)):  # where the end marker belongs
                raise OSError("its end was never written")

    def pixels(self, notes: list[str]) -> np.ndarray:
        """H×W×1 or H×W×3 as stored, with higher values brighter. `notes` is told of dropped bands."""
        page = self._page
        if not self._decodable:
            name = getattr(page.compression, "name", "unknown")
            raise ImportError(f"its compression, {name}, needs imagecodecs")
        self.require_whole()
        if page.imagedepth > 1:
            raise ValueError("it holds a volume")
        planes, _, height, width, samples = page.shaped
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        pixels = np.moveaxis(stored, 0, 2).reshape(height, width, planes * samples)
        if page.is_tiled and page.compression == COMPRESSION.NONE:
            # The frame check sees whole lines of zeros, but not a corner that starts at a tile's edge.
            last = pixels[-2:, :, -1]
            end = len(np.trim_zeros(last.any(0), "b"))
            if 0 < end < width and end % page.tilewidth == 0 and (last[:, end - 1] > _NEARLY_BLACK).all():
                raise OSError("its last tiles were never written")
        used = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        alphas = sum(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
        if pixels.shape[2] > used + alphas:
            read = "RGB" if used == 3 else "one"
            notes.append(f"TIFF files with further bands, of which only {read} is read")
        pixels = pixels[:, :, :used]
        if page.photometric != PHOTOMETRIC.MINISWHITE:
            return pixels
        return 2**page.bitspersample - 1 - pixels if pixels.dtype.kind == "u" else -pixels


def tiff_pages(stream: BinaryIO) -> tuple[list[TiffPage], str]:
    """The images of a file, without thumbnails and masks, and why it lacks further ones, or ""."""
    file = tifffile.TiffFile(stream)
    stored = [page.aspage() for page in file.pages]
    full = [TiffPage(page, n) for n, page in enumerate(stored) if not (page.is_reduced or page.is_mask)]
    pages = full or [TiffPage(stored[0], 0)]
    # tifffile takes a broken link to the next page for the end of the file.
    stream.seek(file.pages.next_page_offset or 0)
    if stream.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        return pages, f"whatever followed page {len(pages)} is missing"
    # ImageJ and tifffile may store a large stack behind its first page, and list no other.
    stacked = (file.imagej_metadata or {}).get("images", 1) > len(stored)
    if stacked or (stored[0].is_shaped and '"truncated": true' in stored[0].description):
        return pages, f"it lists only {len(pages)} of its images as pages"
    return pages, ""
