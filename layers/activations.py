"""Activation functions and Dropout. Each has one bottom of any shape, and a top of that shape."""

from collections.abc import Collection
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import TRAIN, FillerParameter
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import FusionRole, Param, normalize_axis
from caffe_lite.runtime.registry import register
from caffe_lite.runtime.tensor import Tensor

from .common.broadcasting import BroadcastingLayer
from .common.shapes import collapse_around_axis, to_device_axis
from .common.unary import ElementwiseFunction, UnaryLayer


@register("ReLU", "relu_param")
class ReLU(UnaryLayer):
    """The rectifier: y = x if x > 0, else negative_slope * x."""

    def setup(self) -> None:
        self.negative_slope: float = self.spec.relu_param.negative_slope
        if self.negative_slope == 0:
            self.fusion_role = FusionRole.RELU
        # The top is positive exactly where the bottom is, unless the slope is negative.
        self.backward_reads_bottom = self.negative_slope < 0
        self.backward_reads_top = not self.backward_reads_bottom

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        self.ops.apply_relu_mask(x, x, top[0].values.write(), self.negative_slope)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        mask_source = (top[0] if self.backward_reads_top else bottom[0]).values.read()
        dy = top[0].gradients.read()
        self.ops.apply_relu_mask(mask_source, dy, bottom[0].gradients.write(), self.negative_slope)


@register("PReLU", "prelu_param")
class PReLU(BroadcastingLayer):
    """A ReLU with learned negative slopes (He et al., 2015).

    Bottom: (N, C, ...).
    Params: slopes (C,), or a scalar with `channel_shared`. The default filler is 0.25.
    """

    backward_reads_bottom = True

    def get_axes(self, shape: Shape) -> range:
        if len(shape) < 2:
            raise LayerError(f"the bottom must have at least 2 axes, not {len(shape)}")
        return range(0) if self.spec.prelu_param.channel_shared else range(1, 2)

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        settings = self.spec.prelu_param
        filler = settings.filler if settings.HasField("filler") else FillerParameter(value=0.25)
        shape = tuple(shapes[0][axis] for axis in self.get_axes(shapes[0]))
        return [Param(shape, filler, "filler")]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        self._apply_slopes(bottom[0].values.read(), bottom[0].values, top[0].values)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        x = bottom[0].values.read()
        dy = top[0].gradients
        if self.needs_param_gradient(0):
            slope_gradient = self._sum_to_operand(dy.read() * self.ops.xp.minimum(x, 0), dy)
            self._accumulate_param_gradient(0, slope_gradient)
        if propagate_down[0]:
            self._apply_slopes(x, dy, bottom[0].gradients)

    def _apply_slopes(self, x: Array, source: Tensor, destination: Tensor) -> None:
        """Copy `source`, multiplied by the slopes wherever `x` is not positive."""
        values = source.read()
        slopes = self.blobs[0].values.read()
        if source.channels_last and slopes.ndim:
            self.ops.apply_prelu(x, values, slopes, destination.write())
        else:
            scaled = values * self._broadcast_operand(slopes, destination)
            destination.write()[...] = self.ops.xp.where(x > 0, values, scaled)


@register("ELU", "elu_param")
class ELU(ElementwiseFunction):
    """The exponential linear unit: y = x if x > 0, else alpha * (exp(x) - 1)."""

    def setup(self) -> None:
        self.alpha: float = self.spec.elu_param.alpha

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.add(xp.maximum(x, 0), self.alpha * xp.expm1(xp.minimum(x, 0)), out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return xp.where(x > 0, 1, self.alpha * xp.exp(x))


@register("Sigmoid", "sigmoid_param")
class Sigmoid(ElementwiseFunction):
    """The logistic function: y = 1 / (1 + exp(-x))."""

    backward_reads_bottom = False
    backward_reads_top = True

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.divide(1, 1 + xp.exp(-x), out=y)  # If exp overflows, the result is correctly 0.

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return y * (1 - y)


@register("TanH", "tanh_param")
class TanH(ElementwiseFunction):
    """The hyperbolic tangent: y = tanh(x)."""

    backward_reads_bottom = False
    backward_reads_top = True

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.tanh(x, out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return 1 - y * y


@register("BNLL")
class BNLL(ElementwiseFunction):
    """The binomial normal log likelihood, or softplus: y = log(1 + exp(x))."""

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.add(xp.maximum(x, 0), xp.log1p(xp.exp(-xp.abs(x))), out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return 1 / (1 + xp.exp(-x))


@register("Softmax", "softmax_param")
class Softmax(UnaryLayer):
    """The softmax along `axis`: y = exp(x) / sum(exp(x))."""

    backward_reads_top = True

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._get_axis(shapes[0])  # This raises if the axis is out of range.
        return shapes

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self._get_axis(shapes[0]) else ()

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = bottom[0].values.read()
        shape = self._collapse_shape(x.shape, bottom[0].values.shape)
        self.ops.softmax_forward(x.reshape(shape), top[0].values.write().reshape(shape))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        y = top[0].values.read()
        dy = top[0].gradients.read()
        dx = bottom[0].gradients.write()
        shape = self._collapse_shape(y.shape, top[0].values.shape)
        self.ops.softmax_backward(y.reshape(shape), dy.reshape(shape), dx.reshape(shape))

    def _get_axis(self, shape: Shape) -> int:
        return normalize_axis(self.spec.softmax_param.axis, shape)

    def _collapse_shape(self, device_shape: Shape, blob_shape: Shape) -> Shape:
        """Return `device_shape` as (outer, classes, inner)."""
        device_axis = to_device_axis(self._get_axis(blob_shape), blob_shape)
        return collapse_around_axis(device_shape, device_axis)


@register("Dropout", "dropout_param")
class Dropout(UnaryLayer):
    """Dropout (Srivastava et al., 2014), which zeroes elements at random in phase TRAIN.

    With `scale_train`, the default, training divides the other elements by 1 - dropout_ratio.
    Without it, testing multiplies by that. No mask is stored: backward regenerates it from the key.
    """

    def setup(self) -> None:
        settings = self.spec.dropout_param
        ratio = settings.dropout_ratio
        if not 0 <= ratio < 1:
            raise LayerError(
                f"dropout_ratio must be at least 0 and below 1, not {ratio:g}", "dropout_ratio"
            )
        if self.phase == TRAIN:
            self.ratio = ratio
            self.scale = 1 / (1 - ratio) if settings.scale_train else 1.0
        else:
            self.ratio = 0.0
            self.scale = 1.0 if settings.scale_train else 1 - ratio
        self.uses_rng = self.ratio > 0

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        self._apply_mask(bottom[0].values, top[0].values)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        self._apply_mask(top[0].gradients, bottom[0].gradients)

    def _apply_mask(self, source: Tensor, destination: Tensor) -> None:
        if source is destination and self.ratio == 0 and self.scale == 1:
            return
        self.ops.apply_dropout(
            source.read(), destination.write(), self.rng_key.read(), self.ratio, self.scale
        )
