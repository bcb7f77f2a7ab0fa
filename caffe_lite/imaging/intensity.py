"""Contrast-preserving conversion of samples of any type and range to 8 bits.

The result depends only on the samples and on the model's PIXEL_RANGE, so training and detection see
the same pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

PixelRange = tuple[float, ...]
"""The sample values of black and of white."""
PER_IMAGE_RANGE: PixelRange = (0.0, 0.0)
"""No image fits this range, so each one is scaled by its own samples."""

MIN_CONTRAST = 64
"""An image that would span fewer gray levels than this is stretched over all 256."""

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_WHITE_LEVELS_OF_8_BIT_DATA = (1, 255, 255 * 256, 255 * 257)
_MIN_8_BIT_MAXIMUM = 16
"""Smaller integers are counts or labels, which would look black as 8-bit levels."""
_NO_DATA_VALUES = (-9999, -32767, -32768, -(2**31))
_MAX_MAGNITUDE = 1e30
"""Beyond this lie the no-data values of float rasters, such as -3.4e38."""
_OUTLIER_QUANTILE = 0.001
_MAX_UINT16 = 65535
_MAX_MARKER_FRACTION = 0.02
_SUBSAMPLE_SIZE = 1 << 16
_MIN_VISIBLE_FRACTION = 1 / 16
"""An image that spans less of its range than this looks black or flat."""
_MAX_CLIPPED_FRACTION = 1 / 4
"""How far, as a fraction of a shared range, an image may reach beyond it."""


class SampleStatistics(NamedTuple):
    """The statistics from which an image's pixel range is inferred."""

    low: float
    """The smallest sample that is not an outlier."""
    high: float
    """The largest sample that is not an outlier."""
    holds_integers: bool
    white_level: int | None
    """The sample value of white, if the file declares it."""


@np.errstate(all="ignore")  # A NaN may be signaling, and an outlier may overflow, then saturate.
def scale_to_uint8(
    samples: np.ndarray,
    white_level: int | None = None,
    valid_mask: np.ndarray | None = None,
    pixel_range: PixelRange = PER_IMAGE_RANGE,
) -> np.ndarray:
    """Map `samples` linearly to uint8, with one scale for all channels.

    Args:
        samples: (H, W, C), of any real dtype. NaN and no-data values become 0.
        white_level: The value of white, if the file declares it. Otherwise it is inferred.
        valid_mask: (H, W) bool, False for pixels that must not affect the scale.
        pixel_range: Used unless it would leave the image black or saturate much of its range.
    """
    values = _replace_missing_with_nan(samples, valid_mask)
    low, high = find_range(values)
    if np.isnan(low):
        return np.zeros(samples.shape, np.uint8)
    statistics = _compute_statistics(values, low, high, white_level)
    if not _fits_range(statistics, pixel_range):
        exact_level = None if white_level else _find_8_bit_white_level(values, low, high)
        if exact_level:
            return _quantize_samples(values, 0, exact_level)
        pixel_range = _infer_range(statistics)
    black, white = pixel_range
    if statistics.holds_integers and black == 0 and white > 255:
        # Truncation matches the libraries that drop the low bits.
        return _clip_to_uint8(np.floor(values * (256 / (white + 1))))
    return _quantize_samples(values, black, white)


@np.errstate(all="ignore")
def measure_samples(
    samples: np.ndarray, white_level: int | None, valid_mask: np.ndarray | None
) -> SampleStatistics | None:
    """Return the statistics of `samples`. The arguments are those of `scale_to_uint8`.

    Returns:
        None if the samples are 8-bit levels in any dtype, or if all of them are missing.
    """
    if samples.dtype == np.uint8:
        return None
    values = _replace_missing_with_nan(samples, valid_mask)
    low, high = find_range(values)
    if np.isnan(low) or (not white_level and _find_8_bit_white_level(values, low, high)):
        return None
    return _compute_statistics(values, low, high, white_level)


def infer_shared_range(images: Sequence[SampleStatistics]) -> PixelRange:
    """Return the range of `images` taken together, or PER_IMAGE_RANGE if it would flatten some."""
    white_levels = {image.white_level for image in images}
    black, white = _infer_range(
        SampleStatistics(
            low=min(image.low for image in images),
            high=max(image.high for image in images),
            holds_integers=all(image.holds_integers for image in images),
            white_level=white_levels.pop() if len(white_levels) == 1 else None,
        )
    )
    spans = [image.high - image.low for image in images if _fits_range(image, (black, white))]
    min_span = _MIN_VISIBLE_FRACTION * (white - black)
    if len(spans) <= len(images) / 2 or min(spans) < min_span:
        return PER_IMAGE_RANGE
    return float(black), float(white)


def _compute_statistics(
    values: np.ndarray, low: float, high: float, white_level: int | None
) -> SampleStatistics:
    low, high = _exclude_outliers(values, low, high)
    low, high = _exclude_fill_values(values, low, high)
    holds_integers = high > 1 and is_integral(_subsample_pixels(values))
    return SampleStatistics(low, high, holds_integers, white_level)


