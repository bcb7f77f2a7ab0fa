"""Scale and Bias, which multiply by or add an operand that is broadcast along some axes."""

import math
from collections.abc import Collection
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import FillerParameter
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import FusionRole, Param, normalize_axis
from caffe_lite.runtime.registry import register
from caffe_lite.runtime.tensor import Tensor

from .common.broadcasting import BroadcastingLayer


class _OperandLayer(BroadcastingLayer):
    """A layer whose operand is its second bottom if it has one, and otherwise its first param."""

    bottom_counts = (1, 2)
    fusible_roles = (FusionRole.RELU,)

    def get_axes(self, shape: Shape) -> range:
        if self._axis_count == 0:
            return range(0)
        start = normalize_axis(self.settings.axis, shape)
        return range(start, len(shape) if self._axis_count == -1 else start + self._axis_count)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._infer_operand_shape(shapes)
        return shapes[:1]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return () if 0 in self.get_axes(shapes[0]) else (0,)

    def _read_settings(self, settings: Any) -> None:
        self.settings = settings
        self._operand_is_param = len(self.spec.bottom) == 1
        self._axis_count: int = settings.num_axes
        """With a second bottom, `_infer_operand_shape` sets this to that bottom's rank."""

    def _infer_operand_shape(self, shapes: list[Shape]) -> Shape:
        if not self._operand_is_param:
            self._axis_count = len(shapes[1])
        axes = self.get_axes(shapes[0])
        if self._axis_count < -1 or axes.stop > len(shapes[0]):
            source = "num_axes" if self._operand_is_param else "the second bottom"
            raise LayerError(
                f"{source} specifies {self._axis_count} axes, which do not fit in shape "
                f"{shapes[0]} from axis {axes.start} on",
                "num_axes",
            )
        shape = shapes[0][axes.start : axes.stop]
        if not self._operand_is_param and shapes[1] != shape:
            raise LayerError(f"the second bottom must have shape {shape}", "bottom")
        return shape

    def _read_operand(self, bottom: list[Blob]) -> Array:
        return (self.blobs[0] if self._operand_is_param else bottom[1]).values.read_nchw()

    def _needs_operand_gradient(self, propagate_down: list[bool]) -> bool:
        return self.needs_param_gradient(0) if self._operand_is_param else propagate_down[1]

    def _store_operand_gradient(self, gradient: Array, bottom: list[Blob]) -> None:
        if self._operand_is_param:
            self._accumulate_param_gradient(0, gradient)
        else:
            with bottom[1].gradients.write_nchw() as destination:
                destination[...] = gradient


@register("Scale", "scale_param")
class Scale(_OperandLayer):
    """A broadcast multiplication: y = x * scale + bias.

    Bottoms: x, and optionally the scale, whose shape matches that of x from `axis` on.
    Top: the shape of x.
    Params: the scale unless it is a bottom, spanning `num_axes` axes from `axis` and by default
        filled with 1; then, with `bias_term`, a bias of the scale's shape.
    """

    def setup(self) -> None:
        self._read_settings(self.spec.scale_param)
        self.backward_reads_bottom = not self._operand_is_param or self.needs_param_gradient(0)
        if self._operand_is_param and self.settings.axis == 1 and self.settings.num_axes == 1:
            self.fusion_role = FusionRole.PER_CHANNEL_SCALE

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        settings = self.settings
        shape = self._infer_operand_shape(shapes)
        params = []
        if self._operand_is_param:
            filler = settings.filler if settings.HasField("filler") else FillerParameter(value=1)
            params.append(Param(shape, filler, "filler"))
        if settings.bias_term:
            params.append(Param(shape, settings.bias_filler, "bias_filler"))
        return params

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        param_count = 2 if self.settings.bias_term else 1
        is_frozen = not any(self.needs_param_gradient(index) for index in range(param_count))
        return self._operand_is_param and is_frozen and self._is_per_channel(shapes[0])

    def compute_scale_and_shift(
        self, x: Tensor, fused_layers: dict[FusionRole, Any]
    ) -> tuple[Array, Array]:
        """Return the (C,) scale and shift for a convolution that this layer is fused into."""
        scale = self.blobs[0].values.read()
        if self.settings.bias_term:
            return scale, self.blobs[1].values.read()
        return scale, self.ops.xp.full_like(scale, 0)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        bias = self.blobs[-1].values.read() if self.settings.bias_term else None
        epilogue = Epilogue(self._read_operand(bottom), bias, self.fused_activation)
        self._apply_affine(bottom[0].values, epilogue, top[0].values)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = top[0].gradients
        bias_index = len(self.blobs) - 1
        if self.settings.bias_term and self.needs_param_gradient(bias_index):
            self._accumulate_param_gradient(bias_index, self._sum_to_operand(dy.read(), dy))
        if self._needs_operand_gradient(propagate_down):
            scale_gradient = self._sum_to_operand(dy.read() * bottom[0].values.read(), dy)
            self._store_operand_gradient(scale_gradient, bottom)
        if propagate_down[0]:
            self._apply_affine(dy, Epilogue(self._read_operand(bottom)), bottom[0].gradients)


@register("Bias", "bias_param")
class Bias(_OperandLayer):
    """A broadcast addition: y = x + bias.

    Bottoms: x, and optionally the bias, whose shape matches that of x from `axis` on.
    Top: the shape of x.
    Params: the bias unless it is a bottom, spanning `num_axes` axes from `axis`.
    """

    def setup(self) -> None:
        self._read_settings(self.spec.bias_param)

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        shape = self._infer_operand_shape(shapes)
        return [Param(shape, self.settings.filler, "filler")] if self._operand_is_param else []

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return math.prod(shapes[0])

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        epilogue = Epilogue(bias=self._read_operand(bottom), activation=self.fused_activation)
        self._apply_affine(bottom[0].values, epilogue, top[0].values)

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = top[0].gradients
        dx = bottom[0].gradients
        if self._needs_operand_gradient(propagate_down):
            self._store_operand_gradient(self._sum_to_operand(dy.read(), dy), bottom)
        if propagate_down[0] and dx is not dy:
            self.ops.copy(dy.read(), dx.write())
