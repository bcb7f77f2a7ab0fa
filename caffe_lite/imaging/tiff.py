"""Decoding of gray and RGB TIFFs of any sample type and layout.

OpenCV silently misreads several layouts: separate planes, gray with alpha, multiband images and
white-is-zero images of more than 8 bits.
"""

import io
import itertools
import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from caffe_lite.errors import CaffeError
from caffe_lite.imaging.raster import Raster, check_pixel_count, normalize_orientation

_DIRECT_COLOR = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ORDINARY_LAYOUTS = ((PHOTOMETRIC.MINISBLACK, 1), (PHOTOMETRIC.RGB, 3))
_MAX_INSPECTED_PAGES = 16
_SAMPLES_PER_PIXEL = 4
"""An image with more bands counts as a larger one toward the limit on pixels."""


class TiffContent(NamedTuple):
    """The first page of a TIFF file."""

    raster: Raster | None
    """None for the layouts that OpenCV must decode."""
    orientation: int
    has_more_pages: bool


def decode_tiff(content: bytes) -> TiffContent:
    """Decode the first page. A malformed file can raise an exception of any type."""
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        orientation = normalize_orientation(page.tags.valueof("Orientation"))
        raster = None if _needs_opencv(page) else _decode_page(page, orientation, len(content))
        return TiffContent(raster, orientation, _has_more_pages(file))


def _decode_page(page: tifffile.TiffPage, orientation: int, file_size: int) -> Raster:
    height = page.imagelength
    width = page.imagewidth
    check_pixel_count(max(height * width, math.prod(page.shaped) // _SAMPLES_PER_PIXEL))
    if page.is_tiled:
        check_pixel_count(page.tilelength * page.tilewidth)
    if max(map(sum, zip(page.dataoffsets, page.databytecounts))) > file_size:
        raise CaffeError("cannot be decoded: the TIFF file is truncated")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    bands = np.moveaxis(planes, 0, -1).reshape(height, width, -1)
    if bands.dtype.kind not in "uif":
        raise CaffeError(f"the TIFF's samples are {bands.dtype}; save them as real numbers")
    is_packed = bands.dtype.kind == "u" and page.bitspersample < 8 * bands.itemsize
    white_level = 2**page.bitspersample - 1 if is_packed else None
    return Raster(_select_channels(bands, page), orientation, white_level)


def _has_more_pages(file: tifffile.TiffFile) -> bool:
    """Return whether another page follows the first, not counting thumbnails, pyramids or masks."""
    # A corrupt directory after the first page can raise any type, and leaves that page readable.
    with suppress(Exception):
        later_pages = itertools.islice(file.pages, 1, _MAX_INSPECTED_PAGES)
        return any(not (page.aspage().is_reduced or page.aspage().is_mask) for page in later_pages)
    return False


def _needs_opencv(page: tifffile.TiffPage) -> bool:
    """Return True for palette, CMYK, YCbCr and bilevel images, and for 8-bit LZW (for speed)."""
    if page.photometric not in _DIRECT_COLOR or page.bitspersample < 8:
        return True
    is_ordinary = (page.photometric, page.samplesperpixel) in _ORDINARY_LAYOUTS
    return is_ordinary and page.dtype == np.uint8 and page.compression == COMPRESSION.LZW


def _select_channels(bands: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """Return gray or BGR, then alpha if there is any, from (H, W, band count) `bands`."""
    last_band_type = page.extrasamples[-1] if page.extrasamples else None
    # OpenCV writes RGBA without declaring the fourth band.
    is_undeclared_alpha = last_band_type is None and bands.shape[2] == 4
    has_alpha = bands.shape[2] > 1 and (
        is_undeclared_alpha or last_band_type in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    )
    colors = bands[..., 2::-1] if bands.shape[2] - has_alpha >= 3 else bands[..., :1]
    if "GDAL_NODATA" in page.tags and colors.dtype != np.uint8:
        colors = np.where(colors == page.nodata, np.float32("nan"), colors)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colors = _invert_samples(colors, page.bitspersample)
    if not has_alpha:
        return _merge_planes(colors)
    alpha = bands[..., -1:]
    if last_band_type == EXTRASAMPLE.ASSOCALPHA:
        colors = _unpremultiply_alpha(colors, alpha)
    return np.concatenate([colors, alpha], axis=2)


def _merge_planes(colors: np.ndarray) -> np.ndarray:
    """Return a C-contiguous copy. Copying reversed channels in one step is slower."""
    merged = np.empty(colors.shape, colors.dtype)
    for channel in range(colors.shape[2]):
        merged[..., channel] = colors[..., channel]
    return merged


def _invert_samples(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    if samples.dtype.kind == "u":
        return 2**bit_depth - 1 - samples
    return -samples.astype(np.float64)


def _unpremultiply_alpha(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    opaque_level = 255 if alpha.dtype == np.uint8 else float(alpha.max())
    with np.errstate(all="ignore"):
        straight = np.where(alpha > 0, colors / alpha * opaque_level, colors)
        if colors.dtype.kind != "f":
            straight = np.rint(straight).clip(max=np.iinfo(colors.dtype).max)
        return straight.astype(colors.dtype)
