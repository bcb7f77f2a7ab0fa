"""GEMM on the CPU: single-threaded BLAS calls, or the backend's own kernels where they are faster.

The kernels are faster when the right operand is a weight matrix that stays packed between passes,
or when the left operand is sparse, as it is after a ReLU.
"""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.cpu.kernels import gemm as kernels
from caffe_lite.backends.cpu.kernels.epilogue import KernelEpilogue, to_kernel_epilogue
from caffe_lite.backends.cpu.kernels.gemm import BLOCK_DEPTH, PANEL_WIDTH, STRIP_HEIGHT
from caffe_lite.backends.cpu.kernels.simd import LANES
from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue

_MULTIPLIES_PER_ELEMENT = 32
"""The multiplications that a GEMM does while an elementwise kernel processes one element."""
_TILE_SIZE = 512
_MIN_SPARSE_ROWS = 32
_MIN_SPARSE_MULTIPLIES = 1 << 21
_FLOAT_BYTES = 4


def get_packed_shape(matrix_count: int, depth: int, column_count: int) -> Shape:
    """Return the shape of a stack of (depth, column_count) matrices after `Gemm.pack_matrices`."""
    return matrix_count, _count_panels(column_count) * depth, PANEL_WIDTH


class Gemm:
    """The choice among the GEMM implementations, and their division among threads."""

    def __init__(self, device: CpuDevice) -> None:
        self._device = device
        self._pool = device.thread_pool

    def pack_matrices(self, b: Array, out: Array) -> None:
        """Pack the (B, K, N) `b`, which has contiguous rows or columns, for `multiply_packed`."""
        panel_count = _count_panels(b.shape[2])
        for matrix, packed in zip(b, out):
            stored, layout = _get_storage(matrix)
            arguments = stored, layout, packed.ravel()
            self._pool.run_parallel(kernels.pack_panels, panel_count, packed.size, *arguments)

    def multiply_packed(self, a: Array, packed_b: Array, epilogue: Epilogue, out: Array) -> None:
        """Compute the (B, M, N) out = epilogue(a @ b) for the (B, M, K) `a`, with contiguous rows.

        The epilogue's arrays are (B * N,), as for the groups of a convolution.
        """
        matrix_count, row_count, depth = a.shape
        column_count = out.shape[2]
        kernel_epilogue = to_kernel_epilogue(epilogue)
        if matrix_count == 1 and _is_sparse_faster(a[0], column_count):
            self._multiply_sparse(a[0], packed_b[0], kernels.PACKED, kernel_epilogue, out[0])
            return

        def multiply_panels(start: int, stop: int) -> None:
            sums = self._device.get_workspace("sums", ((row_count + STRIP_HEIGHT) * PANEL_WIDTH,))
            kernels.multiply_dense(start, stop, a, packed_b, kernel_epilogue, out, sums)

        cost = out.size * depth // _MULTIPLIES_PER_ELEMENT + packed_b.size
        self._pool.run_parallel(multiply_panels, matrix_count * _count_panels(column_count), cost)

    def multiply_matrices(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        """Compute or add a @ b, with the shapes of `Ops.matmul`."""
        if out.ndim == 3 and len(out) == 1:
            self.multiply_matrices(a[0], b[0], out[0], accumulate)
        elif out.ndim == 3:
            self._multiply_stack_by_blas(a, b, out, accumulate)
        elif not self.multiply_if_sparse(a, b, out, accumulate):
            self._multiply_by_blas(a, b, out, accumulate)

    def multiply_if_sparse(self, a: Array, b: Array, out: Array, accumulate: bool) -> bool:
        """Multiply (M, K) by (K, N) if the sparse kernel is the fastest. Return whether it was."""
        has_unit_strides = (
            _FLOAT_BYTES in a.strides
            and _FLOAT_BYTES in b.strides
            and out.strides[1] == _FLOAT_BYTES
        )
        if not (has_unit_strides and _is_sparse_faster(a, b.shape[1])):
            return False
        epilogue = to_kernel_epilogue(NO_EPILOGUE, accumulate)
        stored_b, layout = _get_storage(b)

        def multiply_rows(start: int, stop: int) -> None:
            self._multiply_sparse(a[start:stop], stored_b, layout, epilogue, out[start:stop])

        # Each block of rows packs all of b, but its partial sums must fit the cache.
        self._pool.run_in_blocks(len(a), _TILE_SIZE, multiply_rows)
        return True

    def _multiply_sparse(
        self, a: Array, b: Array, layout: int, epilogue: KernelEpilogue, out: Array
    ) -> None:
        device = self._device
        row_count, depth = a.shape
        if a.strides[1] != _FLOAT_BYTES:
            row_major = device.get_workspace("row_major", (1, row_count, depth))
            device.transpose(a.T[None], row_major)
            a = row_major[0]
        block_count = -(-depth // BLOCK_DEPTH)
        capacity = block_count * row_count * BLOCK_DEPTH
        csr_arrays = (
            device.get_workspace("csr_row_pointers", (block_count, row_count + 1), np.int64),
            device.get_workspace("csr_values", (capacity,)),
            device.get_workspace("csr_panel_offsets", (capacity,), np.uint16),
        )
        self._pool.run_parallel(kernels.compress_rows, block_count, a.size, a, *csr_arrays)

        def multiply_panels(start: int, stop: int) -> None:
            scratch = device.get_workspace("sums", ((BLOCK_DEPTH + row_count) * PANEL_WIDTH,))
            kernels.multiply_sparse(start, stop, *csr_arrays, b, layout, epilogue, out, scratch)

        cost = out.size * depth // _MULTIPLIES_PER_ELEMENT
        self._pool.run_parallel(multiply_panels, _count_panels(out.shape[1]), cost)

    def _multiply_stack_by_blas(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        # Accumulation needs a temporary product, which should fit the cache.
        chunk_size = max(_TILE_SIZE**2 // max(out[0].size, 1), 1) if accumulate else len(out)

        def multiply_range(start: int, stop: int) -> None:
            for chunk_start in range(start, stop, chunk_size):
                chunk = slice(chunk_start, min(chunk_start + chunk_size, stop))
                self._call_blas(a[chunk], b[chunk], out[chunk], accumulate)

        self._pool.run_parallel(multiply_range, len(out), _estimate_blas_cost(a, b, out))

    def _multiply_by_blas(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        row_count, column_count = out.shape
        is_shallow = out.size > 4 * _TILE_SIZE**2 and a.shape[1] <= _TILE_SIZE <= min(out.shape)
        if is_shallow:
            self._multiply_tiles_by_blas(a, b, out, accumulate)
            return

        def multiply_rows(start: int, stop: int) -> None:
            self._call_blas(a[start:stop], b, out[start:stop], accumulate)

        def multiply_columns(start: int, stop: int) -> None:
            self._call_blas(a, b[:, start:stop], out[:, start:stop], accumulate)

        cost = _estimate_blas_cost(a, b, out)
        if row_count >= column_count:
            self._pool.run_parallel(multiply_rows, row_count, cost)
        else:
            self._pool.run_parallel(multiply_columns, column_count, cost)

    def _multiply_tiles_by_blas(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        """Keep the output in the cache, for a GEMM that is bound by it, such as fc6's gradient."""
        row_count, column_count = out.shape
        tiles_per_row = -(-column_count // _TILE_SIZE)

        def multiply_tiles(start: int, stop: int) -> None:
            for tile in range(start, stop):
                tile_row, tile_column = divmod(tile, tiles_per_row)
                rows = slice(tile_row * _TILE_SIZE, (tile_row + 1) * _TILE_SIZE)
                columns = slice(tile_column * _TILE_SIZE, (tile_column + 1) * _TILE_SIZE)
                self._call_blas(a[rows], b[:, columns], out[rows, columns], accumulate)

        self._pool.run_in_blocks(-(-row_count // _TILE_SIZE) * tiles_per_row, 4, multiply_tiles)

    def _call_blas(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        if accumulate:
            out += np.matmul(a, b, out=self._device.get_workspace("product", out.shape))
        else:
            np.matmul(a, b, out=out)


def _count_panels(column_count: int) -> int:
    return -(-column_count // PANEL_WIDTH)


def _estimate_blas_cost(a: Array, b: Array, out: Array) -> int:
    return out.size * a.shape[-1] // _MULTIPLIES_PER_ELEMENT + a.size + b.size


def _get_storage(matrix: Array) -> tuple[Array, int]:
    """Return `matrix` or its transpose, whichever has contiguous rows, and that layout."""
    if matrix.strides[1] == _FLOAT_BYTES:
        return matrix, kernels.ROW_MAJOR
    return matrix.T, kernels.COLUMN_MAJOR


def _is_sparse_faster(a: Array, column_count: int) -> bool:
    if len(a) < _MIN_SPARSE_ROWS or a.size * column_count < _MIN_SPARSE_MULTIPLIES:
        return False
    # The costs are cycles per element of `a`, measured with AVX2.
    stored_a, layout = _get_storage(a)
    density = kernels.estimate_density(stored_a)
    transpose_cost = 2 if layout == kernels.COLUMN_MAJOR else 0
    compression_cost = 0.7 + 4.5 * density + transpose_cost
    panel_cost = 0.6 + 5.5 * density + 20 / len(a)
    dense_cost = 4.5 * -(-column_count // LANES) * LANES / PANEL_WIDTH
    return bool(compression_cost + panel_cost * _count_panels(column_count) < dense_cost)
