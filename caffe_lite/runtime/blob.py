"""pycaffe's Blob."""

import math
import operator
from typing import Any

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import describe_invalid_shape
from caffe_lite.runtime.host_views import get_host_view, renew_host_views
from caffe_lite.runtime.tensor import Tensor, TensorScope


class Blob:
    """An array of values and an array of their gradients, of one shape in Caffe's order.

    Users read and write `data` and `diff`. Built-in layers use the tensors `values` and
    `gradients`, which give arrays in the device's layout.
    """

    def __init__(self, values: Tensor, gradients: Tensor) -> None:
        self.values = values
        self.gradients = gradients

    @classmethod
    def zeros(cls, scope: TensorScope, shape: Shape, is_activation: bool = True) -> "Blob":
        """Create a blob of zeros. Only a 4-D activation is channels-last on the device."""
        return cls(Tensor(scope, shape, is_activation), Tensor(scope, shape, is_activation))

    def __repr__(self) -> str:
        return f"<Blob {self.shape}>"

    @property
    def data(self) -> np.ndarray:
        """The values, as a writable, C-contiguous float32 array."""
        return get_host_view(self.values)

    @property
    def diff(self) -> np.ndarray:
        """The gradients, as a writable, C-contiguous float32 array."""
        return get_host_view(self.gradients)

    @property
    def gpu_data(self) -> Array:
        """The values, as a writable CuPy view. It may be strided, and bf16 in that precision."""
        return _get_gpu_view(self.values)

    @property
    def gpu_diff(self) -> Array:
        """The gradients, as a view like `gpu_data`."""
        return _get_gpu_view(self.gradients)

    @property
    def shape(self) -> Shape:
        """The shape, without any padding rows."""
        return self.values.get_valid_shape()

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def num(self) -> int:
        """The size of axis 0. Like `channels`, `height` and `width`, it is 1 for a missing axis."""
        return self._get_axis_size(0)

    @property
    def channels(self) -> int:
        return self._get_axis_size(1)

    @property
    def height(self) -> int:
        return self._get_axis_size(2)

    @property
    def width(self) -> int:
        return self._get_axis_size(3)

    def reshape(self, *dimensions: Any) -> None:
        """Change the shape. The contents keep their flat order unless the size grows."""
        shape = tuple(map(operator.index, dimensions))
        if error := describe_invalid_shape(shape):
            raise CaffeError(f"cannot reshape a blob: {error}")
        self.values.reshape(shape)
        self.gradients.reshape(shape)

    def resize(self, shape: Shape, row_count: Tensor | None = None) -> None:
        """Set the shape of a blob that is about to be rewritten. See `Tensor.resize`."""
        self.values.resize(shape, row_count)
        self.gradients.resize(shape, row_count)

    def renew_host_views(self) -> None:
        """Update the `data` and `diff` arrays that a user's layer has kept from an earlier call."""
        renew_host_views(self.values)
        renew_host_views(self.gradients)

    def _get_axis_size(self, axis: int) -> int:
        shape = self.shape
        return shape[axis] if axis < len(shape) else 1


def _get_gpu_view(tensor: Tensor) -> Array:
    if tensor.ops.on_host:
        raise CaffeError("this blob is on the CPU: call set_mode_gpu() before making the net")
    with tensor.ops.activate():
        array = tensor.modify()
    if tensor.row_count is not None:
        array = array[: tensor.get_valid_shape()[0]]
    return array.transpose(0, 3, 1, 2) if tensor.channels_last else array
