"""The transforms of Winograd's F(4x4, 3x3), over LANES channels at a time.

Y = A'[(G g G') * (B' d B)]A, from Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks". A tile covers 6x6 input pixels and 4x4 output pixels, which are `dilation` apart.

Transformed `tiles` are (tile_count, 36, pitch), with pitch >= C >= LANES. tiles[t] belongs to tile
first_tile + t, counting through all images. If LANES does not divide C, the last vector of channels
overlaps the previous one. `scratch` holds 36 vectors: a tile between its two 1-D transforms.
"""

from typing import Any

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import Array
from caffe_lite.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_vector
from caffe_lite.backends.cpu.kernels.gemm import PANEL_WIDTH
from caffe_lite.backends.cpu.kernels.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    load_partial,
    load_vector,
    store_vector,
)

_SCRATCH_STRIDE = 6 * LANES


@inlined
def _multiply_by_bt(d0: Vector, d1: Vector, d2: Vector, d3: Vector, d4: Vector, d5: Vector) -> Any:
    # Rows 1 and 2 belong to the interpolation points 1 and -1, and rows 3 and 4 to 2 and -2.
    even1 = d4 - d2 * 4.0
    odd1 = d3 - d1 * 4.0
    even2 = d4 - d2
    odd2 = (d3 - d1) * 2.0
    first = d0 * 4.0 - d2 * 5.0 + d4
    last = d1 * 4.0 - d3 * 5.0 + d5
    return first, even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, last


@inlined
def _multiply_by_at(m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector) -> Any:
    even1 = m1 + m2
    odd1 = m1 - m2
    even2 = m3 + m4
    odd2 = m3 - m4
    return m0 + even1 + even2, odd1 + odd2 * 2.0, even1 + even2 * 4.0, odd1 + odd2 * 8.0 + m5


@inlined
def _multiply_by_a(y0: Vector, y1: Vector, y2: Vector, y3: Vector) -> Any:
    even1 = y0 + y2
    odd1 = y1 + y3
    even2 = y0 + y2 * 4.0
    odd2 = y1 * 2.0 + y3 * 8.0
    return y0, even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, y3


@inlined
def _multiply_by_g(g0: Vector, g1: Vector, g2: Vector) -> Any:
    even1 = (g0 + g2) * (-1 / 6)
    odd1 = g1 * (1 / 6)
    even2 = g0 * (1 / 24) + g2 * (1 / 6)
    odd2 = g1 * (1 / 12)
    return g0 * 0.25, even1 - odd1, even1 + odd1, even2 + odd2, even2 - odd2, g2


@inlined
def _multiply_by_gt(u0: Vector, u1: Vector, u2: Vector, u3: Vector, u4: Vector, u5: Vector) -> Any:
    even1 = (u1 + u2) * (1 / 6)
    even2 = (u3 + u4) * (1 / 6)
    middle = (u2 - u1) * (1 / 6) + (u3 - u4) * (1 / 12)
    return u0 * 0.25 - even1 + even2 * 0.25, middle, even2 - even1 + u5


@inlined
def _load_six_vectors(array: Array, offset: int, stride: int) -> Any:
    return (
        load_vector(array, offset),
        load_vector(array, offset + stride),
        load_vector(array, offset + 2 * stride),
        load_vector(array, offset + 3 * stride),
        load_vector(array, offset + 4 * stride),
        load_vector(array, offset + 5 * stride),
    )


@inlined
def _store_vectors(array: Array, offset: int, stride: int, vectors: Any) -> None:
    for index in range(len(vectors)):
        store_vector(array, offset + index * stride, vectors[index])


@inlined
def _load_padded_pixel(x: Array, n: int, h: int, w: int, c: int) -> Vector:
    _, height, width, channel_count = x.shape
    if 0 <= h < height and 0 <= w < width:
        return load_vector(x, ((n * height + h) * width + w) * channel_count + c)
    return broadcast_scalar(0.0)


