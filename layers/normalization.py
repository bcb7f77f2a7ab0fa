"""The normalization layers: LRN, BatchNorm and MVN. Each top has the shape of its bottom."""

import math
from collections.abc import Collection
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.backends.ops.normalization import LrnParams
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import TEST, FillerParameter, get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import FusionRole, Layer, Param
from caffe_lite.runtime.registry import register
from caffe_lite.runtime.tensor import Tensor

from .common.broadcasting import BroadcastingLayer
from .common.rows import read_as_matrix
from .common.shapes import MAX_WINDOW_SIZE, require_feature_map


@register("LRN", "lrn_param")
class LRN(Layer):
    """Local response normalization: y = x / (k + alpha * mean(x ** 2)) ** beta.

    The mean is over `local_size` adjacent channels or, with WITHIN_CHANNEL, over a square of
    pixels of that size. As in Caffe, k is then 1.

    Bottom: (N, C, H, W).
    """

    replayable = True
    backward_reads_bottom = True

    def setup(self) -> None:
        settings = self.spec.lrn_param
        size = settings.local_size
        if size % 2 == 0 or size > MAX_WINDOW_SIZE:
            raise LayerError(
                f"local_size must be odd and at most {MAX_WINDOW_SIZE}, not {size}", "local_size"
            )
        is_spatial = get_enum_name(settings, "norm_region") == "WITHIN_CHANNEL"
        self._region_size = size**2 if is_spatial else size
        self.lrn_params = LrnParams(
            pixel_radius=size // 2 if is_spatial else 0,
            channel_radius=0 if is_spatial else size // 2,
            k=1.0 if is_spatial else settings.k,
            alpha=settings.alpha / self._region_size,
            beta=settings.beta,
        )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [require_feature_map(shapes[0])]

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def get_window(self, shapes: list[Shape]) -> Window:
        size = 2 * self.lrn_params.pixel_radius + 1
        return Window(size, size)

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return 2 * self._region_size * math.prod(shapes[0])

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        base = self.allocate_saved("base", x.shape)
        self.ops.lrn_forward(x, self.lrn_params, base, top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        x = bottom[0].values.read()
        dy = top[0].gradients.read()
        dx = bottom[0].gradients.write()
        self.ops.lrn_backward(x, self.lrn_params, self.read_saved("base", x.shape), dy, dx)


@register("BatchNorm", "batch_norm_param")
class BatchNorm(BroadcastingLayer):
    """Batch normalization (Ioffe and Szegedy, 2015): y = (x - mean) / sqrt(variance + eps).

    With `use_global_stats`, the default in phase TEST, the statistics are the stored ones.
    Otherwise they are the batch's, and update the stored ones. A separate Scale layer supplies
    gamma and beta.

    Bottom: (N, C, ...).
    Params: the decayed sums of the means (C,) and of the variances (C,), and the total weight (1,)
        by which those sums are divided. The solver does not update them.
    """

    def setup(self) -> None:
        settings = self.spec.batch_norm_param
        self.settings = settings
        if settings.HasField("use_global_stats"):
            self.use_global_stats: bool = settings.use_global_stats
        else:
            self.use_global_stats = self.phase == TEST
        if self.use_global_stats:
            self.fusion_role = FusionRole.FROZEN_BATCH_NORM
            self.fusible_roles = (FusionRole.PER_CHANNEL_SCALE, FusionRole.RELU)
        else:
            self.running_decay = settings.moving_average_fraction
            self.backward_reads_top = True

    def get_axes(self, shape: Shape) -> range:
        return range(1, min(len(shape), 2))

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        channel_shape = shapes[0][1:2] or (1,)
        return [Param(shape, FillerParameter()) for shape in (channel_shape, channel_shape, (1,))]

    def is_learnable(self, param_index: int) -> bool:
        return False

    def needs_param_gradient(self, param_index: int) -> bool:
        return False

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.use_global_stats else ()

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return self.use_global_stats and self._is_per_channel(shapes[0])

    def compute_scale_and_shift(
        self, x: Tensor, fused_layers: dict[FusionRole, Any]
    ) -> tuple[Array, Array]:
        """Return the (C,) scale and shift that normalize `x` and apply a fused Scale layer."""
        if self.use_global_stats or not self._count_samples(x):
            mean, variance = self._read_global_statistics()
        else:
            mean, variance = self._update_statistics(x)
        scale = self.allocate_saved("inverse_std", self.blobs[0].shape)
        scale[...] = 1 / self.ops.xp.sqrt(variance + self.settings.eps)
        shift = -mean.reshape(scale.shape) * scale
        if scale_layer := fused_layers.get(FusionRole.PER_CHANNEL_SCALE):
            gamma = scale_layer.blobs[0].values.read()
            scale = scale * gamma
            shift = shift * gamma
            if scale_layer.settings.bias_term:
                shift = shift + scale_layer.blobs[1].values.read()
        return scale, shift

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values
        scale, shift = self.compute_scale_and_shift(x, self.fused_layers)
        self._apply_affine(x, Epilogue(scale, shift, self.fused_activation), top[0].values)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = top[0].gradients
        inverse_std = self.read_saved("inverse_std", self.blobs[0].shape)
        if self.use_global_stats or not self._count_samples(dy):
            self._apply_affine(dy, Epilogue(inverse_std), bottom[0].gradients)
            return
        y = top[0].values.read()
        mean_dy = self._broadcast_operand(self._average_per_channel(dy.read(), dy), dy)
        mean_dy_y = self._broadcast_operand(self._average_per_channel(dy.read() * y, dy), dy)
        dx = (dy.read() - mean_dy - y * mean_dy_y) * self._broadcast_operand(inverse_std, dy)
        bottom[0].gradients.write()[...] = dx

    def _count_samples(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape) // self.blobs[0].count

    def _average_per_channel(self, array: Array, tensor: Tensor) -> Array:
        return self._sum_to_operand(array, tensor) / self._count_samples(tensor)

    def _read_global_statistics(self) -> tuple[Array, Array]:
        xp = self.ops.xp
        mean_sum, variance_sum, weight = (blob.values.read() for blob in self.blobs)
        # As in Caffe, a total weight of 0 gives statistics of 0.
        weight = xp.where(weight == 0, xp.full_like(weight, math.inf), weight)
        return mean_sum / weight, variance_sum / weight

    def _update_statistics(self, x: Tensor) -> tuple[Array, Array]:
        """Add the batch's mean and variance to the stored sums, and return them."""
        sample_count = self._count_samples(x)
        mean = self._average_per_channel(x.read(), x)
        centered = x.read() - self._broadcast_operand(mean, x)
        variance = self._average_per_channel(self.ops.xp.square(centered), x)
        unbiased_variance = variance * (sample_count / max(sample_count - 1, 1))
        for blob, increment in zip(self.blobs, (mean, unbiased_variance, 1.0)):
            running_sum = blob.values.modify()
            running_sum *= self.settings.moving_average_fraction
            running_sum += increment
        return mean, variance


@register("MVN", "mvn_param")
class MVN(Layer):
    """Mean-variance normalization: y = (x - mean) / (std + eps).

    The statistics are those of each channel of each image or, with `across_channels`, of each
    image. Without `normalize_variance`, only the mean is subtracted.

    Bottom: (N, C, ...).
    """

    replayable = True
    works_in_place = True

    def setup(self) -> None:
        self.settings = self.spec.mvn_param
        self.backward_reads_top = self.settings.normalize_variance
        self.first_axis = 1 if self.settings.across_channels else 2
        """The statistics are computed over the axes from this one on."""

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return (5 if self.settings.normalize_variance else 2) * math.prod(shapes[0])

    def get_window(self, shapes: list[Shape]) -> Window:
        height, width = (*shapes[0][2:], 1, 1)[:2]
        return Window(height, width)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = read_as_matrix(bottom[0].values, self.first_axis)
        y = x - _average_rows(x)
        if self.settings.normalize_variance:
            std = self.allocate_saved("std", (len(x), 1))
            std[...] = self.ops.xp.sqrt(_average_rows(y * y)) + self.settings.eps
            y /= std
        top[0].values.copy_from_nchw(y)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = read_as_matrix(top[0].gradients, self.first_axis)
        dx = dy - _average_rows(dy)
        if self.settings.normalize_variance:
            y = read_as_matrix(top[0].values, self.first_axis)
            dx = (dx - y * _average_rows(dy * y)) / self.read_saved("std", (len(y), 1))
        bottom[0].gradients.copy_from_nchw(dx)


def _average_rows(matrix: Array) -> Array:
    return matrix.sum(1, keepdims=True) / matrix.shape[1]
