"""The layers that join, divide, copy or discard blobs: Concat, Slice, Split and Silence."""

from collections.abc import Collection
from itertools import pairwise

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import ONE_OR_MORE, Layer
from caffe_lite.runtime.registry import register

from .common.shapes import describe_size_mismatch, read_axis, replace_axis_length, to_device_axis


class _PartitionLayer(Layer):
    """A layer that copies between one blob and its consecutive parts along an axis."""

    copies_values = True
    replayable = True

    def get_axis(self, shape: Shape) -> int:
        """Return the non-negative axis along which a blob of `shape` is joined or divided."""
        raise NotImplementedError

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return range(len(shapes)) if self.get_axis(shapes[0]) else ()

    def _split_views(self, joined: Array, parts: list[Blob]) -> list[Array]:
        """Return the view of the device array `joined` that corresponds to each of `parts`."""
        shapes = [blob.values.shape for blob in parts]
        axis = self.get_axis(shapes[0])
        leading_slices = (slice(None),) * to_device_axis(axis, shapes[0])
        views = []
        start = 0
        for shape in shapes:
            views.append(joined[(*leading_slices, slice(start, start + shape[axis]))])
            start += shape[axis]
        return views


@register("Concat", "concat_param")
class Concat(_PartitionLayer):
    """Concatenation along `axis`.

    Bottoms: one or more, whose shapes differ only in `axis`.
    Top: their shape, with the sum of their lengths in `axis`.
    """

    bottom_counts = ONE_OR_MORE

    def get_axis(self, shape: Shape) -> int:
        return read_axis(self.spec.concat_param, "concat_dim", shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        axis = self.get_axis(shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            advice = describe_size_mismatch(shapes)
            raise LayerError(f"the bottoms may differ only in axis {axis}{advice}", "bottom")
        return [replace_axis_length(shapes[0], axis, sum(shape[axis] for shape in shapes))]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for view, blob in zip(self._split_views(top[0].values.write(), bottom), bottom):
            view[...] = blob.values.read()

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        views = self._split_views(top[0].gradients.read(), bottom)
        for view, blob, needs_gradient in zip(views, bottom, propagate_down):
            if needs_gradient:
                blob.gradients.write()[...] = view


@register("Slice", "slice_param")
class Slice(_PartitionLayer):
    """The inverse of Concat.

    Bottom: any shape.
    Tops: one or more parts along `axis`, cut at each `slice_point` or else of equal length.
    """

    top_counts = ONE_OR_MORE

    def setup(self) -> None:
        self.slice_points = list(self.spec.slice_param.slice_point)
        if self.slice_points and len(self.slice_points) != len(self.spec.top) - 1:
            raise LayerError("specify one slice_point fewer than tops, or none", "slice_point")
        if any(start >= end for start, end in pairwise([0, *self.slice_points])):
            raise LayerError(
                "each slice_point must be above 0 and above the previous one", "slice_point"
            )

    def get_axis(self, shape: Shape) -> int:
        return read_axis(self.spec.slice_param, "slice_dim", shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        axis = self.get_axis(shapes[0])
        length = shapes[0][axis]
        top_count = len(self.spec.top)
        if not self.slice_points and length % top_count:
            raise LayerError(
                f"axis {axis}, of length {length}, does not divide into {top_count} equal tops; "
                "specify slice_point",
                "top",
            )
        points = self.slice_points or [length // top_count * index for index in range(1, top_count)]
        if max(points, default=0) > length:
            raise LayerError(
                f"slice_point {points[-1]} is beyond axis {axis}, of length {length}", "slice_point"
            )
        return [
            replace_axis_length(shapes[0], axis, end - start)
            for start, end in pairwise([0, *points, length])
        ]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for view, blob in zip(self._split_views(bottom[0].values.read(), top), top):
            blob.values.write()[...] = view

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        for view, blob in zip(self._split_views(bottom[0].gradients.write(), top), top):
            view[...] = blob.gradients.read()


@register("Split")
class Split(Layer):
    """A copy of the bottom in each top.

    A blob may feed several layers without it, but some prototxts spell it out.
    """

    copies_values = True
    replayable = True
    top_counts = ONE_OR_MORE

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return shapes * len(self.spec.top)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for blob in top:
            blob.values.write()[...] = bottom[0].values.read()

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        bottom[0].gradients.write()[...] = sum(blob.gradients.read() for blob in top)


@register("Silence")
class Silence(Layer):
    """A layer without tops, which keeps its bottoms from becoming outputs of the net."""

    replayable = True
    bottom_counts = ONE_OR_MORE
    top_counts = (0,)

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Do nothing: the graph already counts the bottoms as consumed."""