@inlined
def _load_four_pixels(x: Array, n: int, h: int, left: int, dilation: int, c: int) -> Any:
    return (
        _load_padded_pixel(x, n, h, left, c),
        _load_padded_pixel(x, n, h, left + dilation, c),
        _load_padded_pixel(x, n, h, left + 2 * dilation, c),
        _load_padded_pixel(x, n, h, left + 3 * dilation, c),
    )


@inlined
def count_tiles(output_length: int, dilation: int) -> int:
    """Return the number of tiles along one axis, where each `dilation` tiles are interleaved."""
    span = 4 * dilation
    return output_length // span * dilation + min(output_length % span, dilation)


@inlined
def _locate_tile(tile: int, height: int, width: int, dilation: int) -> tuple[int, int, int]:
    """Return the image index, top and left of a tile of the (height, width) output."""
    row_count = count_tiles(height, dilation)
    column_count = count_tiles(width, dilation)
    row = tile // column_count % row_count
    column = tile % column_count
    top = row // dilation * 4 * dilation + row % dilation
    left = column // dilation * 4 * dilation + column % dilation
    return tile // (row_count * column_count), top, left


@kernel
def transform_input(
    start: int,
    stop: int,
    first_tile: int,
    x: Array,
    padding: tuple[int, int],
    dilation: int,
    tiles: Array,
    scratch: Array,
) -> None:
    """Write B' d B to `tiles`, for each tile d of the (N, H, W, C) x. An item is a tile."""
    _, height, width, channel_count = x.shape
    pad_h, pad_w = padding
    output_height = height + 2 * (pad_h - dilation)
    output_width = width + 2 * (pad_w - dilation)
    pitch = tiles.shape[2]
    for t in range(start, stop):
        n, top, left = _locate_tile(first_tile + t, output_height, output_width, dilation)
        top -= pad_h
        left -= pad_w
        for vector_start in range(0, channel_count, LANES):
            c = min(vector_start, channel_count - LANES)
            for i in range(6):
                h = top + i * dilation
                if 0 <= h < height and 0 <= left < width - 5 * dilation:
                    offset = ((n * height + h) * width + left) * channel_count + c
                    d0, d1, d2, d3, d4, d5 = _load_six_vectors(x, offset, dilation * channel_count)
                else:
                    d0, d1, d2, d3 = _load_four_pixels(x, n, h, left, dilation, c)
                    d4, d5 = _load_four_pixels(x, n, h, left + 4 * dilation, dilation, c)[:2]
                row = _multiply_by_bt(d0, d1, d2, d3, d4, d5)
                _store_vectors(scratch, i * _SCRATCH_STRIDE, LANES, row)
            for j in range(6):
                column = _multiply_by_bt(*_load_six_vectors(scratch, j * LANES, _SCRATCH_STRIDE))
                _store_vectors(tiles, (t * 36 + j) * pitch + c, 6 * pitch, column)


@kernel
def transform_output(
    start: int,
    stop: int,
    first_tile: int,
    tiles: Array,
    dilation: int,
    epilogue: KernelEpilogue,
    y: Array,
    scratch: Array,
) -> None:
    """Write epilogue(A' m A) to the (N, OH, OW, C) y, for each m of `tiles`. An item is a tile."""
    _, height, width, channel_count = y.shape
    pitch = tiles.shape[2]
    for t in range(start, stop):
        n, top, left = _locate_tile(first_tile + t, height, width, dilation)
        for vector_start in range(0, channel_count, LANES):
            c = min(vector_start, channel_count - LANES)
            for j in range(6):
                products = _load_six_vectors(tiles, (t * 36 + j) * pitch + c, 6 * pitch)
                _store_vectors(scratch, j * LANES, _SCRATCH_STRIDE, _multiply_by_at(*products))
            for i in range(4):
                h = top + i * dilation
                if h < height:
                    row = _multiply_by_at(*_load_six_vectors(scratch, i * _SCRATCH_STRIDE, LANES))
                    offset = ((n * height + h) * width + left) * channel_count + c
                    for j in range(4):
                        if left + j * dilation < width:
                            pixel = apply_to_vector(row[j], epilogue, c, LANES)
                            store_vector(y, offset + j * dilation * channel_count, pixel)


