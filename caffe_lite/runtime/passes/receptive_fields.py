"""Inference of each feature map's stride and receptive field."""

from collections.abc import Mapping
from typing import NamedTuple

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.runtime.graph import Graph, Node, Value


class ReceptiveField(NamedTuple):
    """The geometry of a feature map's cells, as (y, x) pairs in pixels of the net's input."""

    stride: tuple[int, int] = (1, 1)
    size: tuple[int, int] = (1, 1)

    def apply_window(self, window: Window) -> "ReceptiveField":
        """Return the receptive field after a layer that slides `window` over the map."""
        stride_y, stride_x = self.stride
        height, width = self.size
        return ReceptiveField(
            stride=(stride_y * window.stride_h, stride_x * window.stride_w),
            size=(
                height + (window.kernel_h - 1) * window.dilation_h * stride_y,
                width + (window.kernel_w - 1) * window.dilation_w * stride_x,
            ),
        )


def infer_receptive_fields(
    graph: Graph, shapes: Mapping[Value, Shape]
) -> dict[Value, ReceptiveField]:
    """Return the receptive field of each 4-D value for which the graph determines one.

    Where branches join, the largest field counts. Nothing that depends on a user-defined or
    unbuilt layer has a field, because the window of such a layer is unknown.
    """
    fields = {
        value: ReceptiveField()
        for value, shape in shapes.items()
        if value.is_source and len(shape) == 4
    }
    unknown: set[Value] = set()
    for node in graph.nodes:
        if not node.bottoms:
            continue
        if not _has_known_window(node, shapes):
            unknown.update(node.tops)
            continue
        top_maps = [top for top in node.tops if len(shapes[top]) == 4]
        bottom_fields = [fields[bottom] for bottom in node.bottoms if bottom in fields]
        if not unknown.isdisjoint(node.bottoms):
            unknown.update(top_maps)
        elif bottom_fields:
            window = node.layer.get_window([shapes[bottom] for bottom in node.bottoms])
            if window is not None:
                largest = max(bottom_fields, key=lambda field: field.size)
                fields |= dict.fromkeys(top_maps, largest.apply_window(window))
    return fields


def _has_known_window(node: Node, shapes: Mapping[Value, Shape]) -> bool:
    has_shapes = all(value in shapes for value in (*node.bottoms, *node.tops))
    return has_shapes and node.is_built and not node.layer.is_user_defined
