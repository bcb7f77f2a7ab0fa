"""Direct convolution with one filter per channel.

x and dx are (N, H, W, C), y and dy are (N, OH, OW, C), and `filters` is (kernel_h, kernel_w, C).
"""

from typing import Any

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import Array
from caffe_lite.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_vector
from caffe_lite.backends.cpu.kernels.simd import (
    LANES,
    broadcast_scalar,
    load_partial,
    load_vector,
    store_partial,
    store_vector,
)

ROWS_PER_PARTIAL_SUM = 4
"""Fixed, so that the filter gradient does not depend on the number of threads."""


@inlined
def _add_product(out: Array, a: Array, b: Array) -> None:
    vector_stop = len(out) - len(out) % LANES
    for c in range(0, vector_stop, LANES):
        store_vector(out, c, load_vector(out, c) + load_vector(a, c) * load_vector(b, c))
    for c in range(vector_stop, len(out)):
        out[c] += a[c] * b[c]


@inlined
def _get_output_range(shift: int, stride: int, size: int, output_length: int) -> range:
    """Return the output indices i for which i * stride + shift is inside the input."""
    return range(max(-(shift // stride), 0), min((size - 1 - shift) // stride + 1, output_length))


@inlined
def _get_tap_range(origin: int, kernel_size: int, dilation: int, size: int) -> tuple[int, int]:
    """Return the start and stop of the taps k for which origin + k * dilation is in the input."""
    if 0 <= origin < size - (kernel_size - 1) * dilation:
        return 0, kernel_size
    return max(-(origin // dilation), 0), min((size - 1 - origin) // dilation + 1, kernel_size)


@kernel
def conv_forward(
    start: int, stop: int, x: Array, filters: Array, window: Any, epilogue: KernelEpilogue, y: Array
) -> None:
    """Compute y = epilogue(conv(x, filters)). An item is one of the N * OH rows of y."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w = window
    _, height, width, channel_count = x.shape
    _, output_height, output_width, _ = y.shape
    lane_count = min(channel_count, LANES)
    for item in range(start, stop):
        n, oh = divmod(item, output_height)
        top = oh * stride_h - pad_h
        first_kh, stop_kh = _get_tap_range(top, kernel_h, dilation_h, height)
        for ow in range(output_width):
            left = ow * stride_w - pad_w
            first_kw, stop_kw = _get_tap_range(left, kernel_w, dilation_w, width)
            for vector_start in range(0, channel_count, LANES):
                c = min(vector_start, channel_count - lane_count)
                sums = broadcast_scalar(0.0)
                for kh in range(first_kh, stop_kh):
                    h = top + kh * dilation_h
                    row_offset = ((n * height + h) * width + left) * channel_count + c
                    for kw in range(first_kw, stop_kw):
                        tap_offset = (kh * kernel_w + kw) * channel_count + c
                        offset = row_offset + kw * dilation_w * channel_count
                        weights = load_partial(filters, tap_offset, lane_count)
                        sums = sums + weights * load_partial(x, offset, lane_count)
                result = apply_to_vector(sums, epilogue, c, lane_count)
                store_partial(y, (item * output_width + ow) * channel_count + c, result, lane_count)


@kernel
def conv_backward_data(
    start: int, stop: int, dy: Array, filters: Array, window: Any, dx: Array
) -> None:
    """Write the gradient of the input. An item is one of the N * H rows of dx."""
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w = window
    _, height, width, _ = dx.shape
    _, output_height, output_width, _ = dy.shape
    for item in range(start, stop):
        n, h = divmod(item, height)
        dx_row = dx[n, h]
        dx_row[:] = 0
        for kh in range(kernel_h):
            oh, remainder = divmod(h + pad_h - kh * dilation_h, stride_h)
            if remainder or not 0 <= oh < output_height:
                continue
            dy_row = dy[n, oh]
            for kw in range(kernel_w):
                shift = kw * dilation_w - pad_w
                weights = filters[kh, kw]
                for ow in _get_output_range(shift, stride_w, width, output_width):
                    _add_product(dx_row[ow * stride_w + shift], dy_row[ow], weights)


@kernel
def conv_backward_filter(
    start: int, stop: int, x: Array, dy: Array, window: Any, partial_sums: Array
) -> None:
    """Add the filter gradient to the zeroed (sum_count, kernel_h, kernel_w, C) `partial_sums`.

    An item is a partial sum, which covers ROWS_PER_PARTIAL_SUM of the N * OH rows of dy.
    """
    kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w = window
    _, height, width, _ = x.shape
    batch_size, output_height, output_width, _ = dy.shape
    stop_row = min(stop * ROWS_PER_PARTIAL_SUM, batch_size * output_height)
    for row in range(start * ROWS_PER_PARTIAL_SUM, stop_row):
        n, oh = divmod(row, output_height)
        dy_row = dy[n, oh]
        for kh in range(kernel_h):
            h = oh * stride_h - pad_h + kh * dilation_h
            if not 0 <= h < height:
                continue
            x_row = x[n, h]
            for kw in range(kernel_w):
                shift = kw * dilation_w - pad_w
                sums = partial_sums[row // ROWS_PER_PARTIAL_SUM, kh, kw]
                for ow in _get_output_range(shift, stride_w, width, output_width):
                    _add_product(sums, x_row[ow * stride_w + shift], dy_row[ow])