@kernel
def transform_output_gradient(
    start: int, stop: int, first_tile: int, dy: Array, dilation: int, tiles: Array, scratch: Array
) -> None:
    """Write A d A' to `tiles`, for each tile d of the (N, OH, OW, C) dy. An item is a tile."""
    _, height, width, channel_count = dy.shape
    pitch = tiles.shape[2]
    for t in range(start, stop):
        n, top, left = _locate_tile(first_tile + t, height, width, dilation)
        for vector_start in range(0, channel_count, LANES):
            c = min(vector_start, channel_count - LANES)
            for i in range(4):
                pixels = _load_four_pixels(dy, n, top + i * dilation, left, dilation, c)
                _store_vectors(scratch, i * _SCRATCH_STRIDE, LANES, _multiply_by_a(*pixels))
            for j in range(6):
                column = _multiply_by_a(*_load_six_vectors(scratch, j * LANES, _SCRATCH_STRIDE)[:4])
                _store_vectors(tiles, (t * 36 + j) * pitch + c, 6 * pitch, column)


@kernel
def transform_filters(
    start: int, stop: int, taps: Array, is_flipped: bool, out: Array, scratch: Array
) -> None:
    """Write G g G' for the (K, 9, N) `taps`, as 36 PACKED (K, N) matrices. An item is one k.

    `is_flipped` rotates each filter by 180 degrees, for the gradient of the input.
    """
    depth, _, column_count = taps.shape
    matrix_stride = out.strides[0] // 4
    tap_stride = -column_count if is_flipped else column_count
    for left in range(0, column_count, PANEL_WIDTH):
        for k in range(start, stop):
            for c in range(left, left + PANEL_WIDTH, LANES):
                first_tap = (k * 9 + (8 if is_flipped else 0)) * column_count + c
                lane_count = column_count - c
                for i in range(3):
                    offset = first_tap + 3 * i * tap_stride
                    g0 = load_partial(taps, offset, lane_count)
                    g1 = load_partial(taps, offset + tap_stride, lane_count)
                    g2 = load_partial(taps, offset + 2 * tap_stride, lane_count)
                    _store_vectors(scratch, i * _SCRATCH_STRIDE, LANES, _multiply_by_g(g0, g1, g2))
                for j in range(6):
                    column = _load_six_vectors(scratch, j * LANES, _SCRATCH_STRIDE)[:3]
                    out_offset = j * matrix_stride + left * depth + k * PANEL_WIDTH + c - left
                    _store_vectors(out, out_offset, 6 * matrix_stride, _multiply_by_g(*column))


@kernel
def transform_filter_gradient(
    start: int, stop: int, sums: Array, taps: Array, scratch: Array
) -> None:
    """Write G' u G for the (36, K, N) `sums` to the (K, 9, N) `taps`. An item is one k."""
    depth, _, column_count = taps.shape
    matrix_stride = depth * column_count
    for k in range(start, stop):
        for vector_start in range(0, column_count, LANES):
            c = min(vector_start, column_count - LANES)
            for j in range(6):
                offset = j * matrix_stride + k * column_count + c
                column = _multiply_by_gt(*_load_six_vectors(sums, offset, 6 * matrix_stride))
                _store_vectors(scratch, j * LANES, _SCRATCH_STRIDE, column)
            for i in range(3):
                row = _multiply_by_gt(*_load_six_vectors(scratch, i * _SCRATCH_STRIDE, LANES))
                _store_vectors(taps, (k * 9 + 3 * i) * column_count + c, column_count, row)
