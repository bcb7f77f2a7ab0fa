"""Parsing of the numbers, flags and shapes that several annotation formats contain."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe_lite.errors import CaffeError

_MAX_MAGNITUDE = 1e100
"""The bound that keeps sums and products of coordinates finite."""


def parse_number(value: Any, description: str) -> float:
    """Convert a number or a string to a float, or raise a CaffeError that names `description`."""
    try:  # `contextlib.suppress` would dominate the time of reading a box.
        number = float(value)
        if abs(number) < _MAX_MAGNITUDE:
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise CaffeError(
        f"{description} must be a number such as 12 or 12.5, not '{str(value).strip():.80}'"
    )


def parse_flag(value: Any) -> bool:
    """Return whether `value` is one of the usual spellings of true."""
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return (height, width), or None if a tool omitted either one, left it empty or wrote 0."""
    try:
        size = round(parse_number(height, "height")), round(parse_number(width, "width"))
    except CaffeError:
        return None
    return size if min(size) > 0 else None


def parse_cvat_rotation(attribute: Any) -> float:
    """Return the degrees in the `rotation` attribute of CVAT's VOC and COCO exports.

    The result is 0 for any value but a number, since users can define an attribute of that name.
    """
    try:
        return 0 if isinstance(attribute, bool) else parse_number(attribute, "rotation")
    except CaffeError:
        return 0


def enclose_points(points: Sequence[Sequence[Any]], description: str) -> list[float]:
    """Return x1, y1, x2, y2 around unparsed (x, y) `points`. Errors name `description`."""
    coordinates = np.array(
        [[parse_number(value, f"{description}: a point") for value in point] for point in points]
    )
    return [*coordinates.min(axis=0), *coordinates.max(axis=0)]


def enclose_rotated_box(
    corners: list[float], degrees: float, pivot: Sequence[float] | None = None
) -> list[float]:
    """Return the axis-aligned box around the box x1, y1, x2, y2 after a clockwise rotation.

    The rotation is about the point `pivot`, or by default about the center of the box.
    """
    if not degrees:
        return corners
    points = np.array([complex(x, y) for x in corners[::2] for y in corners[1::2]])
    center = points.mean() if pivot is None else complex(*pivot)
    points = (points - center) * np.exp(1j * np.radians(degrees)) + center
    return [points.real.min(), points.imag.min(), points.real.max(), points.imag.max()]
