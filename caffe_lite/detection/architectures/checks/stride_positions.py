"""The check that a ResNet's bottleneck blocks have their stride where the weights had it.

He et al.'s ResNets stride in a block's first convolution (branch2a), and torchvision's in its
second (branch2b). The shapes of the weights are equal, so only this check detects a mix-up.
"""

from collections.abc import Mapping

from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.proto.weights import LayerWeights, Weights, get_convolution_stride
from caffe_lite.runtime.graph import Graph, Node


def check_stride_positions(graph: Graph, weights: Weights) -> None:
    """Run `check_source_strides` on the convolutions that `weights` holds under the same name."""
    stored = {layer.name: layer for layer in weights.layers}
    sources = {
        node: stored[node.layer.name]
        for node in analyze_graph(graph).convolutions
        if node.layer.name in stored
    }
    check_source_strides(graph, sources, weights.origin)


def check_source_strides(graph: Graph, sources: Mapping[Node, LayerWeights], origin: str) -> None:
    """Raise a CaffeError if the strides of a block are swapped relative to the stored layers.

    TRAIN.ALLOW_STRIDE_MISMATCH disables the check.

    Args:
        graph: The net.
        sources: The stored layer from which each convolution takes its weights.
        origin: The name of the weights, for the message.
    """
    nodes_by_name = {node.layer.name: node for node in sources}
    swapped_nodes = []
    for name, first in nodes_by_name.items():
        second = nodes_by_name.get(f"{name[:-1]}b")
        if name.endswith("_branch2a") and second:
            net_strides = [get_convolution_stride(node.layer.spec) for node in (first, second)]
            stored_strides = [sources[first].stride, sources[second].stride]
            if net_strides != stored_strides and net_strides == stored_strides[::-1]:
                swapped_nodes += [first, second]
    if not swapped_nodes or graph.context.cfg.TRAIN.ALLOW_STRIDE_MISMATCH:
        return
    changes = "".join(
        f"  {node.location.find_field('stride')}: '{node.layer.name}' needs stride: "
        f"{sources[node].stride}\n"
        for node in swapped_nodes
    )
    raise swapped_nodes[0].create_error(
        f"{origin} was trained with the stride in another layer of this block (torchvision's "
        "ResNets stride in branch2b, and He's in branch2a), so it would compute other features. "
        f"Change these strides, in the training and the test net:\n{changes}"
        "Alternatively, `new` and `finetune` write a ResNet-50 that matches their --weights, and "
        "--set TRAIN.ALLOW_STRIDE_MISMATCH True uses the weights regardless",
        "stride",
    )
