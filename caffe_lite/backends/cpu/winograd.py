"""Winograd's F(4x4, 3x3) convolution, which needs a quarter of the multiplications."""

from typing import Any

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.cpu.gemm import Gemm, get_packed_shape
from caffe_lite.backends.cpu.kernels import winograd as kernels
from caffe_lite.backends.cpu.kernels.epilogue import to_kernel_epilogue
from caffe_lite.backends.cpu.kernels.simd import LANES
from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache

_TILE_AREA = 36
_TAP_COUNT = 9
_MAX_BLOCK_TILES = 96
_MIN_BLOCK_TILES = 48
"""Each block reads all filters, so it needs enough tiles to amortize that."""
_MAX_GRADIENT_BLOCK_TILES = 640
_MAX_DILATION = 6
"""With a larger dilation, most of each tile would lie outside a typical feature map."""


class WinogradConvolution:
    """The methods of `ConvolutionOps`, as 36 GEMMs between transformed tiles and filters."""

    def __init__(self, device: CpuDevice, gemm: Gemm) -> None:
        self._device = device
        self._pool = device.thread_pool
        self._gemm = gemm

    @staticmethod
    def is_supported(window: Window, filter_shape: Shape, channel_count: int) -> bool:
        """Return whether it is 3x3 with stride 1, one group, and at least LANES channels."""
        filter_count, group_channels = filter_shape[:2]
        return (
            window[:4] == (3, 3, 1, 1)
            and window.dilation_h == window.dilation_w <= _MAX_DILATION
            and group_channels == channel_count
            and min(channel_count, filter_count) >= LANES
        )

    def conv_forward(
        self, x: Array, filters: WeightCache, window: Window, y: Array, epilogue: Epilogue
    ) -> None:
        filter_count, channel_count = filters.weights.shape[:2]

        def transform_filters(out: Array) -> None:
            taps = self._device.get_workspace("taps", (channel_count, _TAP_COUNT, filter_count))
            weights = filters.weights.reshape(1, filter_count, -1)
            self._device.transpose(weights, taps.reshape(1, -1, filter_count))
            self._transform_filters(taps, out, is_flipped=False)

        shape = get_packed_shape(_TILE_AREA, channel_count, filter_count)
        transformed = filters.get_derived("winograd", shape, transform_filters)
        padding = window.pad_h, window.pad_w
        self._convolve_tiles(x, transformed, padding, window.dilation_h, epilogue, y)

    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        filter_count, channel_count = filters.weights.shape[:2]
        # Weights that have gradients change at the next update, so caching would only cost memory.
        shape = get_packed_shape(_TILE_AREA, filter_count, channel_count)
        transformed = self._device.get_workspace("weight_gradient", shape)
        taps = self._device.get_workspace("taps", (filter_count, _TAP_COUNT, channel_count))
        self._device.transpose(filters.weights.reshape(filter_count, channel_count, -1), taps)
        self._transform_filters(taps, transformed, is_flipped=True)
        dilation = window.dilation_h
        padding = 2 * dilation - window.pad_h, 2 * dilation - window.pad_w
        self._convolve_tiles(dy, transformed, padding, dilation, NO_EPILOGUE, dx)

    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        filter_count, channel_count = dw.shape[:2]
        dilation = window.dilation_h
        padding = window.pad_h, window.pad_w
        shape = (_TILE_AREA, channel_count, filter_count)
        sums = self._device.get_workspace("weight_gradient", shape)
        tile_count = _count_tiles(dy, dilation)
        block_count = -(-tile_count // _MAX_GRADIENT_BLOCK_TILES)
        if not block_count:
            sums.fill(0)
        for block in range(block_count):
            start = tile_count * block // block_count
            count = tile_count * (block + 1) // block_count - start
            x_matrices = self._transform_input(x, padding, dilation, start, count)
            tiles, dy_matrices = self._get_tile_workspace("output_tiles", count, filter_count)
            arguments = start, dy, dilation, tiles
            self._run_transform(kernels.transform_output_gradient, count, tiles.size, arguments)
            self._gemm.multiply_matrices(
                x_matrices.transpose(0, 2, 1), dy_matrices, sums, accumulate=block > 0
            )
        taps = self._device.get_workspace("taps", (channel_count, _TAP_COUNT, filter_count))
        self._run_transform(kernels.transform_filter_gradient, len(taps), sums.size, (sums, taps))
        self._device.transpose(
            taps.reshape(1, -1, filter_count), dw.reshape(1, filter_count, -1), accumulate
        )

    def _convolve_tiles(
        self,
        x: Array,
        transformed_filters: Array,
        padding: Shape,
        dilation: int,
        epilogue: Epilogue,
        y: Array,
    ) -> None:
        def process_block(start: int, stop: int) -> None:
            count = stop - start
            x_matrices = self._transform_input(x, padding, dilation, start, count)
            tiles, y_matrices = self._get_tile_workspace("output_tiles", count, y.shape[3])
            self._gemm.multiply_packed(x_matrices, transformed_filters, NO_EPILOGUE, y_matrices)
            arguments = start, tiles, dilation, to_kernel_epilogue(epilogue), y
            self._run_transform(kernels.transform_output, count, tiles.size, arguments)

        tile_count = _count_tiles(y, dilation)
        if tile_count >= _MIN_BLOCK_TILES * self._pool.available_thread_count:
            self._pool.run_in_blocks(tile_count, _MAX_BLOCK_TILES, process_block)
        elif tile_count:  # There are too few tiles to divide, so the threads divide each stage.
            process_block(0, tile_count)

    def _transform_input(
        self, x: Array, padding: Shape, dilation: int, first_tile: int, tile_count: int
    ) -> Array:
        """Return the transformed tiles of x as (36, tile_count, C), in a workspace."""
        tiles, matrices = self._get_tile_workspace("input_tiles", tile_count, x.shape[3])
        arguments = first_tile, x, padding, dilation, tiles
        self._run_transform(kernels.transform_input, tile_count, tiles.size, arguments)
        return matrices

    def _transform_filters(self, taps: Array, out: Array, *, is_flipped: bool) -> None:
        self._run_transform(kernels.transform_filters, len(taps), out.size, (taps, is_flipped, out))

    def _get_tile_workspace(
        self, name: str, tile_count: int, channel_count: int
    ) -> tuple[Array, Array]:
        """Return a (tile_count, 36, pitch) workspace, and its (36, tile_count, C) view."""
        # With a stride that is a multiple of the page size, all rows would map to one cache set.
        pitch = channel_count + LANES if channel_count % 128 == 0 else channel_count
        tiles = self._device.get_workspace(name, (tile_count, _TILE_AREA, pitch))
        return tiles, tiles[:, :, :channel_count].transpose(1, 0, 2)

    def _run_transform(
        self, kernel: Any, item_count: int, cost: int, arguments: tuple[Any, ...]
    ) -> None:
        """Run `kernel` in parallel, appending each thread's scratch tile to `arguments`."""

        def transform_range(start: int, stop: int) -> None:
            scratch = self._device.get_workspace("scratch_tile", (_TILE_AREA * LANES,))
            kernel(start, stop, *arguments, scratch)

        self._pool.run_parallel(transform_range, item_count, cost)


def _count_tiles(y: Array, dilation: int) -> int:
    batch_size, height, width, _ = y.shape
    tiles_per_image = kernels.count_tiles(height, dilation) * kernels.count_tiles(width, dilation)
    return int(batch_size * tiles_per_image)
