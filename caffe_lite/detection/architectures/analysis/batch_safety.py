"""The check of whether a test net computes each image of a batch independently."""

from collections.abc import Mapping

from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.layer_types import (
    PROPOSAL_TYPES,
    ROI_POOLING_TYPES,
    has_layer_type,
)
from caffe_lite.runtime.graph import Graph, Node, Value


def find_image_mixing_layer(
    graph: Graph, shapes: Mapping[Value, Shape], image: Value
) -> Node | None:
    """Return the first layer whose result for one image may depend on the rest of the batch."""
    # Each value's first axis indexes either the images or one set of RoIs: its row source.
    row_sources = {image: image}
    for node in graph.nodes:
        layer = node.layer
        if layer.is_user_defined and not layer.pycaffe_layer.takes_batches:
            return node
        bottom_sources = {
            index: row_sources[value]
            for index, value in enumerate(node.bottoms)
            if value in row_sources
        }
        if not (bottom_sources and node.tops):
            continue
        row_source = next(iter(bottom_sources.values()))
        if has_layer_type(node, *PROPOSAL_TYPES):
            row_source = node.tops[0]
        elif has_layer_type(node, *ROI_POOLING_TYPES):
            row_source = row_sources.get(node.bottoms[1], node.bottoms[1])
        elif not layer.is_user_defined:
            row_bottoms = layer.row_bottoms([shapes[value] for value in node.bottoms])
            is_row_wise = set(bottom_sources) == set(row_bottoms) and not layer.summary_tops()
            if not is_row_wise or len(set(bottom_sources.values())) > 1:
                return node
        row_sources |= dict.fromkeys(node.tops, row_source)
    return None
