"""The bases of the layers whose one top has the shape of their one bottom."""

import math
from collections.abc import Collection
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer


class UnaryLayer(Layer):
    """A layer that preserves its bottom's shape and can work in place."""

    replayable = True
    works_in_place = True

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return math.prod(shapes[0])


class ElementwiseFunction(UnaryLayer):
    """A function y = f(x) of each element, written with the device's array module."""

    backward_reads_bottom = True
    is_finite = True
    """Whether f stays finite in padding rows. A gradient of 0 would not cancel an infinity."""

    def compute_output(self, xp: Any, x: Array, y: Array) -> None:
        """Write f(x) to `y`, which may be `x`. `xp` is NumPy or CuPy."""
        raise NotImplementedError

    def compute_derivative(self, xp: Any, x: Array, y: Array) -> Array:
        """Return f'(x). `x` is None unless `backward_reads_bottom`, and likewise for `y`."""
        raise NotImplementedError

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.is_finite else ()

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.compute_output(self.ops.xp, bottom[0].values.read(), top[0].values.write())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        xp = self.ops.xp
        x = bottom[0].values.read() if self.backward_reads_bottom else None
        y = top[0].values.read() if self.backward_reads_top else None
        derivative = self.compute_derivative(xp, x, y)
        xp.multiply(top[0].gradients.read(), derivative, out=bottom[0].gradients.write())
