"""The choice of a convolution algorithm on the CPU: depthwise, Winograd or im2col."""

from caffe_lite.backends.cpu.depthwise import DepthwiseConvolution
from caffe_lite.backends.cpu.device import CpuDevice, count_rows
from caffe_lite.backends.cpu.gemm import Gemm, get_packed_shape
from caffe_lite.backends.cpu.kernels import im2col as kernels
from caffe_lite.backends.cpu.threads import BlockFunction
from caffe_lite.backends.cpu.winograd import WinogradConvolution
from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.im2col import Im2colConvolution
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache

_MULTIPLIES_PER_BLOCK = 1 << 24
_MIN_BLOCK_ROWS = 256
"""Each block of im2col rows reads all weights, so it needs enough rows to amortize that."""
_MIN_COSTED_FILTERS = 64
"""A group with fewer filters is costed as this many, which bounds the size of `columns`."""


class CpuConvolutionOps(CpuDevice, Im2colConvolution):
    """Convolution and GEMM. The im2col forward pass multiplies by filters that stay packed."""

    backward_block_size = 1 << 22

    def __init__(self) -> None:
        super().__init__()
        self.gemm = Gemm(self)
        self._depthwise = DepthwiseConvolution(self)
        self._winograd = WinogradConvolution(self, self.gemm)

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        accumulate: bool = False,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        self.gemm.multiply_matrices(a, b, out, accumulate)
        self.apply_epilogue_in_place(out, epilogue)

    def conv_forward(
        self,
        x: Array,
        filters: WeightCache,
        window: Window,
        y: Array,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        filter_shape = filters.weights.shape
        if algorithm := self._find_algorithm(window, filter_shape, x.shape[3]):
            algorithm.conv_forward(x, filters, window, y, epilogue)
            return
        filter_count, group_channels = filter_shape[:2]
        group_count = x.shape[3] // group_channels
        packed_filters = self._get_packed_filters(filters, group_count)

        def multiply_block(columns: Array, out: Array) -> None:
            self.gemm.multiply_packed(columns, packed_filters, epilogue, out)

        depth = filters.weights.size // filter_count
        multiplies_per_row = depth * max(filter_count, _MIN_COSTED_FILTERS * group_count)
        block_rows = max(_MULTIPLIES_PER_BLOCK // multiplies_per_row, _MIN_BLOCK_ROWS)
        self._run_forward_blocks(x, window, group_count, block_rows, multiply_block, y)

    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        if algorithm := self._find_algorithm(window, filters.weights.shape, dx.shape[3]):
            algorithm.conv_backward_data(dy, filters, window, dx)
        else:
            super().conv_backward_data(dy, filters, window, dx)

    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        if algorithm := self._find_algorithm(window, dw.shape, x.shape[3]):
            algorithm.conv_backward_filter(x, dy, window, dw, accumulate)
        else:
            super().conv_backward_filter(x, dy, window, dw, accumulate)

    def run_in_blocks(
        self, item_count: int, max_block_size: int, process_block: BlockFunction
    ) -> None:
        self.thread_pool.run_in_blocks(item_count, max_block_size, process_block)

    def im2col(
        self, x: Array, window: Window, output_size: Shape, start: int, columns: Array
    ) -> None:
        arguments = x.reshape(-1), x.shape, tuple(window), output_size, start, columns
        self.run_parallel(kernels.im2col, columns.shape[1], columns.size, *arguments)

    def col2im(
        self, columns: Array, window: Window, output_size: Shape, start: int, dx: Array
    ) -> None:
        arguments = columns, tuple(window), output_size, start, dx
        self.run_parallel(kernels.col2im, count_rows(dx), columns.size, *arguments)

    def _find_algorithm(
        self, window: Window, filter_shape: Shape, channel_count: int
    ) -> DepthwiseConvolution | WinogradConvolution | None:
        """Return the specialized algorithm that supports this convolution, or None for im2col."""
        if self._depthwise.is_supported(filter_shape, channel_count):
            return self._depthwise
        if self._winograd.is_supported(window, filter_shape, channel_count):
            return self._winograd
        return None

    def _get_packed_filters(self, filters: WeightCache, group_count: int) -> Array:
        filter_count = len(filters.weights)
        depth = filters.weights.size // filter_count

        def pack_filters(out: Array) -> None:
            grouped = filters.get_temporary_channels_last().reshape(group_count, -1, depth)
            self.gemm.pack_matrices(grouped.transpose(0, 2, 1), out)

        shape = get_packed_shape(group_count, depth, filter_count // group_count)
        return filters.get_derived(("packed", group_count), shape, pack_filters)
