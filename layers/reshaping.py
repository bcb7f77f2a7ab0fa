"""The layers that rearrange one blob's elements: Reshape, Flatten, Permute, Crop and Tile."""

import math
from collections.abc import Collection

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer, normalize_axis
from caffe_lite.runtime.registry import register

from .common.shapes import collapse_around_axis, replace_axis_length, to_device_axis, view_as_nchw


class _OrderPreservingLayer(Layer):
    """A layer that changes the shape, but not the order of the elements in Caffe's layout."""

    replayable = True
    copies_values = True

    def get_window(self, shapes: list[Shape]) -> Window | None:
        return Window(1, 1) if self.reshape(shapes)[0][2:] == shapes[0][2:] else None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        top[0].values.copy_from_nchw(bottom[0].values.read_nchw())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        bottom[0].gradients.copy_from_nchw(top[0].gradients.read_nchw())


@register("Reshape", "reshape_param")
class Reshape(_OrderPreservingLayer):
    """A change of shape.

    Bottom: any shape.
    Top: the bottom's shape with `num_axes` axes from `axis` on replaced by `shape`. A dim of 0
        copies the bottom's, and a dim of -1 is inferred from the number of elements.
    """

    def setup(self) -> None:
        self.settings = self.spec.reshape_param
        self.dims = list(self.settings.shape.dim)
        if self.dims.count(-1) > 1 or min(self.dims, default=0) < -1:
            raise LayerError("one dim may be -1; the others must be 0 (copy) or a size", "shape")

    def get_replaced_axes(self, shape: Shape) -> range:
        """Return the axes of a bottom of `shape` that `dims` replaces."""
        axis = self.settings.axis
        axis_count = self.settings.num_axes
        start = axis if axis >= 0 else len(shape) + axis + 1
        stop = len(shape) if axis_count == -1 else start + axis_count
        if not 0 <= start <= stop <= len(shape):
            raise LayerError(
                f"axis {axis} and num_axes {axis_count} are out of range for a bottom of shape "
                f"{shape}",
                "reshape_param",
            )
        return range(start, stop)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        shape = shapes[0]
        axes = self.get_replaced_axes(shape)
        if 0 in self.dims[len(shape) - axes.start :]:
            raise LayerError("a dim of 0 copies an axis that the bottom lacks", "shape")
        dims = [dim or shape[axes.start + index] for index, dim in enumerate(self.dims)]
        top_shape = [*shape[: axes.start], *dims, *shape[axes.stop :]]
        if -1 in top_shape:
            # An empty first axis, as when there are no RoIs, must not affect the inferred dim.
            start = 1 if shape[:1] == (0,) and top_shape[0] == 0 else 0
            known_size = -math.prod(top_shape[start:])
            top_shape[top_shape.index(-1)] = math.prod(shape[start:]) // max(known_size, 1)
        if math.prod(top_shape) != math.prod(shape):
            raise LayerError(
                f"{math.prod(shape)} elements cannot be arranged as {tuple(self.dims)}", "shape"
            )
        return [tuple(top_shape)]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        keeps_rows = self.get_replaced_axes(shapes[0]).start > 0 or self.dims[:1] == [0]
        if not keeps_rows and self.dims[:1] == [-1]:  # R-FCN spells out the size of a row.
            keeps_rows = math.prod(self.reshape(shapes)[0][1:]) == math.prod(shapes[0][1:])
        return (0,) if keeps_rows else ()


@register("Flatten", "flatten_param")
class Flatten(_OrderPreservingLayer):
    """A Reshape that merges the axes from `axis` to `end_axis`, by default into (N, C * H * W)."""

    def get_axes(self, shape: Shape) -> range:
        """Return the axes of a bottom of `shape` that are merged."""
        settings = self.spec.flatten_param
        first_axis = normalize_axis(settings.axis, shape)
        last_axis = normalize_axis(settings.end_axis, shape, "end_axis")
        if last_axis < first_axis:
            raise LayerError("end_axis must not come before axis", "end_axis")
        return range(first_axis, last_axis + 1)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        shape = shapes[0]
        axes = self.get_axes(shape)
        merged_length = math.prod(shape[axes.start : axes.stop])
        return [(*shape[: axes.start], merged_length, *shape[axes.stop :])]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.get_axes(shapes[0]).start else ()


