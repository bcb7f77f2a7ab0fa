"""The layers that extract a fixed grid of features for each RoI.

Each has the bottoms features (N, C, H, W) and rois (R, 5). `spatial_scale` maps the RoIs from the
input's pixels to the feature map's cells.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.roi import MaxAlignParams
from caffe_lite.errors import LayerError
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.registry import OURS, PY_FASTER_RCNN, register

from ..common.shapes import require_feature_map
from ._base import get_roi_count, read_box_rows

_MAX_SAMPLING_RATIO = 64
_MAX_ALIGN_FIELDS = ("pad_ratio", "bi_type", "is_multi_interpolate")
"""The fields of roi_pooling_param that only makefile/frcnn's ROIAlign reads."""


class _RoIPoolingBase(Layer):
    replayable = True
    bottom_counts = (2,)
    backward_reads_bottom = True
    pooled_size: tuple[int, int]
    """The height and width of the top."""
    spatial_scale: float

    @property
    def geometry(self) -> str:
        """A description of the pooling. Caffemodels store it, so its format is fixed."""
        height, width = self.pooled_size
        return f"{self.type} to {height}x{width} at scale {self.spatial_scale:.4g}"

    def record_training_info(self, info: ModelInfo) -> None:
        info.add_geometry("RoI features", self.geometry)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        roi_count = get_roi_count(shapes[1], "the second bottom, the RoIs,")
        batch_size, channel_count, _, _ = require_feature_map(shapes[0])
        if not batch_size:
            raise LayerError("the first bottom holds no image", "bottom")
        return [(roi_count, channel_count, *self.pooled_size)]

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index == 0

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (1,)

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        rois = bottom[1].values.read_host_if_available()
        batch_size = bottom[0].values.shape[0]
        if rois is not None and not ((rois[:, 0] >= 0) & (rois[:, 0] < batch_size)).all():
            raise LayerError(
                f"a RoI is (image index, x1, y1, x2, y2), and the index must be below {batch_size}"
            )

    def _read_settings(self, field: str, size_prefix: str = "pooled") -> Any:
        """Set `pooled_size` and `spatial_scale` from the message `field`, and return it."""
        settings = getattr(self.spec, field)
        height_field = f"{size_prefix}_h"
        width_field = f"{size_prefix}_w"
        self.pooled_size = getattr(settings, height_field), getattr(settings, width_field)
        self.spatial_scale = settings.spatial_scale
        if not all(self.pooled_size):
            raise LayerError(f"{field} needs a {height_field} and a {width_field} above 0", field)
        if not 0 < self.spatial_scale < math.inf:
            raise LayerError(
                f"spatial_scale is 1 / stride and must be above 0, not {self.spatial_scale:g}",
                "spatial_scale",
            )
        return settings


