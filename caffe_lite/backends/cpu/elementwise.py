"""Elementwise operations on the CPU."""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.cpu.kernels import elementwise as kernels
from caffe_lite.backends.cpu.kernels.simd import LANES
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.elementwise import ElementwiseOps
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue

_ROWS_PER_PARTIAL_SUM = 256
"""Fixed, so that a column sum does not depend on the number of threads."""
_MIN_TILED_SIZE = 1 << 13


class CpuElementwiseOps(CpuDevice, ElementwiseOps):
    """Elementwise operations as kernels over flattened arrays."""

    def add(self, a: Array, b: Array, out: Array, epilogue: Epilogue = NO_EPILOGUE) -> None:
        has_affine = epilogue.has_affine
        fuses_relu = epilogue.has_relu and not has_affine
        arguments = a.reshape(-1), b.reshape(-1), out.reshape(-1), fuses_relu
        self.run_parallel(kernels.add_arrays, out.size, out.size // 2, *arguments)
        if has_affine:
            self.apply_epilogue(out, epilogue, out)

    def apply_epilogue(self, x: Array, epilogue: Epilogue, out: Array) -> None:
        channel_count = x.shape[-1]
        scale = np.ones(channel_count, np.float32) if epilogue.scale is None else epilogue.scale
        bias = np.zeros(channel_count, np.float32) if epilogue.bias is None else epilogue.bias_array
        scale = _tile_to_full_vectors(scale, x)
        bias = _tile_to_full_vectors(bias, x)
        arguments = x.reshape(-1), scale, bias, epilogue.has_relu, out.reshape(-1)
        item_count = _count_periods(x, scale)
        self.run_parallel(kernels.apply_scale_and_bias, item_count, x.size // 2, *arguments)

    def apply_relu_mask(
        self, mask_source: Array, x: Array, out: Array, negative_slope: float
    ) -> None:
        slope = np.float32(negative_slope)
        arguments = mask_source.reshape(-1), x.reshape(-1), out.reshape(-1), slope
        self.run_parallel(kernels.apply_relu_mask, x.size, x.size // 2, *arguments)

    def apply_prelu(self, mask_source: Array, x: Array, negative_slopes: Array, out: Array) -> None:
        slopes = _tile_to_full_vectors(negative_slopes, x)
        arguments = mask_source.reshape(-1), x.reshape(-1), slopes, out.reshape(-1)
        self.run_parallel(kernels.apply_prelu, _count_periods(x, slopes), x.size // 2, *arguments)

    def apply_dropout(
        self, x: Array, out: Array, rng_key: Array, ratio: float, scale: float
    ) -> None:
        arguments = x.reshape(-1), out.reshape(-1), rng_key[0], np.float32(ratio), np.float32(scale)
        self.run_parallel(kernels.apply_dropout, x.size, x.size, *arguments)

    def sum_columns(self, matrix: Array, out: Array, accumulate: bool) -> None:
        block_count = -(-len(matrix) // _ROWS_PER_PARTIAL_SUM)
        partial_sums = np.zeros((block_count, len(out)), np.float32)
        arguments = matrix, _ROWS_PER_PARTIAL_SUM, partial_sums
        self.run_parallel(kernels.sum_row_blocks, block_count, matrix.size, *arguments)
        out[...] = partial_sums.sum(0) + (out if accumulate else 0)


def _tile_to_full_vectors(per_channel: Array, x: Array) -> Array:
    """Flatten `per_channel`, repeated LANES times if x is large and LANES does not divide C."""
    channel_count = x.shape[-1]
    if channel_count % LANES and x.size > max(_MIN_TILED_SIZE, LANES**2 * channel_count):
        return np.tile(per_channel.reshape(-1), LANES)
    return per_channel.reshape(-1)


def _count_periods(x: Array, per_channel: Array) -> int:
    return -(-x.size // per_channel.size) if x.size else 0
