"""Pooling of features within regions of interest."""

from abc import abstractmethod
from typing import NamedTuple

from caffe_lite.backends.device import Array, Device


class MaxAlignParams(NamedTuple):
    """The sampling of the ROIAlign layer in makefile/frcnn.

    The RoI is extended by `pad_ratio` times its size in each direction. Measured in cells, it then
    starts at 0 or later, ends at round(map size / spatial_scale) - 1 or earlier, and includes its
    end. Samples and their cells are clamped to the map. A bilinear sample on the last row or column
    is 0.
    """

    pad_ratio: float
    tap_count: int
    """The cells per sample along one axis: 2 for bilinear, or 4 for Keys' cubic with a = -1."""
    samples_per_axis: int
    """The number of evenly spaced samples along each axis of a bin."""


class RoiOps(Device):
    """Operations that resample each RoI of a feature map to a fixed grid of OH by OW bins.

    x and dx are (N, H, W, C) activations, and y and dy are (R, OH, OW, C) activations. `rois` is
    (R, 5) float32: an image index and a box in pixels, which `spatial_scale` converts to cells.
    A RoI whose image index is out of range produces zeros.
    """

    @abstractmethod
    def roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        """Write each bin's maximum in x (N, H, W, C) to y (R, OH, OW, C), or 0 if it is empty."""

    @abstractmethod
    def roi_pool_backward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array, dy: Array, dx: Array
    ) -> None:
        """Route dy (R, OH, OW, C) to each bin's first maximum, in row-major order, in dx."""

    @abstractmethod
    def ps_roi_pool_forward(self, x: Array, rois: Array, spatial_scale: float, y: Array) -> None:
        """Average each bin's own D channels of x (N, H, W, P * P * D) into y (R, P, P, D).

        The channels of x are ordered as (bin row, bin column, D).
        """

    @abstractmethod
    def ps_roi_pool_backward(self, rois: Array, spatial_scale: float, dy: Array, dx: Array) -> None:
        """Compute dx (N, H, W, P * P * D) from dy (R, P, P, D)."""

    @abstractmethod
    def roi_align_forward(
        self, x: Array, rois: Array, spatial_scale: float, sampling_ratio: int, y: Array
    ) -> None:
        """Write the mean of each bin's bilinear samples of x (N, H, W, C) to y (R, OH, OW, C).

        A bin has `sampling_ratio` samples along each axis, or one per cell if that is 0.
        """

    @abstractmethod
    def roi_align_backward(
        self, rois: Array, spatial_scale: float, sampling_ratio: int, dy: Array, dx: Array
    ) -> None:
        """Compute dx (N, H, W, C) from dy (R, OH, OW, C)."""

    @abstractmethod
    def roi_max_align_forward(
        self,
        x: Array,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        y: Array,
        argmax: Array,
    ) -> None:
        """Write the largest of each bin's samples of x (N, H, W, C) to y (R, OH, OW, C).

        `argmax` is (R, OH, OW, C) uint8, and receives the index of the first such sample.
        """

    @abstractmethod
    def roi_max_align_backward(
        self,
        rois: Array,
        spatial_scale: float,
        params: MaxAlignParams,
        dy: Array,
        argmax: Array,
        dx: Array,
    ) -> None:
        """Compute dx (N, H, W, C) from dy (R, OH, OW, C) and the forward pass's `argmax`."""

    @abstractmethod
    def crop_and_resize_forward(
        self, x: Array, rois: Array, spatial_scale: float, y: Array
    ) -> None:
        """Write bilinear samples of x (N, H, W, C) to y (R, OH, OW, C), or 0 outside the map.

        The samples are evenly spaced from one corner of the RoI to the opposite one.
        """

    @abstractmethod
    def crop_and_resize_backward(
        self, rois: Array, spatial_scale: float, dy: Array, dx: Array
    ) -> None:
        """Compute dx (N, H, W, C) from dy (R, OH, OW, C)."""

    @abstractmethod
    def crop_and_resize_backward_rois(
        self, x: Array, rois: Array, spatial_scale: float, dy: Array, drois: Array
    ) -> None:
        """Compute the (R, 5) float32 gradient of `rois` from x (N, H, W, C) and dy (R, OH, OW, C).

        A sample exactly on a cell uses the forward difference, or the backward one in the last.
        """
