"""Convolution as GEMMs over blocks of im2col rows: the general algorithm of every backend."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache

POINTWISE = Window(1, 1)
"""The window for which the input already is the im2col matrix."""

_MIN_FORWARD_ROWS = 512


class Im2colConvolution(Ops):
    """The convolution operations, for a backend that supplies `im2col` and `col2im`.

    A `columns` array is (groups, rows, kernel_h * kernel_w * C / groups). Its row r holds the
    window of output pixel start + r, counting through all images. `output_size` is (OH, OW).
    """

    forward_block_size: int
    """The number of elements of `columns` that `conv_forward` holds at a time."""
    backward_block_size: int
    """The number of elements of `columns` that the two gradients hold at a time."""

    @abstractmethod
    def run_in_blocks(
        self, item_count: int, max_block_size: int, process_block: Callable[[int, int], None]
    ) -> None:
        """Call process_block(start, stop) over range(item_count), in any order or in parallel."""

    @abstractmethod
    def im2col(
        self, x: Array, window: Window, output_size: Shape, start: int, columns: Array
    ) -> None:
        """Fill `columns` with windows of the (N, H, W, C) `x`. Both are in `compute_dtype`."""

    @abstractmethod
    def col2im(
        self, columns: Array, window: Window, output_size: Shape, start: int, dx: Array
    ) -> None:
        """Add the float32 `columns` to the elements of `dx` (N, H, W, C) that `im2col` reads."""

    def conv_forward(
        self,
        x: Array,
        filters: WeightCache,
        window: Window,
        y: Array,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        weights = self._get_grouped_weights(filters, x.shape[3])
        group_count, _, depth = weights.shape

        def multiply_block(columns: Array, out: Array) -> None:
            if group_count == 1:
                self.matmul(columns[0], weights[0].T, out[0], epilogue=epilogue)
            else:
                self.matmul(columns, weights.transpose(0, 2, 1), out)

        block_rows = max(self.forward_block_size // (group_count * depth), _MIN_FORWARD_ROWS)
        x = self.to_compute_dtype(x)
        self._run_forward_blocks(x, window, group_count, block_rows, multiply_block, y)
        if group_count > 1:
            self.apply_epilogue_in_place(y, epilogue)

    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        dy = self.to_compute_dtype(dy)
        weights = self._get_grouped_weights(filters, dx.shape[3])
        group_count, _, depth = weights.shape
        if window == POINTWISE:
            grouped_dy = _split_groups(_flatten_pixels(dy), group_count)
            self.matmul(grouped_dy, weights, _split_groups(_flatten_pixels(dx), group_count))
            return
        self.clear(dx)
        for start, dy_block in self._iterate_backward_blocks(dy, group_count, depth):
            columns = self.get_workspace("columns", (group_count, dy_block.shape[1], depth))
            self.matmul(dy_block, weights, columns)
            self.col2im(columns, window, dy.shape[1:3], start, dx)

    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        x = self.to_compute_dtype(x)
        dy = self.to_compute_dtype(dy)
        filter_count, group_channels = dw.shape[:2]
        group_count = x.shape[3] // group_channels
        tap_count = window.kernel_h * window.kernel_w
        depth = tap_count * group_channels
        # With one tap, the GEMM's result already has Caffe's layout.
        writes_dw = tap_count == 1 and dy.size > 0
        shape = (group_count, filter_count // group_count, depth)
        sums = dw.reshape(shape) if writes_dw else self.get_workspace("weight_gradient", shape)
        if not dy.size:
            sums.fill(0)
        for start, dy_block in self._iterate_backward_blocks(dy, group_count, depth):
            columns_shape = (group_count, dy_block.shape[1], depth)
            columns = self._get_columns(x, window, dy.shape[1:3], start, columns_shape)
            has_partial_sums = start > 0 or (writes_dw and accumulate)
            self.matmul(dy_block.transpose(0, 2, 1), columns, sums, accumulate=has_partial_sums)
        if not writes_dw:
            channels_last = sums.reshape(filter_count, tap_count, group_channels)
            channels_first = dw.reshape(filter_count, group_channels, tap_count)
            self.transpose(channels_last, channels_first, accumulate)

    def _run_forward_blocks(
        self,
        x: Array,
        window: Window,
        group_count: int,
        block_rows: int,
        multiply_block: Callable[[Array, Array], None],
        y: Array,
    ) -> None:
        """Call multiply_block(columns, out), with out a (groups, rows, K / groups) view of y."""
        pixels = _flatten_pixels(y)
        depth = window.kernel_h * window.kernel_w * x.shape[3] // group_count

        def process_block(start: int, stop: int) -> None:
            shape = (group_count, stop - start, depth)
            columns = self._get_columns(x, window, y.shape[1:3], start, shape)
            multiply_block(columns, _split_groups(pixels[start:stop], group_count))

        self.run_in_blocks(len(pixels), block_rows, process_block)

    def _iterate_backward_blocks(
        self, dy: Array, group_count: int, depth: int
    ) -> Iterator[tuple[int, Array]]:
        """Yield each block's first pixel and its (groups, rows, K / groups) view of dy."""
        pixels = _flatten_pixels(dy)
        block_rows = max(self.backward_block_size // (group_count * depth), 1)
        for start in range(0, len(pixels), block_rows):
            yield start, _split_groups(pixels[start : start + block_rows], group_count)

    def _get_grouped_weights(self, filters: WeightCache, channel_count: int) -> Array:
        """Return the filters as (groups, K / groups, kernel_h * kernel_w * C / groups)."""
        weights = filters.get_channels_last(self.compute_dtype)
        filter_count, tap_count, group_channels = weights.shape
        group_count = channel_count // group_channels
        return weights.reshape(group_count, filter_count // group_count, tap_count * group_channels)

    def _get_columns(
        self, x: Array, window: Window, output_size: Shape, start: int, shape: Shape
    ) -> Array:
        if window == POINTWISE:
            group_count, row_count, _ = shape
            return _split_groups(_flatten_pixels(x)[start : start + row_count], group_count)
        columns = self.get_workspace("columns", shape, self.compute_dtype)
        self.im2col(x, window, output_size, start, columns)
        return columns


def _flatten_pixels(feature_map: Array) -> Array:
    channel_count = feature_map.shape[3]
    return feature_map.reshape(feature_map.size // channel_count, channel_count)


def _split_groups(pixels: Array, group_count: int) -> Array:
    """View (rows, C) as (groups, rows, C / groups)."""
    row_count, channel_count = pixels.shape
    return pixels.reshape(row_count, group_count, channel_count // group_count).transpose(1, 0, 2)
