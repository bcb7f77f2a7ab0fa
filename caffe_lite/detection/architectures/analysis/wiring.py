"""Traversal of a graph from a value to the layers before and after it."""

from collections.abc import Collection, Iterable
from typing import cast

from caffe_lite.detection.architectures.layer_types import (
    ROI_POOLING_TYPES,
    find_builtin_nodes,
    find_nodes,
    has_layer_type,
)
from caffe_lite.detection.architectures.protocols import WeightLayer
from caffe_lite.runtime.graph import Graph, Node, Value

_REARRANGING_TYPES = ("Reshape", "Split")
_CHANNEL_PRESERVING_TYPES = ("Split", "Dropout", "Pooling", "Power", "Eltwise")


def find_weight_layers(graph: Graph) -> list[Node]:
    """Return the Convolution and InnerProduct layers, in graph order."""
    return find_builtin_nodes(graph, "Convolution", "InnerProduct")


def get_num_output(weight_layer: Node) -> int:
    """Return the number of output channels of a Convolution or InnerProduct layer."""
    return cast(WeightLayer, weight_layer.layer).num_output


def count_bins(weight_layer: Node) -> int:
    """Return how many adjacent channels position-sensitive pooling reduces to one output.

    The result is 1 if no PSROIPooling layer reads the channels of `weight_layer`.
    """
    values = weight_layer.tops[:1]
    for value in values:
        for consumer in value.consumers:
            if consumer.layer.type == "PSROIPooling" and consumer.bottoms[0] is value:
                group_size = int(consumer.layer.spec.psroi_pooling_param.group_size)
                return max(group_size, 1) ** 2
            if consumer.layer.type in _CHANNEL_PRESERVING_TYPES:
                values += [top for top in consumer.tops if top not in values]
    return 1


def count_outputs(weight_layer: Node) -> int:
    """Return the number of values that `weight_layer` predicts per RoI or per feature map cell."""
    return get_num_output(weight_layer) // count_bins(weight_layer)


def get_tops(nodes: Iterable[Node]) -> list[Value]:
    """Return the tops of all `nodes`."""
    return [top for node in nodes for top in node.tops]


def find_source(value: Value) -> Value:
    """Return the value of which `value` is a reshaped or split copy, or `value` itself."""
    while (node := value.producer) and node.bottoms and node.layer.type in _REARRANGING_TYPES:
        value = node.bottoms[0]
    return value


def find_producer(value: Value, *skipped_types: str) -> Node | None:
    """Return the layer that computes `value`, or None for an input.

    The search continues through the first bottom of Reshape, Split and the `skipped_types`.
    """
    node = find_source(value).producer
    if node and node.bottoms and node.layer.type in skipped_types:
        return find_producer(node.bottoms[0], *skipped_types)
    return node


def find_descendants(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Return `values` and all values that depend on them."""
    descendants = set(values)
    for node in graph.nodes:
        if not descendants.isdisjoint(node.bottoms):
            descendants.update(node.tops)
    return descendants


def find_ancestors(value: Value, stop_types: Collection[str] = ()) -> set[Value]:
    """Return `value` and all that it depends on, back to the tops of layers of `stop_types`."""
    ancestors = {value}
    pending = [value]
    while pending:
        node = pending.pop().producer
        if node and not has_layer_type(node, *stop_types):
            pending += set(node.bottoms) - ancestors
            ancestors.update(node.bottoms)
    return ancestors


def find_feature_ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes whose features reach `nodes`. The RoIs of a pooler are not features."""
    ancestors = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        features = node.bottoms[:1] if node.layer.type in ROI_POOLING_TYPES else node.bottoms
        for value in features:
            if value.producer and value.producer not in ancestors:
                ancestors.add(value.producer)
                pending.append(value.producer)
    return ancestors


def find_per_roi_values(graph: Graph) -> set[Value]:
    """Return the values that depend on a RoI pooling layer."""
    return find_descendants(graph, get_tops(find_nodes(graph, *ROI_POOLING_TYPES)))
