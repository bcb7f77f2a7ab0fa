"""RoIAlign with max pooling. `params` is a `MaxAlignParams`, which describes the sampling.

x and dx are (N, H, W, C), y, dy and the uint8 `argmax` are (R, OH, OW, C), and `rois` is (R, 5).
"""

from typing import Any

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import (
    HALF,
    ONE,
    ZERO,
    Array,
    Float,
    add_scaled,
    f32,
    fill_channels,
    round_to_cell,
)

BinGrid = tuple[Float, Float]
"""The bins along one axis of a RoI: the start of the first, and the size of each."""


@inlined
def _get_bin_grid(
    roi_start: Float,
    roi_end: Float,
    spatial_scale: Float,
    pad_ratio: Float,
    bin_count: int,
    size: int,
) -> BinGrid:
    pad = (roi_end - roi_start + ONE) * f32(pad_ratio)
    start = (roi_start - pad) * spatial_scale
    end = (roi_end + pad) * spatial_scale
    max_end = f32(round_to_cell(f32(size) / spatial_scale, ONE) - 1)
    # Conditional expressions, unlike min and max, also replace NaN.
    start = start if start > 0 else ZERO
    length = (end if end < max_end else max_end) - start + ONE
    return start, (length if length > 1 else ONE) / f32(bin_count)


@inlined
def _locate_sample(grid: BinGrid, index: int, sample: int, sample_count: int, size: int) -> Float:
    start, bin_size = grid
    position = (f32(index) + (f32(sample) + HALF) / f32(sample_count)) * bin_size + start
    return position if position < f32(size - 1) else f32(size - 1)


@inlined
def _compute_tap(position: Float, tap: int, tap_count: int, size: int) -> tuple[int, Float]:
    """Return one of the cells around a sample, and its linear or cubic interpolation weight."""
    floor_cell = int(position)
    cell = min(max(floor_cell + tap + 1 - tap_count // 2, 0), size - 1)
    fraction = position - f32(floor_cell)
    if tap_count == 2:
        return cell, fraction if tap else f32(min(floor_cell + 1, size - 1)) - position
    # The distances to the two inner cells: the one in the tap's direction, and the opposite one.
    near = fraction if tap < 2 else ONE - fraction
    far = ONE - fraction if tap < 2 else fraction
    return cell, ONE - near * near * (ONE + far) if 0 < tap < 3 else -near * far * far


@inlined
def _update_max(values: Array, sample: int, maxima: Array, argmax: Array) -> None:
    for c in range(len(maxima)):
        is_max = (sample == 0) | (values[c] > maxima[c]) | (values[c] != values[c])
        maxima[c] = values[c] if is_max else maxima[c]
        argmax[c] = sample if is_max else argmax[c]


@inlined
def _add_where_max(out: Array, gradient: Array, weight: Float, argmax: Array, sample: int) -> None:
    for c in range(len(out)):
        term = gradient[c] * weight
        out[c] += term if argmax[c] == np.uint8(sample) else ZERO


@kernel
def forward(
    start: int,
    stop: int,
    x: Array,
    rois: Array,
    spatial_scale: Float,
    params: Any,
    y: Array,
    argmax: Array,
    scratch: Array,
) -> None:
    """Write each bin's largest sample and its index. An item is one of the R * OH rows of y.

    `scratch` is (R * OH, C).
    """
    batch_size, height, width, _ = x.shape
    _, output_height, output_width, _ = y.shape
    pad_ratio, tap_count, per_axis = params
    values = scratch[start]
    for item in range(start, stop):
        r, oh = divmod(item, output_height)
        roi = rois[r]
        y_grid = _get_bin_grid(roi[2], roi[4], spatial_scale, pad_ratio, output_height, height)
        x_grid = _get_bin_grid(roi[1], roi[3], spatial_scale, pad_ratio, output_width, width)
        for ow in range(output_width):
            for sample in range(per_axis * per_axis):
                sample_y = _locate_sample(y_grid, oh, sample // per_axis, per_axis, height)
                sample_x = _locate_sample(x_grid, ow, sample % per_axis, per_axis, width)
                fill_channels(values, 0.0)
                for y_tap in range(tap_count if 0 <= roi[0] < batch_size else 0):
                    h, y_weight = _compute_tap(sample_y, y_tap, tap_count, height)
                    for x_tap in range(tap_count):
                        w, x_weight = _compute_tap(sample_x, x_tap, tap_count, width)
                        add_scaled(values, x[int(roi[0]), h, w], y_weight * x_weight)
                _update_max(values, sample, y[r, oh, ow], argmax[r, oh, ow])


@kernel
def backward(
    start: int,
    stop: int,
    dx: Array,
    rois: Array,
    spatial_scale: Float,
    params: Any,
    dy: Array,
    argmax: Array,
) -> None:
    """Add the gradient to the zeroed dx. An item is one of the H rows, in every image."""
    batch_size, height, width, _ = dx.shape
    roi_count, output_height, output_width, _ = dy.shape
    pad_ratio, tap_count, per_axis = params
    for row in range(roi_count * output_height):
        r, oh = divmod(row, output_height)
        roi = rois[r]
        if not 0 <= roi[0] < batch_size:
            continue
        y_grid = _get_bin_grid(roi[2], roi[4], spatial_scale, pad_ratio, output_height, height)
        x_grid = _get_bin_grid(roi[1], roi[3], spatial_scale, pad_ratio, output_width, width)
        for sample in range(per_axis * per_axis):
            sample_y = _locate_sample(y_grid, oh, sample // per_axis, per_axis, height)
            for y_tap in range(tap_count):
                h, y_weight = _compute_tap(sample_y, y_tap, tap_count, height)
                if not start <= h < stop:
                    continue
                for ow in range(output_width):
                    sample_x = _locate_sample(x_grid, ow, sample % per_axis, per_axis, width)
                    for x_tap in range(tap_count):
                        w, x_weight = _compute_tap(sample_x, x_tap, tap_count, width)
                        cell = dx[int(roi[0]), h, w]
                        weight = y_weight * x_weight
                        _add_where_max(cell, dy[r, oh, ow], weight, argmax[r, oh, ow], sample)
