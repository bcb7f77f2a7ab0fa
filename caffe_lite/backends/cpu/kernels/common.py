"""Constants and channel loops that several kernels share."""

from typing import Any

import numpy as np

from caffe_lite.backends.cpu.jit import inlined

Array = np.ndarray
Float = Any
"""A float32 scalar. NumPy's stubs do not track the dtype through arithmetic."""

f32 = np.float32
# A Python float literal would promote an expression to float64.
ZERO = f32(0)
HALF = f32(0.5)
ONE = f32(1)


@inlined
def fill_channels(out: Array, value: Float) -> None:
    """Set each element of the (C,) array `out` to `value`."""
    for c in range(len(out)):
        out[c] = value


@inlined
def add_scaled(out: Array, source: Array, factor: Float) -> None:
    """Add source * factor to the (C,) array `out`. `source` may be longer."""
    for c in range(len(out)):
        out[c] += source[c] * factor


@inlined
def round_to_cell(coordinate: Float, spatial_scale: Float) -> int:
    """Round coordinate * spatial_scale half away from zero, limiting NaN and overflow to 2**24."""
    scaled = np.float64(coordinate * spatial_scale)
    magnitude = int(abs(scaled) + 0.5) if abs(scaled) < 2.0**24 else 2**24
    return -magnitude if scaled < 0 else magnitude
