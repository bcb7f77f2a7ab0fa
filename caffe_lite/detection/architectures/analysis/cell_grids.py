"""The positions of each feature map's cells in the net's input image."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple, Protocol, runtime_checkable

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.runtime.graph import Graph, Node, Value

_MAX_WINDOW_STRIDE = 1 << 15


class GridAxis(NamedTuple):
    """An axis of `length` cells. Cell `i` is centered on input pixel `origin + stride * i`."""

    length: int
    stride: Fraction = Fraction(1)
    origin: Fraction = Fraction(0)


class CellGrid(NamedTuple):
    """The cells of one feature map."""

    source_shape: Shape
    """The (N, C, H, W) of the input that the map derives from."""
    axes: tuple[GridAxis, ...]
    """The height, then the width."""

    @property
    def size(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def strides(self) -> tuple[Fraction, ...]:
        return tuple(axis.stride for axis in self.axes)


@runtime_checkable
class CroppingLayer(Protocol):
    """A layer that cuts a window out of its first bottom."""

    def get_offsets(self, shape: Shape) -> dict[int, int]:
        """Return the first index of the window, for each cropped axis of a bottom of `shape`."""


def trace_cell_grids(graph: Graph, shapes: Mapping[Value, Shape]) -> dict[Value, CellGrid]:
    """Return the grid of each 4-D value for which the graph and its `shapes` determine one."""
    grids = {
        value: CellGrid(shape, tuple(map(GridAxis, shape[2:])))
        for value, shape in shapes.items()
        if value.is_source and len(shape) == 4
    }
    for node in graph.nodes:
        if all(value in shapes for value in (*node.bottoms, *node.tops)):
            for top in node.tops:
                if grid := _compute_top_grid(node, shapes[top][2:], shapes, grids):
                    grids[top] = grid
    return {value: grid for value, grid in grids.items() if grid.size == shapes[value][2:]}


def _compute_top_grid(
    node: Node, top_size: Shape, shapes: Mapping[Value, Shape], grids: Mapping[Value, CellGrid]
) -> CellGrid | None:
    """Return the grid of a top of (H, W) `top_size`, or None if it cannot be inferred.

    A grid passes unchanged through layers that rearrange the map, and applies again once a later
    layer has restored the map's size.
    """
    if not node.bottoms:
        return None
    first_shape = shapes[node.bottoms[0]]
    first = grids.get(node.bottoms[0])
    is_first_intact = first is not None and first.size == first_shape[2:]
    if isinstance(node.layer, CroppingLayer):
        if not (first and is_first_intact):
            return None
        offsets = node.layer.get_offsets(first_shape)
        axes = tuple(
            GridAxis(length, axis.stride, axis.origin + axis.stride * offsets.get(index, 0))
            for index, axis, length in zip((2, 3), first.axes, top_size)
        )
        return first._replace(axes=axes)

    window = node.layer.get_window([shapes[value] for value in node.bottoms])
    if window is not None and window != Window(1, 1):
        is_global = top_size == (1, 1) and window == Window(*first_shape[2:])
        if is_global or not (first and is_first_intact):
            return None
        return first._replace(axes=_apply_window(first, window, top_size))

    bottom_grids = [grids[bottom] for bottom in node.bottoms if bottom in grids]
    same_size = [grid for grid in bottom_grids if grid.size == top_size]
    if len({grid.strides for grid in same_size}) > 1:
        return None
    return same_size[0] if same_size else first


def _apply_window(grid: CellGrid, window: Window, top_size: Shape) -> tuple[GridAxis, GridAxis]:
    y_axis, x_axis = grid.axes
    height, width = top_size
    y_extent = window.dilation_h * (window.kernel_h - 1)
    x_extent = window.dilation_w * (window.kernel_w - 1)
    return (
        _slide_along_axis(y_axis, height, y_extent, window.stride_h, window.pad_h),
        _slide_along_axis(x_axis, width, x_extent, window.stride_w, window.pad_w),
    )


def _slide_along_axis(
    axis: GridAxis, top_length: int, extent: int, stride: float, pad: int
) -> GridAxis:
    """Return the top's axis. `extent` is the distance between the window's first and last cell."""
    step = Fraction(stride).limit_denominator(_MAX_WINDOW_STRIDE)
    if step > 1:
        shift = Fraction(extent, 2) - pad
    else:  # No cell is dropped at the end, so the top and the bottom have the same center.
        shift = (axis.length - 1 - step * (top_length - 1)) / 2
    return GridAxis(top_length, axis.stride * step, axis.origin + axis.stride * shift)
