"""The choice of the blobs that a device may store in bf16."""

from collections.abc import Mapping

from caffe_lite.backends.device import Shape
from caffe_lite.runtime.graph import Graph, Value


def find_low_precision_blobs(graph: Graph, shapes: Mapping[Value, Shape]) -> set[str]:
    """Return the names of the blobs that pass only between layers that support bf16.

    That excludes the inputs, the outputs and whatever a softmax, a loss or a detection layer
    reads, so all scores and boxes stay in float32.
    """
    float32_names = {*graph.declared_inputs, *graph.outputs}
    for node in graph.nodes:
        layer = node.layer
        is_supported = layer.supports_low_precision([shapes[bottom] for bottom in node.bottoms])
        float32_names.update(top.name for top in node.tops if top.loss_weight or not is_supported)
        float32_names.update(
            bottom.name
            for index, bottom in enumerate(node.bottoms)
            if index in layer.float32_bottoms
            or not (is_supported and layer.is_differentiable(index))
        )
    return graph.latest_values.keys() - float32_names
