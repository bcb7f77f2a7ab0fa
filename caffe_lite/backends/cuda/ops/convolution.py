"""Convolution on a GPU: through cuDNN where it has a plan, else as im2col and GEMM."""

from collections.abc import Callable

import numpy as np

from caffe_lite.backends.cuda.cudnn import Cudnn
from caffe_lite.backends.cuda.ops.gemm import CudaGemmOps, get_fused_bias, is_fusible
from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.im2col import POINTWISE, Im2colConvolution
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache

_CHANNEL_ALIGNMENT_BYTES = 16
"""cuDNN's tensor core kernels load this much of a pixel at once."""


class CudaConvolutionOps(CudaGemmOps, Im2colConvolution):
    """`ConvolutionOps` on a GPU.

    A convolution runs in the dtype of its output, so float32 scores are never rounded to bf16.
    """

    forward_block_size = backward_block_size = 1 << 26
    cudnn: Cudnn | None = None

    def conv_forward(
        self,
        x: Array,
        filters: WeightCache,
        window: Window,
        y: Array,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        if not is_fusible(epilogue):
            self.conv_forward(x, filters, window, y)
            self.apply_epilogue(y, epilogue, y)
            return
        if cudnn := self._get_cudnn(window, filters.weights, x):
            filter_channel_count, x_shape = _pad_channels(filters.weights, x, y.dtype)
            padded_x = self._convert_array(x, x_shape, y.dtype)
            w = filters.get_channels_last(y.dtype, filter_channel_count)
            bias = get_fused_bias(epilogue, y)
            if cudnn.run_convolution("forward", window, padded_x, w, y, bias, epilogue.has_relu):
                return
            if cudnn.run_convolution("forward", window, padded_x, w, y):
                self.apply_epilogue_in_place(y, epilogue)
                return
        super().conv_forward(x, filters, window, y, epilogue)

    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        if cudnn := self._get_cudnn(window, filters.weights, dx):
            filter_channel_count, x_shape = _pad_channels(filters.weights, dx, dy.dtype)
            padded_dx = self._get_conversion_buffer(dx, x_shape, dy.dtype)
            w = filters.get_channels_last(dy.dtype, filter_channel_count)
            if cudnn.run_convolution("backward_data", window, padded_dx, w, dy):
                if padded_dx is not dx:
                    self.copy(padded_dx, dx)
                return
        super().conv_backward_data(dy, filters, window, dx)

    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        if cudnn := self._get_cudnn(window, dw, x):
            filter_channel_count, x_shape = _pad_channels(dw, x, dy.dtype)
            filter_count, input_count = dw.shape[:2]
            tap_count = window.kernel_h * window.kernel_w
            padded_shape = (filter_count, tap_count, filter_channel_count)
            padded_dw = self.get_workspace("filter_gradient", padded_shape, dy.dtype)
            padded_x = self._convert_array(x, x_shape, dy.dtype)
            if cudnn.run_convolution("backward_filter", window, padded_x, padded_dw, dy):
                unpadded_shape = (filter_count, tap_count, input_count)
                channels_last_dw = self._convert_array(padded_dw, unpadded_shape, dy.dtype)
                caffe_order_dw = dw.reshape(filter_count, input_count, tap_count)
                self.transpose(channels_last_dw, caffe_order_dw, accumulate)
                return
        super().conv_backward_filter(x, dy, window, dw, accumulate)

    def run_in_blocks(
        self, item_count: int, max_block_size: int, process_block: Callable[[int, int], None]
    ) -> None:
        for start in range(0, item_count, max_block_size):
            process_block(start, min(start + max_block_size, item_count))

    def im2col(
        self, x: Array, window: Window, output_size: Shape, start: int, columns: Array
    ) -> None:
        geometry = _get_im2col_geometry(x, window, output_size, start, columns)
        self.kernels.launch("im2col", columns.size, x, *geometry, columns)

    def col2im(
        self, columns: Array, window: Window, output_size: Shape, start: int, dx: Array
    ) -> None:
        geometry = _get_im2col_geometry(dx, window, output_size, start, columns)
        self.kernels.launch("col2im", dx.size, dx, *geometry, columns)

    def _get_cudnn(self, window: Window, weights: Array, x: Array) -> Cudnn | None:
        """Return cuDNN, unless it is disabled, x is empty, or cuBLASLt can run this as a GEMM."""
        is_gemm = window == POINTWISE and weights.shape[1] == x.shape[3]
        return self.cudnn if x.size and not (is_gemm and self.cublaslt) else None

    def _get_conversion_buffer(self, array: Array, shape: Shape, dtype: np.dtype) -> Array:
        """Return `array` if it has that shape and dtype, else a workspace that does."""
        if array.shape == shape and array.dtype == dtype:
            return array
        return self.get_workspace("converted", shape, dtype)

    def _convert_array(self, array: Array, shape: Shape, dtype: np.dtype) -> Array:
        """Return `array` in that dtype, with its last axis padded or truncated to fit `shape`."""
        converted = self._get_conversion_buffer(array, shape, dtype)
        if converted is not array:
            self.copy(array, converted)
        return converted


def _pad_channels(weights: Array, x: Array, dtype: np.dtype) -> tuple[int, Shape]:
    """Return a filter's channel count and x's shape, padded so that cuDNN need not pad a copy."""
    input_count = weights.shape[1]
    is_grouped = input_count != x.shape[3]
    padding = 0 if is_grouped else -input_count % (_CHANNEL_ALIGNMENT_BYTES // dtype.itemsize)
    return input_count + padding, (*x.shape[:3], x.shape[3] + padding)


def _get_im2col_geometry(
    x: Array, window: Window, output_size: Shape, start: int, columns: Array
) -> tuple[int, ...]:
    """Return the integer parameters of kernels/im2col.cu, from `height` on."""
    group_count, row_count = columns.shape[:2]
    return *x.shape[1:], *window, *output_size, start, row_count, x.shape[3] // group_count
