"""The stored samples of a decoded image, and their conversion to upright 8-bit BGR."""

from typing import NamedTuple

import cv2
import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.imaging.intensity import (
    PER_IMAGE_RANGE,
    PixelRange,
    SampleStatistics,
    measure_samples,
    scale_to_uint8,
)
from caffe_lite.imaging.transparency import composite_on_background, compute_opacity

PIXEL_LIMIT_MESSAGE = f"the image has more than the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
CORRUPT_FILE_MESSAGE = "cannot be decoded: the file is truncated or is not an image"

_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
"""The `cv2.flip` code for each orientation. Orientations 5 to 8 are transposed first."""


class Raster(NamedTuple):
    """The samples of an image as they are stored."""

    samples: np.ndarray
    """(H, W) gray, or (H, W, C) gray, gray + alpha, BGR or BGRA, of any real dtype."""
    orientation: int = 1
    """The EXIF orientation, from 1 to 8, that is still to be applied."""
    white_level: int | None = None
    """The sample value of white, if the file declares one below the maximum of the dtype."""
    has_more_pages: bool = False
    """Whether the file holds further images, which are not decoded."""

    @property
    def upright_size(self) -> tuple[int, int]:
        """The (height, width) after the orientation is applied."""
        return orient_size(self.samples.shape[:2], self.orientation)


def convert_to_bgr(raster: Raster, pixel_range: PixelRange = PER_IMAGE_RANGE) -> np.ndarray:
    """Return the upright, opaque (H, W, 3) uint8 BGR image. It may be `raster.samples` itself."""
    colors, opacity = _split_alpha(raster.samples)
    if colors.dtype != np.uint8 or raster.white_level:
        visible_mask = None if opacity is None else opacity > 0
        pixel_range = PER_IMAGE_RANGE if colors.dtype == np.uint8 else pixel_range
        colors = scale_to_uint8(colors, raster.white_level, visible_mask, pixel_range)
    if colors.shape[2] == 1:
        colors = cv2.cvtColor(colors, cv2.COLOR_GRAY2BGR)
    if opacity is not None:
        colors = composite_on_background(colors, opacity)
    if raster.orientation >= 5:
        colors = cv2.transpose(colors)
    if raster.orientation in _FLIP_CODES:
        colors = cv2.flip(colors, _FLIP_CODES[raster.orientation])
    return colors


def measure_raster(raster: Raster) -> SampleStatistics | None:
    """Return the statistics of the visible samples, or None if they need no scaling."""
    colors, opacity = _split_alpha(raster.samples)
    visible_mask = None if opacity is None else opacity > 0
    return measure_samples(colors, raster.white_level, visible_mask)


def orient_size(stored_size: tuple[int, ...], orientation: int) -> tuple[int, int]:
    """Return the (height, width) that `stored_size` has once `orientation` is applied."""
    height, width = stored_size
    return (width, height) if orientation >= 5 else (height, width)


def normalize_orientation(tag_value: object) -> int:
    """Return the value of an orientation tag, or 1 if it is absent or invalid."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else 1


def check_pixel_count(pixel_count: int) -> None:
    """Raise CaffeError if `pixel_count` exceeds the limit for one image."""
    if pixel_count > limits.MAX_IMAGE_PIXELS:
        raise CaffeError(PIXEL_LIMIT_MESSAGE)


def _split_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (H, W, 1 or 3) colors, and the (H, W) opacity or None for an opaque image."""
    samples = np.atleast_3d(samples)
    if samples.shape[2] not in (2, 4):
        return samples, None
    if samples.dtype == np.uint8 and samples.shape[2] == 4:  # OpenCV is much faster than slicing.
        colors = cv2.cvtColor(samples, cv2.COLOR_BGRA2BGR)
        return colors, compute_opacity(cv2.extractChannel(samples, 3))
    return samples[..., :-1], compute_opacity(samples[..., -1])
