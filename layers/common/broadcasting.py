"""The base of BatchNorm, Scale, Bias and PReLU."""

import math

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.tensor import Tensor

from .shapes import view_as_nchw


class BroadcastingLayer(Layer):
    """A layer that broadcasts an operand, such as a factor per channel, against its bottom."""

    replayable = True
    works_in_place = True

    def get_axes(self, shape: Shape) -> range:
        """Return the axes of a bottom of `shape` that the operand spans."""
        raise NotImplementedError

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return 2 * math.prod(shapes[0])

    def _is_per_channel(self, shape: Shape) -> bool:
        """Return whether the operand spans just the last device axis, as an epilogue requires."""
        return self.get_axes(shape) == range(1, 2) and len(shape) in (2, 4)

    def _broadcast_operand(self, operand: Array, tensor: Tensor) -> Array:
        """Return a view of `operand` that broadcasts against the device array of `tensor`."""
        axes = self.get_axes(tensor.shape)
        shape = [length if axis in axes else 1 for axis, length in enumerate(tensor.shape)]
        view = operand.reshape(shape)
        return view.transpose(0, 2, 3, 1) if tensor.channels_last else view

    def _sum_to_operand(self, array: Array, tensor: Tensor) -> Array:
        """Sum `array`, which is laid out as `tensor` is on the device, to the operand's shape."""
        axes = self.get_axes(tensor.shape)
        summed_axes = tuple(axis for axis in range(array.ndim) if axis not in axes)
        # NumPy sums an outer axis sequentially, which loses precision in float32.
        return view_as_nchw(array).sum(axis=summed_axes, dtype="float64").astype("float32")

    def _accumulate_param_gradient(self, param_index: int, increment: Array) -> None:
        gradient = self.blobs[param_index].gradients.modify()
        gradient += increment

    def _apply_affine(self, source: Tensor, epilogue: Epilogue, destination: Tensor) -> None:
        """Apply `epilogue`, whose scale and bias have the operand's shape, to `source`."""
        x = source.read()
        y = destination.write()
        if self._is_per_channel(source.shape):
            self.ops.apply_epilogue(x, epilogue, y)
            return
        scale = 1 if epilogue.scale is None else self._broadcast_operand(epilogue.scale, source)
        self.ops.xp.multiply(x, scale, out=y)
        if epilogue.bias is not None:
            y += self._broadcast_operand(epilogue.bias, source)
        if epilogue.has_relu:
            self.ops.apply_relu_mask(y, y, y, 0)