def _fits_range(statistics: SampleStatistics, pixel_range: PixelRange) -> bool:
    black, white = pixel_range
    overshoot = max(black - statistics.low, statistics.high - white)
    # Only a range that starts at 0 can be that of a greater bit depth than the image's.
    is_black = black == 0 and statistics.high < _MIN_VISIBLE_FRACTION * white
    return black < white and overshoot <= _MAX_CLIPPED_FRACTION * (white - black) and not is_black


def _infer_range(statistics: SampleStatistics) -> PixelRange:
    low = statistics.low
    high = statistics.high
    white_level = statistics.white_level or _infer_white_level(high, statistics.holds_integers)
    if white_level is None or low < 0 or 0 < high - low < white_level * MIN_CONTRAST / 256:
        return low, high
    return 0, white_level


def _replace_missing_with_nan(samples: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
    """Return a copy in a float type that holds the samples exactly."""
    values = samples.astype(np.result_type(samples.dtype, np.float32))
    if samples.dtype.kind != "u" or samples.itemsize > 2:
        values[~(np.abs(values) <= _MAX_MAGNITUDE)] = np.nan
        minimum = find_range(values)[0]
        if minimum in _NO_DATA_VALUES:
            values[values == minimum] = np.nan
    if valid_mask is not None:
        values[~valid_mask] = np.nan
    return values


def find_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum, which are NaN only if all values are."""
    return float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))


def _find_8_bit_white_level(values: np.ndarray, low: float, high: float) -> int | None:
    """Return the value of white if `values` are 8-bit levels that were only widened or scaled."""
    for level in _WHITE_LEVELS_OF_8_BIT_DATA:
        if low < 0 or high > level or (level == 255 and high < _MIN_8_BIT_MAXIMUM):
            continue
        # The subsample rejects most images at little cost.
        if all(is_integral(part * 255 / level) for part in (_subsample_pixels(values), values)):
            return level
    return None


def is_integral(values: np.ndarray) -> bool:
    """Return whether all float `values` other than NaN are integers, to rounding."""
    return not (np.abs(values - np.rint(values)) > np.abs(values).clip(max=255) * 1e-6).any()


def _subsample_pixels(values: np.ndarray) -> np.ndarray:
    step = max(int((values.size / _SUBSAMPLE_SIZE) ** 0.5), 1)
    return values[::step, ::step]


def _exclude_outliers(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the range without hot and dead pixels, if those account for most of it.

    Such pixels are both rare and isolated. Thin lines are not rare, and small objects survive a
    3x3 median filter, so both stay within the range.
    """
    subsample = _subsample_pixels(values)
    subsample = subsample[~np.isnan(subsample)]
    if not subsample.size:
        return low, high
    quantiles = np.quantile(subsample, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], method="nearest")
    max_span = (high - low) / 4
    if quantiles[1] - quantiles[0] > max_span:
        return low, high
    filled = np.nan_to_num(values.astype(np.float32), copy=False, nan=quantiles[0])
    filtered_low, filtered_high = find_range(cv2.medianBlur(filled, 3))
    inner_low = min(filtered_low, float(quantiles[0]))
    inner_high = max(filtered_high, float(quantiles[1]))
    return (inner_low, inner_high) if 0 < inner_high - inner_low <= max_span else (low, high)


def _exclude_fill_values(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the range without zero padding or a few samples of 65535, if the rest would be flat.

    The rest gets half of the range, so that the excluded samples still stand out.
    """
    if low != 0 and high != _MAX_UINT16:
        return low, high
    subsample = _subsample_pixels(values)
    is_zero = subsample == 0
    is_saturated = subsample == _MAX_UINT16
    border_fraction = np.mean([is_zero[[0, -1]].mean(), is_zero[:, [0, -1]].mean()])
    is_padded = border_fraction > 1 / 8 and is_zero.mean() < 1 / 2
    has_markers = 0 < is_saturated.mean() < _MAX_MARKER_FRACTION
    if not (is_padded or has_markers):
        return low, high
    is_fill = ((values == 0) & is_padded) | ((values == _MAX_UINT16) & has_markers)
    inner_low, inner_high = find_range(np.where(is_fill, np.nan, values))
    span = inner_high - inner_low
    if not 0 < span <= _MIN_VISIBLE_FRACTION * (high - low):
        return low, high
    if is_padded:
        inner_low -= span
    if has_markers:
        inner_high += span
    return max(low, inner_low), min(high, inner_high)


def _infer_white_level(high: float, holds_integers: bool) -> int | None:
    """Return the smallest conventional value of white that is at least `high`."""
    levels = [2**depth - 1 for depth in _BIT_DEPTHS] if holds_integers else [1, 255]
    return next((level for level in levels if high <= level), None)


def _quantize_samples(values: np.ndarray, black_level: float, white_level: float) -> np.ndarray:
    span = white_level - black_level
    if span == 0:
        return np.where(np.isnan(values), np.uint8(0), np.uint8(128))
    return _clip_to_uint8(np.rint((values - black_level) / span * 255))


def _clip_to_uint8(levels: np.ndarray) -> np.ndarray:
    """Clip `levels` to uint8, with 0 for NaN."""
    return np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels).astype(np.uint8)