@register("Permute", "permute_param", origin="SSD")
class Permute(Layer):
    """A transposition.

    Bottom: any shape.
    Top: the axes that `order` lists, followed by the remaining ones in their original order.
    """

    replayable = True

    def get_axis_order(self, shape: Shape) -> list[int]:
        """Return the bottom's axis for each axis of the top."""
        order = list(self.spec.permute_param.order)
        if len(set(order) & set(range(len(shape)))) < len(order):
            raise LayerError(f"order must name axes below {len(shape)}, each only once", "order")
        return order + [axis for axis in range(len(shape)) if axis not in order]

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [tuple(shapes[0][axis] for axis in self.get_axis_order(shapes[0]))]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.get_axis_order(shapes[0])[:1] == [0] else ()

    def get_window(self, shapes: list[Shape]) -> Window | None:
        return Window(1, 1) if self.get_axis_order(shapes[0])[2:] == [2, 3] else None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        view_as_nchw(top[0].values.write())[...] = self._view_permuted(bottom[0].values.read())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dy = view_as_nchw(top[0].gradients.read())
        self._view_permuted(bottom[0].gradients.write())[...] = dy

    def _view_permuted(self, device_array: Array) -> Array:
        return view_as_nchw(device_array).transpose(self.get_axis_order(device_array.shape))


@register("Crop", "crop_param")
class Crop(Layer):
    """A crop of the first bottom, starting at `offset`.

    Bottoms: the data, and a reference with as many axes, of which only the shape is used.
    Top: the data's shape before `axis`, and the reference's from `axis` on.
    """

    replayable = True
    bottom_counts = (2,)

    def get_offsets(self, shape: Shape) -> dict[int, int]:
        """Return the offset of each cropped axis of a bottom of `shape`."""
        settings = self.spec.crop_param
        axes = range(normalize_axis(settings.axis, shape), len(shape))
        offsets = list(settings.offset) or [0]
        if len(offsets) not in (1, len(axes)):
            raise LayerError(f"specify offset once, or for each of {len(axes)} axes", "offset")
        return dict(zip(axes, offsets * len(axes)))

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        shape, reference_shape = shapes
        if len(shape) != len(reference_shape):
            raise LayerError("the bottoms must have the same number of axes", "bottom")
        for axis, offset in self.get_offsets(shape).items():
            length = reference_shape[axis]
            if offset + length > shape[axis]:
                raise LayerError(
                    f"axis {axis} of the first bottom, of length {shape[axis]}, is too short for "
                    f"{length} elements from offset {offset}",
                    "crop_param",
                )
            shape = replace_axis_length(shape, axis, length)
        return [shape]

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index == 0

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return () if 0 in self.get_offsets(shapes[0]) else (0, 1)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        cropped = self._view_cropped(bottom[0].values.read(), top[0].values.shape)
        view_as_nchw(top[0].values.write())[...] = cropped

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        dx = bottom[0].gradients.write()
        dx.fill(0)
        self._view_cropped(dx, top[0].values.shape)[...] = view_as_nchw(top[0].gradients.read())

    def _view_cropped(self, device_array: Array, top_shape: Shape) -> Array:
        offsets = self.get_offsets(device_array.shape)
        starts = [offsets.get(axis, 0) for axis in range(len(top_shape))]
        slices = tuple(slice(start, start + length) for start, length in zip(starts, top_shape))
        return view_as_nchw(device_array)[slices]


@register("Tile", "tile_param")
class Tile(Layer):
    """A concatenation of `tiles` copies of the bottom along `axis`."""

    replayable = True

    def setup(self) -> None:
        self.tiles: int = self.spec.tile_param.tiles
        if self.tiles < 1:
            raise LayerError("tile_param needs tiles above 0", "tile_param")

    def get_axis(self, shape: Shape) -> int:
        """Return the non-negative axis along which a bottom of `shape` is repeated."""
        return normalize_axis(self.spec.tile_param.axis, shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        axis = self.get_axis(shapes[0])
        return [replace_axis_length(shapes[0], axis, shapes[0][axis] * self.tiles)]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.get_axis(shapes[0]) else ()

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        shape = bottom[0].values.shape
        x = self._view_tiles(bottom[0].values.read(), 1, shape)
        self._view_tiles(top[0].values.write(), self.tiles, shape)[...] = x

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        shape = bottom[0].gradients.shape
        dy = self._view_tiles(top[0].gradients.read(), self.tiles, shape)
        self._view_tiles(bottom[0].gradients.write(), 1, shape)[...] = dy.sum(1, keepdims=True)

    def _view_tiles(self, device_array: Array, tile_count: int, bottom_shape: Shape) -> Array:
        """Return `device_array` as (outer, tile_count, elements per tile)."""
        axis = to_device_axis(self.get_axis(bottom_shape), bottom_shape)
        outer, length, inner = collapse_around_axis(device_array.shape, axis)
        return device_array.reshape(outer, tile_count, length // tile_count * inner)
