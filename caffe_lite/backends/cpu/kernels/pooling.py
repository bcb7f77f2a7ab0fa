"""Max and average pooling, and RoI max pooling.

x and dx are (N, H, W, C). y and dy are (N, OH, OW, C), or (R, OH, OW, C) with (R, 5) `rois`.
Windows overlap, so the backward kernels divide the channels among threads, not the pixels.
"""

import math
from typing import Any

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import (
    ZERO,
    Array,
    Float,
    add_scaled,
    f32,
    fill_channels,
    round_to_cell,
)
from caffe_lite.backends.cpu.kernels.simd import (
    LANES,
    broadcast_scalar,
    load_partial,
    select_max,
    store_partial,
)

Bounds = tuple[int, int, int, int]
"""A window's top, bottom, left and right in cells. The bottom and the right are exclusive."""


@inlined
def _compute_window_max(feature_map: Array, bounds: Bounds, out: Array) -> None:
    """Write the (C,) maxima of a window of an (H, W, C) map, or zeros if the window is empty."""
    top, bottom, left, right = bounds
    _, width, channel_count = feature_map.shape
    initial_value = -np.inf if top < bottom and left < right else 0.0
    lane_count = min(channel_count, LANES)
    for vector_start in range(0, channel_count, LANES):
        c = min(vector_start, channel_count - lane_count)
        maxima = broadcast_scalar(initial_value)
        for h in range(top, bottom):
            for w in range(left, right):
                offset = (h * width + w) * channel_count + c
                maxima = select_max(maxima, load_partial(feature_map, offset, lane_count))
        store_partial(out, c, maxima, lane_count)


@inlined
def _route_gradient_to_max(
    feature_map: Array,
    bounds: Bounds,
    first_channel: int,
    maxima: Array,
    gradient: Array,
    dx: Array,
    unrouted: Array,
) -> None:
    """Add `gradient` to the (H, W, C) `dx` at the window's first cell that equals `maxima`.

    `unrouted` is scratch. Its length is the number of channels, starting at `first_channel`.
    """
    top, bottom, left, right = bounds
    for c in range(len(unrouted)):
        unrouted[c] = gradient[c]
    for h in range(top, bottom):
        for w in range(left, right):
            cell = feature_map[h, w, first_channel:]
            out = dx[h, w, first_channel:]
            for c in range(len(unrouted)):
                routed = unrouted[c] if cell[c] == maxima[c] else ZERO
                out[c] += routed
                unrouted[c] -= routed


@inlined
def _get_window_range(
    index: int, kernel_size: int, stride: int, pad: int, size: int
) -> tuple[int, int, int]:
    """Return a window's start and stop within the map, and its length including the padding."""
    padded_start = index * stride - pad
    padded_stop = min(padded_start + kernel_size, size + pad)
    return max(padded_start, 0), min(padded_stop, size), padded_stop - padded_start


