"""The im2col and col2im kernels.

`columns` is (groups, rows, kernel_h * kernel_w * C / groups). Its row r holds the window of output
pixel first_pixel + r, counting pixels through all images. `output_size` is (OH, OW).
"""

from typing import Any

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import Array
from caffe_lite.backends.cpu.kernels.simd import (
    LANES,
    broadcast_scalar,
    load_partial,
    load_vector,
    store_vector,
)


@inlined
def _copy_run(source: Array, offset: int, out: Array, out_offset: int, count: int) -> None:
    """Copy `count` floats, or write zeros if `offset` is negative.

    A store may spill into later elements of `out`, so the caller fills `out` in order.
    """
    if count >= LANES or out_offset + LANES <= len(out):
        for vector_start in range(0, count, LANES):
            i = max(min(vector_start, count - LANES), 0)
            vector = (
                broadcast_scalar(0.0) if offset < 0 else load_partial(source, offset + i, count)
            )
            store_vector(out, out_offset + i, vector)
    else:
        # Unsigned indices avoid Numba's test for negative ones.
        for i in range(count):
            out[np.uint64(out_offset + i)] = 0 if offset < 0 else source[np.uint64(offset + i)]


@kernel
def im2col(
    start: int,
    stop: int,
    x: Array,
    x_shape: Any,
    window: Any,
    output_size: Any,
    first_pixel: int,
    columns: Array,
) -> None:
    """Copy windows of the flat `x`, of shape (N, H, W, C), to `columns`. An item is a row."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w = window
    _, height, width, channel_count = x_shape
    output_height, output_width = output_size
    group_count = len(columns)
    group_channels = channel_count // group_count
    run_length = kernel_w * group_channels
    max_top = height - 1 - (kernel_h - 1) * dilation_h
    max_corner = len(x) - (kernel_h - 1) * dilation_h * width * channel_count - run_length - LANES
    n, pixel = divmod(first_pixel + start, output_height * output_width)
    oh, ow = divmod(pixel, output_width)
    for row in range(start, stop):
        top = oh * stride_h - pad_h
        left = ow * stride_w - pad_w
        corner = ((n * height + top) * width + left) * channel_count
        has_contiguous_rows = group_count == 1 and dilation_w == 1 and 0 <= left <= width - kernel_w
        # Most windows are copied with full vectors, which spill only into rows written later.
        is_fast_path = (
            has_contiguous_rows
            and 0 <= top <= max_top
            and row < stop - LANES
            and corner < max_corner
        )
        if is_fast_path:
            for kh in range(kernel_h):
                offset = corner + kh * dilation_h * width * channel_count
                out_offset = (row * kernel_h + kh) * run_length
                for c in range(0, run_length, LANES):
                    store_vector(columns, out_offset + c, load_vector(x, offset + c))
        for group in range(0 if is_fast_path else group_count):
            out = columns[group, row]
            for kh in range(kernel_h):
                h = top + kh * dilation_h
                row_start = (n * height + h) * width
                if has_contiguous_rows and 0 <= h < height:
                    offset = (row_start + left) * channel_count
                    _copy_run(x, offset, out, kh * run_length, run_length)
                    continue
                for kw in range(kernel_w):
                    w = left + kw * dilation_w
                    offset = -1
                    if 0 <= h < height and 0 <= w < width:
                        offset = (row_start + w) * channel_count + group * group_channels
                    _copy_run(x, offset, out, (kh * kernel_w + kw) * group_channels, group_channels)
        ow += 1
        if ow == output_width:
            ow = 0
            oh += 1
            if oh == output_height:
                oh = 0
                n += 1


@kernel
def col2im(
    start: int,
    stop: int,
    columns: Array,
    window: Any,
    output_size: Any,
    first_pixel: int,
    dx: Array,
) -> None:
    """Add `columns` to the (N, H, W, C) `dx`. An item is one of the N * H rows of dx."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w = window
    _, height, width, channel_count = dx.shape
    output_height, output_width = output_size
    group_count, row_count, _ = columns.shape
    group_channels = channel_count // group_count
    for item in range(start, stop):
        n, h = divmod(item, height)
        for kh in range(kernel_h):
            oh, remainder = divmod(h + pad_h - kh * dilation_h, stride_h)
            if remainder or not 0 <= oh < output_height:
                continue
            first_row = (n * output_height + oh) * output_width - first_pixel
            for ow in range(max(-first_row, 0), min(output_width, row_count - first_row)):
                for kw in range(kernel_w):
                    w = ow * stride_w - pad_w + kw * dilation_w
                    if 0 <= w < width:
                        first_column = (kh * kernel_w + kw) * group_channels
                        for group in range(group_count):
                            source = columns[group, first_row + ow, first_column:]
                            out = dx[n, h, w, group * group_channels :]
                            for c in range(group_channels):
                                out[c] += source[c]
