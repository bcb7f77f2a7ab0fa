"""Transposition, elementwise arithmetic, column sums and random numbers."""

import numpy as np

from caffe_lite.backends.cpu.jit import inlined, kernel, strided_kernel
from caffe_lite.backends.cpu.kernels.common import ZERO, Array, f32
from caffe_lite.backends.cpu.kernels.simd import (
    LANES,
    apply_relu,
    load_transposed,
    load_vector,
    select_if_positive,
    store_vector,
)

TRANSPOSE_BLOCK_SIZE = 256


@strided_kernel(2)
def transpose_matrices(start: int, stop: int, source: Array, out: Array, accumulate: bool) -> None:
    """Write or add the (B, M, N) `source`, whose rows are contiguous, to the (B, N, M) `out`.

    An item is TRANSPOSE_BLOCK_SIZE indices along the longer axis of one matrix.
    """
    _, row_count, column_count = source.shape
    block_count = (max(row_count, column_count) + TRANSPOSE_BLOCK_SIZE - 1) // TRANSPOSE_BLOCK_SIZE
    for item in range(start, stop):
        matrix = item // block_count
        block_start = item % block_count * TRANSPOSE_BLOCK_SIZE
        block_stop = block_start + TRANSPOSE_BLOCK_SIZE
        if row_count >= column_count:
            block = source[matrix, block_start:block_stop, :]
            target = out[matrix, :, block_start:block_stop]
        else:
            block = source[matrix, :, block_start:block_stop]
            target = out[matrix, block_start:block_stop, :]
        height, width = block.shape
        stride = block.strides[0] // 4
        vector_height = height - height % LANES
        vector_width = width - width % 4
        for top in range(0, vector_height, 4 * LANES):
            for j in range(0, vector_width, 4):
                for i in range(top, min(top + 4 * LANES, vector_height), LANES):
                    vectors = load_transposed(block, i * stride + j, stride)
                    for k in range(4):
                        offset = (j + k) * row_count + i
                        vector = vectors[k]
                        if accumulate:
                            vector = vector + load_vector(target, offset)
                        store_vector(target, offset, vector)
        for j in range(width):
            for i in range(vector_height if j < vector_width else 0, height):
                target[j, i] = block[i, j] + target[j, i] if accumulate else block[i, j]


@kernel
def apply_scale_and_bias(
    start: int, stop: int, x: Array, scale: Array, bias: Array, has_relu: bool, out: Array
) -> None:
    """Compute x * scale + bias, and optionally ReLU, for flat x and out and (C,) scale and bias.

    An item is C consecutive elements. The last item may be shorter.
    """
    for offset in range(start * len(scale), stop * len(scale), len(scale)):
        count = min(len(scale), len(x) - offset)
        vector_stop = count - count % LANES
        for c in range(0, vector_stop, LANES):
            vector = load_vector(x, offset + c) * load_vector(scale, c) + load_vector(bias, c)
            store_vector(out, offset + c, apply_relu(vector) if has_relu else vector)
        for c in range(vector_stop, count):
            value = x[offset + c] * scale[c] + bias[c]
            out[offset + c] = ZERO if has_relu and value < ZERO else value


@kernel
def apply_prelu(
    start: int, stop: int, mask_source: Array, x: Array, negative_slopes: Array, out: Array
) -> None:
    """Compute x where mask_source > 0, else x * negative_slopes, for flat arrays and (C,) slopes.

    An item is C consecutive elements. The last item may be shorter.
    """
    period = len(negative_slopes)
    for offset in range(start * period, stop * period, period):
        count = min(period, len(x) - offset)
        vector_stop = count - count % LANES
        for c in range(0, vector_stop, LANES):
            vector = load_vector(x, offset + c)
            scaled = vector * load_vector(negative_slopes, c)
            condition = load_vector(mask_source, offset + c)
            store_vector(out, offset + c, select_if_positive(condition, vector, scaled))
        for c in range(vector_stop, count):
            i = offset + c
            out[i] = x[i] if mask_source[i] > ZERO else x[i] * negative_slopes[c]


@kernel
def apply_relu_mask(
    start: int, stop: int, mask_source: Array, x: Array, out: Array, negative_slope: np.float32
) -> None:
    """Compute x where mask_source > 0, else x * negative_slope. An item is an element."""
    # Adding zero turns -0 into 0.
    vector_stop = stop - (stop - start) % LANES
    for i in range(start, vector_stop, LANES):
        vector = load_vector(x, i)
        scaled = vector * negative_slope + ZERO
        store_vector(out, i, select_if_positive(load_vector(mask_source, i), vector, scaled))
    for i in range(vector_stop, stop):
        out[i] = x[i] if mask_source[i] > ZERO else x[i] * negative_slope + ZERO


@kernel
def add_arrays(start: int, stop: int, a: Array, b: Array, out: Array, has_relu: bool) -> None:
    """Compute a + b, and optionally ReLU, for flat arrays. An item is an element."""
    vector_stop = stop - (stop - start) % LANES
    for i in range(start, vector_stop, LANES):
        vector = load_vector(a, i) + load_vector(b, i)
        store_vector(out, i, apply_relu(vector) if has_relu else vector)
    for i in range(vector_stop, stop):
        value = a[i] + b[i]
        out[i] = ZERO if has_relu and value < ZERO else value


@kernel
def sum_row_blocks(start: int, stop: int, matrix: Array, block_size: int, sums: Array) -> None:
    """Add each `block_size` rows of the (M, N) `matrix` to one row of the zeroed `sums`.

    An item is a block, and `sums` is (block_count, N).
    """
    for block in range(start, stop):
        block_sums = sums[block]
        for i in range(block * block_size, min(block * block_size + block_size, len(matrix))):
            row = matrix[i]
            for c in range(len(row)):
                block_sums[c] += row[c]


@inlined
def _generate_uniform(rng_key: np.uint64, index: int) -> np.float32:
    """Return element `index` of the SplitMix64 sequence from `rng_key`, scaled to [0, 1)."""
    z = rng_key + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return f32(np.int32(z >> np.uint64(40))) * f32(2.0**-24)


@kernel
def fill_uniform(rng_key: np.uint64, out: Array) -> None:
    """Fill the flat `out` with the random numbers in [0, 1) that `rng_key` determines."""
    for i in range(len(out)):
        out[i] = _generate_uniform(rng_key, i)


@kernel
def apply_dropout(
    start: int,
    stop: int,
    x: Array,
    out: Array,
    rng_key: np.uint64,
    ratio: np.float32,
    scale: np.float32,
) -> None:
    """Zero a random `ratio` of the flat `x` and scale the remainder. An item is an element."""
    for i in range(np.uint64(start), np.uint64(stop)):
        is_retained = ratio == 0 or _generate_uniform(rng_key, np.int64(i)) >= ratio
        out[i] = x[i] * (f32(is_retained) * scale)