@kernel
def pool_forward(start: int, stop: int, x: Array, window: Any, is_average: bool, y: Array) -> None:
    """Write each window's maximum or mean. An item is one of the N * OH rows of y."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, _, _ = window
    _, height, width, _ = x.shape
    for item in range(start, stop):
        n, oh = divmod(item, y.shape[1])
        top, bottom, padded_height = _get_window_range(oh, kernel_h, stride_h, pad_h, height)
        for ow in range(y.shape[2]):
            left, right, padded_width = _get_window_range(ow, kernel_w, stride_w, pad_w, width)
            if is_average:
                weight = f32(1 / (padded_height * padded_width))
                fill_channels(y[n, oh, ow], 0.0)
                for h in range(top, bottom):
                    for w in range(left, right):
                        add_scaled(y[n, oh, ow], x[n, h, w], weight)
            else:
                _compute_window_max(x[n], (top, bottom, left, right), y[n, oh, ow])


@kernel
def pool_backward(
    start: int,
    stop: int,
    x: Array,
    window: Any,
    is_average: bool,
    y: Array,
    dy: Array,
    dx: Array,
    scratch: Array,
) -> None:
    """Add the gradient to the zeroed dx. An item is LANES channels, and `scratch` is (C,)."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, _, _ = window
    _, height, width, _ = x.shape
    first_channel = start * LANES
    stop_channel = stop * LANES
    for row in range(y.shape[0] * y.shape[1]):
        n, oh = divmod(row, y.shape[1])
        top, bottom, padded_height = _get_window_range(oh, kernel_h, stride_h, pad_h, height)
        for ow in range(y.shape[2]):
            left, right, padded_width = _get_window_range(ow, kernel_w, stride_w, pad_w, width)
            gradient = dy[n, oh, ow, first_channel:]
            if is_average:
                weight = f32(1 / (padded_height * padded_width))
                for h in range(top, bottom):
                    for w in range(left, right):
                        add_scaled(dx[n, h, w, first_channel:stop_channel], gradient, weight)
            else:
                bounds = (top, bottom, left, right)
                maxima = y[n, oh, ow, first_channel:]
                unrouted = scratch[first_channel:stop_channel]
                _route_gradient_to_max(
                    x[n], bounds, first_channel, maxima, gradient, dx[n], unrouted
                )


@inlined
def _get_bin_range(
    roi_start: Float, roi_end: Float, spatial_scale: Float, index: int, bin_count: int, size: int
) -> tuple[int, int]:
    first_cell = round_to_cell(roi_start, spatial_scale)
    cell_count = max(round_to_cell(roi_end, spatial_scale) - first_cell + 1, 1)
    bin_size = f32(cell_count) / f32(bin_count)
    start = first_cell + math.floor(f32(index) * bin_size)
    stop = first_cell + math.ceil(f32(index + 1) * bin_size)
    return min(max(start, 0), size), min(max(stop, 0), size)


@inlined
def _locate_bin(
    x: Array, roi: Array, spatial_scale: Float, oh: int, ow: int, y: Array
) -> tuple[int, Bounds]:
    """Return a bin's image index and bounds. The bin is empty if the index is out of range."""
    if not 0 <= roi[0] < len(x):
        return 0, (0, 0, 0, 0)
    top, bottom = _get_bin_range(roi[2], roi[4], spatial_scale, oh, y.shape[1], x.shape[1])
    left, right = _get_bin_range(roi[1], roi[3], spatial_scale, ow, y.shape[2], x.shape[2])
    return int(roi[0]), (top, bottom, left, right)


@kernel
def roi_pool_forward(
    start: int, stop: int, x: Array, rois: Array, spatial_scale: np.float32, y: Array
) -> None:
    """Write each bin's maximum. An item is one of the R * OH rows of y."""
    for item in range(start, stop):
        r, oh = divmod(item, y.shape[1])
        for ow in range(y.shape[2]):
            n, bounds = _locate_bin(x, rois[r], spatial_scale, oh, ow, y)
            _compute_window_max(x[n], bounds, y[r, oh, ow])


@kernel
def roi_pool_backward(
    start: int,
    stop: int,
    x: Array,
    rois: Array,
    spatial_scale: np.float32,
    y: Array,
    dy: Array,
    dx: Array,
    scratch: Array,
) -> None:
    """Add the gradient to the zeroed dx. An item is LANES channels, and `scratch` is (C,)."""
    first_channel = start * LANES
    unrouted = scratch[first_channel : stop * LANES]
    for row in range(y.shape[0] * y.shape[1]):
        r, oh = divmod(row, y.shape[1])
        for ow in range(y.shape[2]):
            n, bounds = _locate_bin(x, rois[r], spatial_scale, oh, ow, y)
            maxima = y[r, oh, ow, first_channel:]
            gradient = dy[r, oh, ow, first_channel:]
            _route_gradient_to_max(x[n], bounds, first_channel, maxima, gradient, dx[n], unrouted)
