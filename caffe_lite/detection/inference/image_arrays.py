"""Conversion of callers' image arrays to BGR on the 0-255 scale that nets are trained on."""

import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.imaging.intensity import (
    MIN_CONTRAST,
    PER_IMAGE_RANGE,
    PixelRange,
    find_range,
    is_integral,
)
from caffe_lite.imaging.raster import Raster, convert_to_bgr
from caffe_lite.opencv_errors import translate_memory_errors

_MAX_OVERSHOOT = 64
"""How far noise or interpolation may take an image on the 0-255 scale beyond that range."""
_MAX_NORMALIZED_MAGNITUDE = 4
"""Above the values of a 0-1 image, and of one standardized with ImageNet's mean and std."""


@translate_memory_errors()
def convert_array_to_bgr(
    image: np.ndarray, pixel_range: PixelRange = PER_IMAGE_RANGE
) -> np.ndarray:
    """Return (H, W, 3) BGR pixels from 0 to 255 for a gray, BGR or BGRA array of any real dtype.

    An array on that scale keeps its dtype and values. Any other gives the uint8 pixels of a file
    with the same samples.
    """
    if image.dtype.kind not in "buif":
        raise CaffeError(f"an image must hold real numbers from 0 to 255, not {image.dtype}")
    samples = image[..., None] if image.ndim == 2 else image
    if samples.ndim != 3 or samples.shape[2] not in (1, 3, 4) or not samples.size:
        raise CaffeError(f"an image must be (height, width, 3) in BGR order, not {image.shape}")
    colors = samples[..., :3]
    if _can_pass_unscaled(colors):
        if samples.shape[2] < 4 or samples[..., 3].min() == samples[..., 3].max():
            return np.repeat(colors, 3, axis=2) if colors.shape[2] == 1 else colors
        samples = np.dstack([colors.clip(0, 255).round(), samples[..., 3]])
        pixel_range = PER_IMAGE_RANGE
    return convert_to_bgr(Raster(samples), pixel_range)


def _can_pass_unscaled(colors: np.ndarray) -> bool:
    """Return whether (H, W, C) `colors` need no scaling. Raise CaffeError if that is ambiguous."""
    if colors.dtype.kind in "bu":
        return False  # `convert_to_bgr` leaves uint8 unchanged.
    min_value, max_value = find_range(colors)
    is_float = colors.dtype.kind == "f"
    overshoot = max(-min_value, max_value - 255, 0)
    contrast = max_value - min_value
    if contrast >= MIN_CONTRAST and overshoot <= (0.1 * contrast if is_float else 0):
        is_on_scale = overshoot <= _MAX_OVERSHOOT
    elif np.array_equal(colors[..., 1:], colors[..., :-1], equal_nan=True):
        is_on_scale = False  # Gray values may be measurements, such as temperatures.
    else:
        if is_float:
            _reject_normalized_image(colors, min_value, max_value)
        is_on_scale = max_value > 1 and overshoot <= _MAX_OVERSHOOT
    return is_on_scale and bool(np.isfinite(colors).all())


def _reject_normalized_image(colors: np.ndarray, min_value: float, max_value: float) -> None:
    is_normalized = max(-min_value, max_value) <= _MAX_NORMALIZED_MAGNITUDE
    if is_normalized and min_value >= 0 and max_value > 1 and is_integral(colors):
        return  # The image is a very dark frame.
    description = f"the {colors.dtype} image has values from {min_value:.3g} to {max_value:.3g}"
    if is_normalized and min_value > -_MAX_OVERSHOOT / 255:
        raise CaffeError(
            f"{description}, but a color image must be BGR from 0 to 255, and the channel order "
            "of a 0-1 image is unknown. For RGB, as from caffe.io.load_image, scikit-image or "
            "matplotlib, pass image[..., ::-1] * 255 (for RGBA, image[..., [2, 1, 0, 3]] * 255); "
            "for BGR, pass image * 255; or pass the path of the file"
        )
    if is_normalized or (-255 <= min_value < -_MAX_OVERSHOOT and max_value <= 255):
        raise CaffeError(
            f"{description}, as if a mean had been subtracted. Pass the image before "
            "normalization, as BGR from 0 to 255: the detector applies PIXEL_MEANS and PIXEL_STDS"
        )