@register("ROIPooling", "roi_pooling_param", origin=PY_FASTER_RCNN)
class ROIPooling(_RoIPoolingBase):
    """The maximum of each bin of a RoI that is rounded to cells (Fast R-CNN, section 2.1).

    Top: (R, C, pooled_h, pooled_w).
    """

    backward_reads_top = True

    def setup(self) -> None:
        for field, value in self._read_settings("roi_pooling_param").ListFields():
            if field.name in _MAX_ALIGN_FIELDS and value != field.default_value:
                self.report_unsupported(
                    f"only ROIAlign reads {field.name}; use that type, or remove the field",
                    field.name,
                )

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        self.ops.roi_pool_forward(x, rois, self.spatial_scale, top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        y = top[0].values.read()
        dy = top[0].gradients.read()
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        self.ops.roi_pool_backward(x, rois, self.spatial_scale, y, dy, bottom[0].gradients.write())


@register("PSROIPooling", "psroi_pooling_param", origin="R-FCN")
class PSROIPooling(_RoIPoolingBase):
    """Position-sensitive pooling (Dai et al., 2016): each bin averages a separate channel.

    C must be output_dim * group_size * group_size, and the channels are in that order.

    Top: (R, output_dim, group_size, group_size).
    """

    def setup(self) -> None:
        settings = self.spec.psroi_pooling_param
        for field in ("spatial_scale", "output_dim", "group_size"):
            if not 0 < getattr(settings, field) < math.inf:
                raise LayerError(f"psroi_pooling_param needs {field} above 0", field)
        self.output_dim: int = settings.output_dim
        self.pooled_size = settings.group_size, settings.group_size
        self.spatial_scale = settings.spatial_scale

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        [(roi_count, channel_count, _, _)] = super().reshape(shapes)
        expected_count = self.output_dim * math.prod(self.pooled_size)
        if channel_count != expected_count:
            raise LayerError(
                f"the first bottom needs output_dim x group_size x group_size = {expected_count} "
                f"channels, not {channel_count}",
                "output_dim",
            )
        return [(roi_count, self.output_dim, *self.pooled_size)]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        # Caffe orders the channels by output and then by bin. The kernels need the reverse.
        x_by_bin = self.ops.get_workspace("by_bin", x.shape, x.dtype)
        self._transpose_channels(x, self.output_dim, x_by_bin)
        self.ops.ps_roi_pool_forward(x_by_bin, rois, self.spatial_scale, top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = top[0].gradients.read()
        dx = bottom[0].gradients.write()
        dx_by_bin = self.ops.get_workspace("by_bin", dx.shape)
        self.ops.ps_roi_pool_backward(read_box_rows(bottom[1]), self.spatial_scale, dy, dx_by_bin)
        self._transpose_channels(dx_by_bin, math.prod(self.pooled_size), dx)

    def _transpose_channels(self, source: Array, group_count: int, destination: Array) -> None:
        """Transpose each NHWC pixel's channels, taken as a matrix with `group_count` rows."""
        pixel_count = math.prod(source.shape[:3])
        group_size = source.shape[3] // group_count
        self.ops.transpose(
            source.reshape(pixel_count, group_count, group_size),
            destination.reshape(pixel_count, group_size, group_count),
        )


@register("ROIAlign", "roi_align_param", "roi_pooling_param", origin=f"{OURS}, makefile/frcnn")
class ROIAlign(_RoIPoolingBase):
    """Pooling of interpolated samples, without rounding the RoI.

    With roi_align_param, a bin is the mean of its bilinear samples (He et al., 2017), as in
    Detectron and in torchvision without `aligned`. With roi_pooling_param, a bin is the maximum of
    its samples, as makefile/frcnn computes it on a GPU.

    Top: (R, C, pooled_h, pooled_w).
    """

    max_sampling: MaxAlignParams | None = None
    """The parameters of makefile/frcnn's form, or None for the mean."""

    def setup(self) -> None:
        if self.spec.HasField("roi_pooling_param"):
            self.max_sampling = self._read_max_sampling()
            return
        self.sampling_ratio: int = max(self._read_settings("roi_align_param").sampling_ratio, 0)
        if self.sampling_ratio > _MAX_SAMPLING_RATIO:
            raise LayerError(
                f"sampling_ratio must be at most {_MAX_SAMPLING_RATIO}, not "
                f"{self.sampling_ratio}; 2 is typical",
                "sampling_ratio",
            )

    @property
    def geometry(self) -> str:
        if not self.max_sampling:
            return super().geometry
        pad_ratio, tap_count, samples_per_axis = self.max_sampling
        interpolation = "bicubic" if tap_count == 4 else "bilinear"
        return (
            f"{super().geometry}, the highest of {samples_per_axis}x{samples_per_axis} "
            f"{interpolation} samples, with pad_ratio {pad_ratio:.4g}"
        )

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        y = top[0].values.write()
        scale = self.spatial_scale
        if self.max_sampling:
            argmax = self.allocate_saved("argmax", y.shape, np.uint8)
            self.ops.roi_max_align_forward(x, rois, scale, self.max_sampling, y, argmax)
        else:
            self.ops.roi_align_forward(x, rois, scale, self.sampling_ratio, y)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        rois = read_box_rows(bottom[1])
        dy = top[0].gradients.read()
        dx = bottom[0].gradients.write()
        scale = self.spatial_scale
        if self.max_sampling:
            argmax = self.read_saved("argmax", dy.shape)
            self.ops.roi_max_align_backward(rois, scale, self.max_sampling, dy, argmax, dx)
        else:
            self.ops.roi_align_backward(rois, scale, self.sampling_ratio, dy, dx)

    def _read_max_sampling(self) -> MaxAlignParams:
        if self.spec.HasField("roi_align_param"):
            raise LayerError(
                "specify roi_align_param for the mean of the samples, or roi_pooling_param for "
                "makefile/frcnn's maximum, not both",
                "roi_pooling_param",
            )
        settings = self._read_settings("roi_pooling_param")
        if settings.bi_type > 1:
            self.report_unsupported("bi_type must be 0 (bilinear) or 1 (bicubic)", "bi_type")
        if not math.isfinite(settings.pad_ratio):
            self.report_unsupported("pad_ratio must be finite", "pad_ratio")
        return MaxAlignParams(
            pad_ratio=settings.pad_ratio,
            tap_count=4 if settings.bi_type else 2,
            samples_per_axis=2 if settings.is_multi_interpolate else 1,
        )


@register("CropAndResize", "crop_and_resize_param", origin=OURS)
class CropAndResize(_RoIPoolingBase):
    """TensorFlow's crop_and_resize: bilinear samples from corner to corner of each RoI.

    Both the features and the RoIs' corners receive gradients.

    Top: (R, C, crop_h, crop_w).
    """

    float32_bottoms = (1,)

    def setup(self) -> None:
        self._read_settings("crop_and_resize_param", size_prefix="crop")

    def is_differentiable(self, bottom_index: int) -> bool:
        return True

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        self.ops.crop_and_resize_forward(x, rois, self.spatial_scale, top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        x = bottom[0].values.read()
        rois = read_box_rows(bottom[1])
        dy = top[0].gradients.read()
        if propagate_down[0]:
            dx = bottom[0].gradients.write()
            self.ops.crop_and_resize_backward(rois, self.spatial_scale, dy, dx)
        if propagate_down[1]:
            roi_gradients = bottom[1].gradients.write().reshape(rois.shape)
            self.ops.crop_and_resize_backward_rois(x, rois, self.spatial_scale, dy, roi_gradients)
