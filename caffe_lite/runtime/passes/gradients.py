"""The analysis of which gradients a backward pass computes, and which values it reads."""

from collections.abc import Iterable

from caffe_lite.runtime.graph import Graph, Node, Value


def plan_gradients(graph: Graph) -> dict[Node, list[bool]]:
    """Return the nodes that run backward, each with a `propagate_down` flag for each bottom.

    A gradient is needed on each path from learnable weights to a loss. With force_backward, every
    differentiable bottom gets one.
    """
    force_backward = graph.context.force_backward
    flags_by_node: dict[Node, list[bool]] = {}
    depends_on_weights: set[Value] = set()
    for node in graph.nodes:
        allowed = node.layer.spec.propagate_down or [True] * len(node.bottoms)
        flags = [
            node.layer.is_differentiable(index)
            and (force_backward or (allowed[index] and bottom in depends_on_weights))
            for index, bottom in enumerate(node.bottoms)
        ]
        if any(flags) or any(map(node.layer.needs_param_gradient, range(len(node.params)))):
            flags_by_node[node] = flags
            depends_on_weights.update(node.tops)

    propagate_down = {}
    affects_loss: set[Value] = set()
    for node, flags in reversed(flags_by_node.items()):
        if force_backward or any(top.loss_weight or top in affects_loss for top in node.tops):
            propagate_down[node] = flags
            affects_loss.update(bottom for bottom, flag in zip(node.bottoms, flags) if flag)
    return propagate_down


def find_backward_reads(backward_nodes: Iterable[Node]) -> set[Value]:
    """Return the values that the `backward` of any of these nodes reads."""
    values: set[Value] = set()
    for node in backward_nodes:
        if node.layer.backward_reads_bottom:
            values.update(node.bottoms)
        if node.layer.backward_reads_top:
            values.update(node.tops)
    return values
