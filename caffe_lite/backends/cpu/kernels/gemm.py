"""Dense and sparse GEMM kernels: (M, K) by (K, N), with the right operand cut into panels.

A panel is PANEL_WIDTH columns. Each element of a result adds its terms in order of k, so
`multiply_dense` and `multiply_sparse` give the same bits however the work is divided. However, a
zero that `multiply_sparse` skips hides a NaN in the right operand.

Matrices may be strided views, but each row is contiguous.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from caffe_lite.backends.cpu.jit import inlined, strided_kernel
from caffe_lite.backends.cpu.kernels.common import Array
from caffe_lite.backends.cpu.kernels.epilogue import KernelEpilogue, apply_to_vector
from caffe_lite.backends.cpu.kernels.simd import (
    HAS_AVX512,
    LANES,
    compute_nonzero_mask,
    define_zero_row,
    load_partial,
    load_row,
    load_scalar,
    load_transposed,
    load_vector,
    multiply_add,
    prefetch_line,
    store_partial,
    store_row,
    store_vector,
)

PANEL_WIDTH = (8 if HAS_AVX512 else 4) * LANES
"""Enough accumulators in registers to saturate the FMA units."""
BLOCK_DEPTH = 8192 // PANEL_WIDTH
"""The rows of a panel that fit the L1 cache. Four times as many fit the L2 cache."""
STRIP_HEIGHT = 6
"""The rows of the result that the dense microkernel computes together."""

# The storage layouts of the right operand.
PACKED = 0  # (panel_count * K, PANEL_WIDTH), with the last panel padded with zeros
ROW_MAJOR = 1  # (K, N)
COLUMN_MAJOR = 2  # (N, K)

_LINES_PER_PANEL_ROW = PANEL_WIDTH // LANES  # a vector is as large as a cache line
_make_zero_panel_row = define_zero_row(PANEL_WIDTH // LANES)
_make_four_zero_vectors = define_zero_row(4)
_make_zero_vector = define_zero_row(1)


@inlined
def _pack_block(
    b: Array, layout: int, top: int, depth: int, left: int, out: Array, out_offset: int
) -> None:
    """Copy the (depth, PANEL_WIDTH) block at row `top` and column `left` to the flat `out`."""
    stride = b.strides[0] // 4
    width = min(PANEL_WIDTH, b.shape[int(layout == ROW_MAJOR)] - left)
    if layout == ROW_MAJOR:
        for k in range(depth):
            for j in range(0, PANEL_WIDTH, LANES):
                vector = load_partial(b, (top + k) * stride + left + j, width - j)
                store_vector(out, out_offset + k * PANEL_WIDTH + j, vector)
        return
    for j in range(0, PANEL_WIDTH, LANES):
        vector_depth = depth // 4 * 4 if j + LANES <= width else 0
        for k in range(0, vector_depth, 4):
            vectors = load_transposed(b, (left + j) * stride + top + k, stride)
            for i in range(4):
                store_vector(out, out_offset + (k + i) * PANEL_WIDTH + j, vectors[i])
        for k in range(vector_depth, depth):
            for lane in range(j, j + LANES):
                value = load_scalar(b, (left + lane) * stride + top + k) if lane < width else 0
                out[out_offset + k * PANEL_WIDTH + lane] = value


@strided_kernel(2)
def pack_panels(start: int, stop: int, b: Array, layout: int, out: Array) -> None:
    """Copy a ROW_MAJOR or COLUMN_MAJOR matrix to the flat, PACKED `out`. An item is a panel."""
    depth = b.shape[int(layout == COLUMN_MAJOR)]
    for panel in range(start, stop):
        for top in range(0, depth, BLOCK_DEPTH):
            block_depth = min(BLOCK_DEPTH, depth - top)
            out_offset = (panel * depth + top) * PANEL_WIDTH
            _pack_block(b, layout, top, block_depth, panel * PANEL_WIDTH, out, out_offset)


@inlined
def _store_result_row(
    sums: Array,
    sums_offset: int,
    epilogue: KernelEpilogue,
    first_column: int,
    width: int,
    out: Array,
    out_offset: int,
    writable_count: int,
) -> None:
    """Apply the epilogue to `width` sums and store them.

    Up to `writable_count` elements may be overwritten, as a full store is faster than a masked one.
    """
    accumulate = epilogue[3]
    for j in range(0, width, LANES):
        vector = load_vector(sums, sums_offset + j)
        vector = apply_to_vector(vector, epilogue, first_column + j, width - j)
        if accumulate:
            vector = vector + load_partial(out, out_offset + j, width - j)
        lane_count = LANES if j + LANES <= writable_count else width - j
        store_partial(out, out_offset + j, vector, lane_count)


@inlined
def _multiply_strip(
    a: Array,
    a_offsets: Any,
    b: Array,
    b_offset: int,
    depth: int,
    sums: Array,
    sums_offset: int,
    zeros: Any,
    is_first_block: bool,
) -> None:
    """Run the microkernel: add `depth` terms to STRIP_HEIGHT rows of sums, as wide as `zeros`."""
    s0 = s1 = s2 = s3 = s4 = s5 = zeros
    if not is_first_block:
        s0 = load_row(sums, sums_offset, zeros)
        s1 = load_row(sums, sums_offset + PANEL_WIDTH, zeros)
        s2 = load_row(sums, sums_offset + 2 * PANEL_WIDTH, zeros)
        s3 = load_row(sums, sums_offset + 3 * PANEL_WIDTH, zeros)
        s4 = load_row(sums, sums_offset + 4 * PANEL_WIDTH, zeros)
        s5 = load_row(sums, sums_offset + 5 * PANEL_WIDTH, zeros)
    for k in range(depth):
        b_row = load_row(b, b_offset + k * PANEL_WIDTH, zeros)
        s0 = multiply_add(s0, b_row, load_scalar(a, a_offsets[0] + k))
        s1 = multiply_add(s1, b_row, load_scalar(a, a_offsets[1] + k))
        s2 = multiply_add(s2, b_row, load_scalar(a, a_offsets[2] + k))
        s3 = multiply_add(s3, b_row, load_scalar(a, a_offsets[3] + k))
        s4 = multiply_add(s4, b_row, load_scalar(a, a_offsets[4] + k))
        s5 = multiply_add(s5, b_row, load_scalar(a, a_offsets[5] + k))
    store_row(sums, sums_offset, s0)
    store_row(sums, sums_offset + PANEL_WIDTH, s1)
    store_row(sums, sums_offset + 2 * PANEL_WIDTH, s2)
    store_row(sums, sums_offset + 3 * PANEL_WIDTH, s3)
    store_row(sums, sums_offset + 4 * PANEL_WIDTH, s4)
    store_row(sums, sums_offset + 5 * PANEL_WIDTH, s5)


@inlined
def _get_strip_offsets(base: int, stride: int, first_row: int, stop_row: int) -> Any:
    """Return the offsets of a strip's STRIP_HEIGHT rows. A short strip repeats its last row."""
    first = base + first_row * stride
    last = base + (stop_row - 1) * stride
    return (
        first,
        min(first + stride, last),
        min(first + 2 * stride, last),
        min(first + 3 * stride, last),
        min(first + 4 * stride, last),
        last,
    )


