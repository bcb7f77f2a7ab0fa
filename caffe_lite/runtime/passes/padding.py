"""The analysis of whether blobs with a data-dependent row count may be padded.

Padding keeps all shapes fixed and the row counts on the device, so that a GPU can replay a pass.
"""

from collections.abc import Mapping

from caffe_lite.backends.device import Shape
from caffe_lite.runtime.graph import Graph, Node, Value


def can_pad_rows(graph: Graph, shapes: Mapping[Value, Shape]) -> bool:
    """Return whether padding rows would pass through every layer without affecting a result."""
    count_sources: dict[Value, Node] = {}  # For each padded value, the node that sets its count
    for node in graph.nodes:
        layer = node.layer
        padded_indices = {
            index
            for index, bottom in enumerate(node.bottoms)
            if bottom in count_sources and index not in layer.counted_bottoms
        }
        if padded_indices and node.tops:
            sources = {count_sources[node.bottoms[index]] for index in padded_indices}
            row_indices = layer.row_bottoms([shapes[bottom] for bottom in node.bottoms])
            if len(sources) > 1 or padded_indices != set(row_indices):
                return False
            (source,) = sources
            for index, top in enumerate(node.tops):
                if index not in layer.summary_tops():
                    count_sources[top] = source
        for index, top in enumerate(node.tops):
            if index in layer.variable_tops:
                count_sources[top] = node
    return not any(value.loss_weight for value in count_sources)
