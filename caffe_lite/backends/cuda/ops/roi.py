"""RoI pooling in all its variants on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import FLOAT32, Array
from caffe_lite.backends.ops.roi import MaxAlignParams


class CudaRoiOps(CudaDevice):
    """`RoiOps` through kernels/roi_*.cu."""

    def roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        self._launch_over_bins("roi_pool", x, rois, (spatial_scale,), y, None)

    def roi_pool_backward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array, dy: Array, dx: Array
    ) -> None:
        with self._accumulate_into(dx) as sums:
            self._launch_over_bins("roi_pool", x, rois, (spatial_scale,), dy, sums)

    def roi_align_forward(
        self, x: Array, rois: Array, spatial_scale: float, sampling_ratio: int, y: Array
    ) -> None:
        self._launch_over_bins("roi_align", x, rois, (spatial_scale, sampling_ratio), y, None)

    def roi_align_backward(
        self, rois: Array, spatial_scale: float, sampling_ratio: int, dy: Array, dx: Array
    ) -> None:
        with self._accumulate_into(dx) as sums:
            self._launch_over_bins(
                "roi_align", sums, rois, (spatial_scale, sampling_ratio), dy, sums
            )

    def crop_and_resize_forward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array
    ) -> None:
        self._launch_over_bins("crop_and_resize", x, rois, (spatial_scale,), y, None)

    def crop_and_resize_backward(
        self, rois: Array, spatial_scale: float, dy: Array, dx: Array
    ) -> None:
        with self._accumulate_into(dx) as sums:
            self._launch_over_bins("crop_and_resize", sums, rois, (spatial_scale,), dy, sums)

    def crop_and_resize_backward_rois(
        self, x: Array, rois: Array, spatial_scale: float, dy: Array, drois: Array
    ) -> None:
        self.kernels.launch_blocks(
            "crop_and_resize_backward_rois",
            len(rois),
            self.kernels.choose_lane_count(x.shape[3], x, dy),
            x,
            *x.shape,
            rois,
            spatial_scale,
            *dy.shape[1:3],
            dy,
            drois,
        )

    def ps_roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        self.kernels.launch(
            "ps_roi_pool_forward", y.size, x, *x.shape, rois, spatial_scale, *y.shape[2:], y
        )

    def ps_roi_pool_backward(self, rois: Array, spatial_scale: float, dy: Array, dx: Array) -> None:
        with self._accumulate_into(dx) as sums:
            self.kernels.launch(
                "ps_roi_pool_backward",
                dx.size // dx.shape[2],
                sums,
                *dx.shape[1:],
                rois,
                len(rois),
                spatial_scale,
                *dy.shape[2:],
                dy,
            )

    def roi_max_align_forward(
        self,
        x: Array,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        y: Array,
        argmax: Array,
    ) -> None:
        settings = (spatial_scale, *params)
        self._launch_over_bins("roi_max_align_forward", x, rois, settings, y, argmax)

    def roi_max_align_backward(
        self,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        dy: Array,
        argmax: Array,
        dx: Array,
    ) -> None:
        with self._accumulate_into(dx) as sums:
            self.kernels.launch(
                "roi_max_align_backward",
                dx.size // dx.shape[2],
                sums,
                *dx.shape[1:],
                rois,
                len(rois),
                spatial_scale,
                *params,
                *dy.shape[1:3],
                dy,
                argmax,
            )

    def _launch_over_bins(
        self,
        kernel_name: str,
        x: Array,
        rois: Array,
        settings: tuple[float, ...],
        top: Array,
        second_output: Array | None,
    ) -> None:
        """Launch one thread per vector of `top`, which is y or dy.

        `second_output` is the kernel's last parameter: dx in a backward pass, or the argmax.
        """
        self.kernels.launch_vectorized(
            kernel_name,
            top.size,
            x.shape[3],
            x,
            *x.shape,
            rois,
            *settings,
            *top.shape[1:3],
            top,
            second_output,
        )

    @contextmanager
    def _accumulate_into(self, dx: Array) -> Iterator[Array]:
        """Yield float32 zeros for a kernel to add to, and then convert them into `dx`."""
        sums = dx if dx.dtype == FLOAT32 else self.get_workspace("float32_map", dx.shape)
        sums.fill(0)
        yield sums
        if sums is not dx:
            self.copy(sums, dx)
