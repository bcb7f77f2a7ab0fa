"""Pooling over windows and over RoIs on the CPU."""

from typing import Any

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice, count_rows
from caffe_lite.backends.cpu.kernels import (
    crop_and_resize,
    pooling,
    ps_roi_pooling,
    roi_align,
    roi_max_align,
)
from caffe_lite.backends.cpu.kernels.simd import LANES
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.pooling import PoolingOps
from caffe_lite.backends.ops.roi import MaxAlignParams, RoiOps

_MIN_PARALLEL_CHANNELS = 16 * LANES
"""With fewer channels, false sharing makes several threads slower than one."""


class CpuPoolingOps(CpuDevice, PoolingOps, RoiOps):
    """Pooling as kernels. A backward kernel gives each thread its own part of dx to add to."""

    def pool_forward(self, x: Array, window: Window, is_average: bool, y: Array) -> None:
        arguments = x, tuple(window), is_average, y
        self.run_parallel(pooling.pool_forward, count_rows(y), x.size, *arguments)

    def pool_backward(
        self, x: Array, window: Window, is_average: bool, y: Array, dy: Array, dx: Array
    ) -> None:
        self._run_over_channels(pooling.pool_backward, (x, tuple(window), is_average, y), dy, dx)

    def roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        arguments = x, rois, np.float32(spatial_scale), y
        self.run_parallel(pooling.roi_pool_forward, count_rows(y), 4 * y.size, *arguments)

    def roi_pool_backward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array, dy: Array, dx: Array
    ) -> None:
        forward_arguments = x, rois, np.float32(spatial_scale), y
        self._run_over_channels(pooling.roi_pool_backward, forward_arguments, dy, dx)

    def _run_over_channels(
        self, kernel: Any, forward_arguments: tuple[Any, ...], dy: Array, dx: Array
    ) -> None:
        self.clear(dx)
        channel_count = dx.shape[3]
        cost = dx.size + dy.size if channel_count >= _MIN_PARALLEL_CHANNELS else 0
        scratch = self.empty((channel_count,))
        item_count = -(-channel_count // LANES)
        self.run_parallel(kernel, item_count, cost, *forward_arguments, dy, dx, scratch)

    def ps_roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        self._run_ps_roi_pool(x, rois, spatial_scale, y, is_backward=False)

    def ps_roi_pool_backward(self, rois: Array, spatial_scale: float, dy: Array, dx: Array) -> None:
        self.clear(dx)
        self._run_ps_roi_pool(dx, rois, spatial_scale, dy, is_backward=True)

    def _run_ps_roi_pool(
        self, x: Array, rois: Array, spatial_scale: float, y: Array, *, is_backward: bool
    ) -> None:
        arguments = x, rois, np.float32(spatial_scale), y, is_backward
        self.run_parallel(ps_roi_pooling.pool_bins, y.shape[1] ** 2, 4 * y.size, *arguments)

    def roi_align_forward(
        self, x: Array, rois: Array, spatial_scale: float, sampling_ratio: int, y: Array
    ) -> None:
        arguments = x, rois, np.float32(spatial_scale), sampling_ratio, y
        self.run_parallel(roi_align.forward, count_rows(y), 4 * y.size, *arguments)

    def roi_align_backward(
        self, rois: Array, spatial_scale: float, sampling_ratio: int, dy: Array, dx: Array
    ) -> None:
        self.clear(dx)
        arguments = dx, rois, np.float32(spatial_scale), sampling_ratio, dy
        self.run_parallel(roi_align.backward, dx.shape[1], 4 * dy.size, *arguments)

    def roi_max_align_forward(
        self,
        x: Array,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        y: Array,
        argmax: Array,
    ) -> None:
        scratch = self.get_workspace("samples", (count_rows(y), x.shape[3]))
        arguments = x, rois, np.float32(spatial_scale), tuple(params), y, argmax, scratch
        self.run_parallel(roi_max_align.forward, count_rows(y), 8 * y.size, *arguments)

    def roi_max_align_backward(
        self,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        dy: Array,
        argmax: Array,
        dx: Array,
    ) -> None:
        self.clear(dx)
        arguments = dx, rois, np.float32(spatial_scale), tuple(params), dy, argmax
        self.run_parallel(roi_max_align.backward, dx.shape[1], 8 * dy.size, *arguments)

    def crop_and_resize_forward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array
    ) -> None:
        arguments = x, rois, np.float32(spatial_scale), y
        self.run_parallel(crop_and_resize.forward, count_rows(y), y.size, *arguments)

    def crop_and_resize_backward(
        self, rois: Array, spatial_scale: float, dy: Array, dx: Array
    ) -> None:
        self.clear(dx)
        arguments = dx, rois, np.float32(spatial_scale), dy
        self.run_parallel(crop_and_resize.backward, dx.shape[1], dy.size, *arguments)

    def crop_and_resize_backward_rois(
        self, x: Array, rois: Array, spatial_scale: float, dy: Array, drois: Array
    ) -> None:
        arguments = x, rois, np.float32(spatial_scale), dy, drois
        self.run_parallel(crop_and_resize.backward_rois, len(rois), dy.size, *arguments)
