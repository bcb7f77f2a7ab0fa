"""Depthwise convolution, whose one channel per group is too little for a GEMM."""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice, count_rows
from caffe_lite.backends.cpu.kernels import depthwise as kernels
from caffe_lite.backends.cpu.kernels.epilogue import to_kernel_epilogue
from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.backends.weight_cache import WeightCache


class DepthwiseConvolution:
    """The methods of `ConvolutionOps`, for (C, 1, kernel_h, kernel_w) filters."""

    def __init__(self, device: CpuDevice) -> None:
        self._pool = device.thread_pool

    @staticmethod
    def is_supported(filter_shape: Shape, channel_count: int) -> bool:
        """Return whether there is exactly one filter for each input channel."""
        return filter_shape[:2] == (channel_count, 1)

    def conv_forward(
        self, x: Array, filters: WeightCache, window: Window, y: Array, epilogue: Epilogue
    ) -> None:
        arguments = x, _get_taps(filters), tuple(window), to_kernel_epilogue(epilogue), y
        self._pool.run_parallel(kernels.conv_forward, count_rows(y), 2 * y.size, *arguments)

    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        arguments = dy, _get_taps(filters), tuple(window), dx
        self._pool.run_parallel(kernels.conv_backward_data, count_rows(dx), dx.size, *arguments)

    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        sum_count = -(-count_rows(dy) // kernels.ROWS_PER_PARTIAL_SUM)
        partial_sums = np.zeros((sum_count, window.kernel_h, window.kernel_w, len(dw)), np.float32)
        arguments = x, dy, tuple(window), partial_sums
        self._pool.run_parallel(kernels.conv_backward_filter, sum_count, dy.size, *arguments)
        dw[...] = partial_sums.sum(0).transpose(2, 0, 1)[:, None] + (dw if accumulate else 0)


def _get_taps(filters: WeightCache) -> Array:
    """Return the filters as (kernel_h, kernel_w, C)."""
    channel_count, _, kernel_h, kernel_w = filters.weights.shape

    def transpose_filters(out: Array) -> None:
        np.copyto(out, filters.weights[:, 0].transpose(1, 2, 0))

    return filters.get_derived("depthwise", (kernel_h, kernel_w, channel_count), transpose_filters)
