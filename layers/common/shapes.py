"""Shape arithmetic, and readers for the prototxt fields that describe axes and windows."""

import math
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.layer import normalize_axis

MAX_WINDOW_SIZE = 32767
"""The limit on a kernel size, stride, pad or dilation."""


def read_height_and_width(
    settings: Any, field: str, *, default: int | None, minimum: int
) -> tuple[int, int]:
    """Read a window field such as kernel_size, specified once, twice, or by its _h and _w forms.

    Args:
        settings: A ConvolutionParameter or a PoolingParameter.
        field: "kernel_size", "stride", "pad" or "dilation".
        default: The value if the field is absent, or None if it is required.
        minimum: The smallest valid value.
    """
    stem = field.removesuffix("_size")
    present = {descriptor.name: value for descriptor, value in settings.ListFields()}
    if f"{stem}_h" in present or f"{stem}_w" in present:
        if field in present:
            raise LayerError(f"specify {field}, or {stem}_h and {stem}_w, not both", field)
        sizes = [present.get(f"{stem}_h", 0), present.get(f"{stem}_w", 0)]
    elif field in present:
        sizes = [present[field]] if isinstance(present[field], int) else list(present[field])
    elif default is None:
        raise LayerError(f"{field} is missing")
    else:
        sizes = [default]
    if len(sizes) > 2:
        raise LayerError(f"{field} is specified {len(sizes)} times, but windows are 2-D", field)
    if not all(minimum <= size <= MAX_WINDOW_SIZE for size in sizes):
        raise LayerError(
            f"{field} must be from {minimum} to {MAX_WINDOW_SIZE} in height and width, "
            f"not {sizes[0]} x {sizes[-1]}",
            field,
        )
    return sizes[0], sizes[-1]


def read_axis(settings: Any, legacy_field: str, shape: Shape) -> int:
    """Read `axis`, or the `legacy_field` that it replaced, as a non-negative axis of `shape`."""
    if settings.HasField(legacy_field) and settings.HasField("axis"):
        raise LayerError(f"specify axis or {legacy_field}, not both", legacy_field)
    field = legacy_field if settings.HasField(legacy_field) else "axis"
    return normalize_axis(getattr(settings, field), shape, field)


def require_feature_map(shape: Shape) -> Shape:
    """Return `shape`, or raise a LayerError unless it is (N, C, H, W) with C, H and W above 0."""
    if len(shape) != 4:
        raise LayerError(f"the bottom must be 4-D (N, C, H, W), not {len(shape)}-D")
    if 0 in shape[1:]:
        raise LayerError(f"the bottom of shape {shape} has no channels or no pixels")
    return shape


def describe_size_mismatch(shapes: list[Shape]) -> str:
    """Return advice to append to an error if feature maps differ by at most two pixels, else "".

    That happens when a map is downsampled with rounding and then upsampled.
    """
    if any(len(shape) != 4 for shape in shapes):
        return ""
    difference = max(max(sizes) - min(sizes) for sizes in zip(*(shape[2:] for shape in shapes)))
    if not 0 < difference <= 2:
        return ""
    return (
        ". If the image's size must be a multiple of 32, for example, set SCALE_MULTIPLE_OF to 32"
    )


def collapse_around_axis(shape: Shape, axis: int) -> Shape:
    """Return (outer, length, inner): `shape` with the axes before and after `axis` each merged."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def replace_axis_length(shape: Shape, axis: int, length: int) -> Shape:
    """Return `shape` with `length` at the non-negative `axis`."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def strip_trailing_ones(shape: Shape) -> Shape:
    """Remove the ones with which old nets pad a shape to four axes. The first axis is kept."""
    return strip_trailing_ones(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape


def to_device_axis(axis: int, shape: Shape) -> int:
    """Map an axis in Caffe's order to that of the device array, which is NHWC if it is 4-D."""
    return (0, 3, 1, 2)[axis] if len(shape) == 4 else axis


def view_as_nchw(device_array: Array) -> Array:
    """Return a non-contiguous view of an activation's device array with axes in Caffe's order."""
    return device_array.transpose(0, 3, 1, 2) if device_array.ndim == 4 else device_array
