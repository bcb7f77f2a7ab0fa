"""Local response normalization: y = x / base ** beta, with base = k + alpha * sum(x ** 2).

`radii` is (pixel_radius, channel_radius), and bounds the neighborhood of the sum.
"""

import math

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import Array, Float, fill_channels

Radii = tuple[int, int]


@inlined
def _sum_local_products(a: Array, b: Array, h: int, w: int, radii: Radii, out: Array) -> None:
    """Sum a * b, both (H, W, C), over the neighborhood of each channel of pixel (h, w)."""
    height, width, channel_count = a.shape
    pixel_radius, channel_radius = radii
    fill_channels(out, 0.0)
    for i in range(max(h - pixel_radius, 0), min(h + pixel_radius + 1, height)):
        for j in range(max(w - pixel_radius, 0), min(w + pixel_radius + 1, width)):
            for shift in range(-channel_radius, channel_radius + 1):
                a_channels = a[i, j, max(shift, 0) :]
                b_channels = b[i, j, max(shift, 0) :]
                sums = out[max(-shift, 0) :]
                for c in range(channel_count - abs(shift)):
                    sums[c] += a_channels[c] * b_channels[c]


@inlined
def _divide_by_power(x: Array, base: Array, beta: Float, out: Array) -> None:
    if beta == 0.75:  # The value in every standard net. Square roots vectorize, and pow does not.
        for c in range(len(out)):
            out[c] = x[c] / math.sqrt(base[c] * math.sqrt(base[c]))
    else:
        for c in range(len(out)):
            out[c] = x[c] * base[c] ** -beta


@kernel
def lrn_forward(
    start: int, stop: int, x: Array, radii: Radii, coefficients: Array, base: Array, y: Array
) -> None:
    """Write `base` and `y`, which are (N, H, W, C) like x. An item is one of the N * H rows.

    `coefficients` is (3,): k, alpha and beta.
    """
    k, alpha, beta = coefficients
    for item in range(start, stop):
        n, h = divmod(item, x.shape[1])
        for w in range(x.shape[2]):
            pixel_base = base[n, h, w]
            _sum_local_products(x[n], x[n], h, w, radii, pixel_base)
            for c in range(len(pixel_base)):
                pixel_base[c] = k + alpha * pixel_base[c]
            _divide_by_power(x[n, h, w], pixel_base, beta, y[n, h, w])


@kernel
def compute_ratios(
    start: int, stop: int, dy: Array, base: Array, beta: np.float32, ratios: Array
) -> None:
    """Compute ratios = dy / base ** (beta + 1) for flat arrays. An item is an element."""
    out = ratios[start:stop]
    divisor = base[start:stop]
    _divide_by_power(dy[start:stop], divisor, beta, out)
    for c in range(len(out)):
        out[c] /= divisor[c]


@kernel
def lrn_backward(
    start: int,
    stop: int,
    x: Array,
    radii: Radii,
    factor: np.float32,
    base: Array,
    ratios: Array,
    dx: Array,
) -> None:
    """Compute dx = ratios * base - factor * x * sum(x * ratios), with factor = 2 * alpha * beta.

    All arrays are (N, H, W, C). An item is one of the N * H rows.
    """
    for item in range(start, stop):
        n, h = divmod(item, x.shape[1])
        for w in range(x.shape[2]):
            out = dx[n, h, w]
            pixel = x[n, h, w]
            pixel_ratios = ratios[n, h, w]
            pixel_base = base[n, h, w]
            _sum_local_products(x[n], ratios[n], h, w, radii, out)
            for c in range(len(out)):
                out[c] = pixel_ratios[c] * pixel_base[c] - factor * pixel[c] * out[c]
