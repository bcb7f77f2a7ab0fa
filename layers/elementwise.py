"""Elementwise arithmetic: Eltwise, AbsVal, Threshold, Power, Exp and Log.

The top has the shape of the bottoms. Activation functions are in activations.py.
"""

import math
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import ONE_OR_MORE, FusionRole, Layer
from caffe_lite.runtime.registry import register

from .common.shapes import describe_size_mismatch
from .common.unary import ElementwiseFunction


@register("Eltwise", "eltwise_param")
class Eltwise(Layer):
    """The weighted sum (SUM), product (PROD) or maximum (MAX) of two or more bottoms."""

    replayable = True
    bottom_counts = ONE_OR_MORE[1:]

    def setup(self) -> None:
        settings = self.spec.eltwise_param
        bottom_count = len(self.spec.bottom)
        self.operation = get_enum_name(settings, "operation")
        self.coefficients = list(settings.coeff) or [1.0] * bottom_count
        if len(self.coefficients) != bottom_count:
            raise LayerError(
                f"specify coeff once for each of the {bottom_count} bottoms, or not at all", "coeff"
            )
        if settings.coeff and self.operation == "PROD":
            raise LayerError("operation PROD takes no coeff", "coeff")
        self.backward_reads_bottom = self.operation != "SUM"
        self._is_unweighted_sum = self.operation == "SUM" and set(self.coefficients) == {1}
        if self._is_unweighted_sum and bottom_count == 2:
            self.fusible_roles = (FusionRole.RELU,)

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return self._is_unweighted_sum

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        if len(set(shapes)) > 1:
            advice = describe_size_mismatch(shapes)
            raise LayerError(f"the bottoms must all have the same shape{advice}", "bottom")
        return shapes[:1]

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return (len(shapes) - 1) * math.prod(shapes[0])

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        xp = self.ops.xp
        y = top[0].values.write()
        inputs = [blob.values.read() for blob in bottom]
        if self.fused_layers:
            self.ops.add(inputs[0], inputs[1], y, Epilogue(activation=self.fused_activation))
            return
        if self.operation == "SUM":
            inputs = [
                x if coefficient == 1 else x * coefficient
                for x, coefficient in zip(inputs, self.coefficients)
            ]
        combine = {"SUM": self.ops.add, "PROD": xp.multiply, "MAX": xp.maximum}[self.operation]
        combine(inputs[0], inputs[1], out=y)
        for x in inputs[2:]:
            combine(y, x, out=y)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = top[0].gradients.read()
        for index, blob in enumerate(bottom):
            if not propagate_down[index]:
                continue
            if self._is_unweighted_sum:
                self.ops.copy(dy, blob.gradients.write())
            else:
                derivative = self._compute_derivative(index, bottom)
                self.ops.xp.multiply(dy, derivative, out=blob.gradients.write())

    def _compute_derivative(self, index: int, bottom: list[Blob]) -> Array:
        """Return the derivative of the top with respect to bottom `index`."""
        if self.operation == "SUM":
            return self.coefficients[index]
        x = bottom[index].values.read()
        derivative = None
        for other_index, blob in enumerate(bottom):
            if other_index == index:
                continue
            factor = blob.values.read()
            if self.operation == "MAX":
                # In Caffe, bottom 1 wins a tie with bottom 0. Otherwise the earlier bottom wins.
                wins_ties = index == 1 if {index, other_index} == {0, 1} else index < other_index
                factor = x >= factor if wins_ties else x > factor
            derivative = factor if derivative is None else derivative * factor
        return derivative


@register("AbsVal")
class AbsVal(ElementwiseFunction):
    """The absolute value: y = |x|."""

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.abs(x, out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return xp.sign(x)


@register("Threshold", "threshold_param")
class Threshold(ElementwiseFunction):
    """The step function: y = 1 if x > threshold, else 0. It has no gradient."""

    def setup(self) -> None:
        self.threshold: float = self.spec.threshold_param.threshold

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        y[...] = x > self.threshold


@register("Power", "power_param")
class Power(ElementwiseFunction):
    """The power function: y = (shift + scale * x) ** power."""

    def setup(self) -> None:
        settings = self.spec.power_param
        self.power: float = settings.power
        self.scale: float = settings.scale
        self.shift: float = settings.shift
        self.backward_reads_bottom = self.power not in (0, 1) and self.scale != 0
        self.is_finite = self.power >= 0 and self.power.is_integer()

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.multiply(x, self.scale, out=y)
        if self.shift:
            y += self.shift
        if self.power != 1:
            xp.power(y, self.power, out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        factor = self.power * self.scale
        if not self.backward_reads_bottom:
            return factor
        return factor * xp.power(self.shift + self.scale * x, self.power - 1)


class _FunctionWithBase(ElementwiseFunction):
    """Exp or Log, whose `base` of -1 stands for e."""

    is_finite = False

    def _read_settings(self, settings: Any) -> None:
        if settings.base != -1 and not 0 < settings.base < math.inf:
            raise LayerError(f"base must be above 0, or -1 for e, not {settings.base:g}", "base")
        self.log_base = 1.0 if settings.base == -1 else math.log(settings.base)
        self.scale: float = settings.scale
        self.shift: float = settings.shift


@register("Exp", "exp_param")
class Exp(_FunctionWithBase):
    """The exponential function: y = base ** (shift + scale * x)."""

    backward_reads_bottom = False
    backward_reads_top = True

    def setup(self) -> None:
        self._read_settings(self.spec.exp_param)

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.exp(self.log_base * self.shift + self.log_base * self.scale * x, out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return self.log_base * self.scale * y


@register("Log", "log_param")
class Log(_FunctionWithBase):
    """The logarithm: y = log(shift + scale * x) / log(base)."""

    def setup(self) -> None:
        self._read_settings(self.spec.log_param)
        if not self.log_base:
            raise LayerError("the logarithm to base 1 is undefined", "base")

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        xp.divide(xp.log(self.shift + self.scale * x), self.log_base, out=y)

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        return self.scale / self.log_base / (self.shift + self.scale * x)