@strided_kernel(2, 5)
def multiply_dense(
    start: int, stop: int, a: Array, b: Array, epilogue: KernelEpilogue, out: Array, sums: Array
) -> None:
    """Compute out = epilogue(a @ b) for a stack of B matrices. An item is a panel of one matrix.

    a is (B, M, K), b is a stack of PACKED matrices, and out is (B, M, N). The epilogue's arrays are
    (B * N,). `sums` is scratch for (M + STRIP_HEIGHT) * PANEL_WIDTH floats.
    """
    _, row_count, depth = a.shape
    column_count = out.shape[2]
    panel_count = -(-column_count // PANEL_WIDTH)
    strip_count = -(-row_count // STRIP_HEIGHT)
    a_stride = a.strides[1] // 4
    out_stride = out.strides[1] // 4
    for item in range(start, stop):
        matrix = item // panel_count
        left = item % panel_count * PANEL_WIDTH
        width = min(PANEL_WIDTH, column_count - left)
        out_base = matrix * out.strides[0] // 4 + left
        for top in range(0, depth, 4 * BLOCK_DEPTH):
            block_depth = min(4 * BLOCK_DEPTH, depth - top)
            a_base = matrix * a.strides[0] // 4 + top
            b_base = (item * depth + top) * PANEL_WIDTH
            lines_per_strip = -(-block_depth * _LINES_PER_PANEL_ROW // strip_count)
            is_last_block = top + block_depth == depth
            for strip in range(strip_count):
                first_row = strip * STRIP_HEIGHT
                stop_row = min(first_row + STRIP_HEIGHT, row_count)
                finished_rows = range(first_row, stop_row if is_last_block else first_row)
                a_offsets = _get_strip_offsets(a_base, a_stride, first_row, stop_row)
                # With a single block no sum outlives its strip, so all strips share the same rows.
                sums_base = first_row * PANEL_WIDTH * (block_depth < depth)

                # Each strip prefetches a part of the next block of b.
                for line in range(strip * lines_per_strip, (strip + 1) * lines_per_strip):
                    prefetch_line(b, b_base + block_depth * PANEL_WIDTH + line * LANES)
                for row in finished_rows:
                    for j in range(0, width, LANES):
                        prefetch_line(out, out_base + row * out_stride + j)

                column = 0
                if HAS_AVX512:
                    while width - column > 2 * LANES:
                        zeros = _make_four_zero_vectors()
                        _multiply_strip(
                            a, a_offsets, b, b_base + column, block_depth,
                            sums, sums_base + column, zeros, not top,
                        )  # fmt: skip
                        column += 4 * LANES
                for j in range(column, width, LANES):
                    _multiply_strip(
                        a, a_offsets, b, b_base + j, block_depth,
                        sums, sums_base + j, _make_zero_vector(), not top,
                    )  # fmt: skip

                for row in finished_rows:
                    # A store may spill into the following rows if they are written afterwards.
                    may_spill = out_stride == width and not epilogue[3]
                    writable_count = width * (row_count - row if may_spill else 1)
                    _store_result_row(
                        sums, sums_base + (row - first_row) * PANEL_WIDTH,
                        epilogue, matrix * column_count + left, width,
                        out, out_base + row * out_stride, writable_count,
                    )  # fmt: skip


@strided_kernel(0)
def estimate_density(a: Array) -> float:
    """Estimate the fraction of nonzero elements of an (M, K) matrix from about 4096 samples."""
    row_count, depth = a.shape
    nonzero_count = 0
    sample_count = 0
    for run in range(256):
        row = run * row_count // 256
        first = run * 83 % -(-depth // LANES) * LANES
        for k in range(first, min(first + LANES, depth)):
            nonzero_count += a[row, k] != 0
            sample_count += 1
    return nonzero_count / sample_count


@strided_kernel(2)
def compress_rows(
    start: int, stop: int, a: Array, row_pointers: Array, values: Array, panel_offsets: Array
) -> None:
    """Convert the (M, K) matrix `a` to blocked CSR format. An item is BLOCK_DEPTH columns.

    The nonzeros of row r in block i are entries row_pointers[i, r] to row_pointers[i, r + 1].
    `row_pointers` is (block_count, M + 1) int64. `values` and the uint16 `panel_offsets` have
    block_count * M * BLOCK_DEPTH entries. An offset locates the entry's row in a packed block of b.
    """
    row_count, depth = a.shape
    stride = a.strides[0] // 4
    for block in range(start, stop):
        entry = block * row_count * BLOCK_DEPTH
        stop_column = min(block * BLOCK_DEPTH + BLOCK_DEPTH, depth)
        row_pointers[block, 0] = entry
        for row in range(row_count):
            for column in range(block * BLOCK_DEPTH, stop_column, 64):
                offset = row * stride + column
                nonzero_mask = 0
                for j in range(0, 64, LANES):
                    prefetch_line(a, offset + 4 * stride + j)
                    vector = load_partial(a, offset + j, stop_column - column - j)
                    nonzero_mask |= compute_nonzero_mask(vector) << j
                while nonzero_mask:
                    k = trailing_zeros(nonzero_mask)
                    values[np.uint64(entry)] = load_scalar(a, offset + k)
                    panel_offsets[np.uint64(entry)] = (column % BLOCK_DEPTH + k) * PANEL_WIDTH
                    entry += 1
                    nonzero_mask &= nonzero_mask - 1
            row_pointers[block, row + 1] = entry


@strided_kernel(5, 8)
def multiply_sparse(
    start: int,
    stop: int,
    row_pointers: Array,
    values: Array,
    panel_offsets: Array,
    b: Array,
    layout: int,
    epilogue: KernelEpilogue,
    out: Array,
    scratch: Array,
) -> None:
    """Compute the (M, N) out = epilogue(a @ b), with `a` from `compress_rows`. An item is a panel.

    Each nonzero adds a multiple of one panel row to accumulators in registers. `scratch` holds
    (BLOCK_DEPTH + M) * PANEL_WIDTH floats: the current block of b, and then the partial sums.
    """
    row_count, column_count = out.shape
    block_count = len(row_pointers)
    if layout == PACKED:
        depth = len(b) // -(-column_count // PANEL_WIDTH)
    else:
        depth = b.shape[int(layout == COLUMN_MAJOR)]
    b_stride = b.strides[0] // 4
    out_stride = out.strides[0] // 4
    zeros = _make_zero_panel_row()
    # Each row of `a` prefetches a few cache lines of the next block of b.
    lines_per_block = BLOCK_DEPTH * _LINES_PER_PANEL_ROW
    lines_per_a_row = -(-lines_per_block // row_count)
    lines_per_b_row = BLOCK_DEPTH // LANES if layout == COLUMN_MAJOR else _LINES_PER_PANEL_ROW
    for panel in range(start, stop):
        left = panel * PANEL_WIDTH
        width = min(PANEL_WIDTH, column_count - left)
        for block in range(block_count):
            top = block * BLOCK_DEPTH
            block_depth = min(BLOCK_DEPTH, depth - top)
            is_last_block = block + 1 == block_count
            next_top = 0 if is_last_block else top + BLOCK_DEPTH
            next_left = left + PANEL_WIDTH if is_last_block else left
            if layout == COLUMN_MAJOR:
                prefetch_offset = next_left * b_stride + next_top
            else:
                prefetch_offset = next_top * b_stride + next_left
            if layout == PACKED:
                _pack_block(b, ROW_MAJOR, panel * depth + top, block_depth, 0, scratch, 0)
                prefetch_offset = (panel * depth + top + block_depth) * PANEL_WIDTH
            else:
                _pack_block(b, layout, top, block_depth, left, scratch, 0)

            line = 0
            block_pointers = row_pointers[block]
            for row in range(row_count):
                for _ in range(min(lines_per_a_row, lines_per_block - row * lines_per_a_row)):
                    prefetch_line(b, prefetch_offset + line * LANES)
                    line += 1
                    if line == lines_per_b_row:
                        prefetch_offset += b_stride
                        line = 0
                for j in range(0, width if is_last_block else 0, LANES):
                    prefetch_line(out, (row + 2) * out_stride + left + j)

                sums_offset = (BLOCK_DEPTH + row * (block_count > 1)) * PANEL_WIDTH
                sums = load_row(scratch, sums_offset, zeros) if block else zeros
                first_entry = np.uint64(load_scalar(block_pointers, row))
                stop_entry = np.uint64(load_scalar(block_pointers, row + 1))
                for entry in range(first_entry, stop_entry):
                    b_row = load_row(scratch, panel_offsets[entry], zeros)
                    sums = multiply_add(sums, b_row, values[entry])
                store_row(scratch, sums_offset, sums)
                if is_last_block:
                    out_offset = row * out_stride + left
                    _store_result_row(
                        scratch, sums_offset, epilogue, left, width, out, out_offset, width
                    )
