"""The fusion of in-place layers into the kernel of the layer before them."""

from collections.abc import Collection, Iterable
from itertools import islice, pairwise

from caffe_lite.runtime.graph import Graph, Node, Value


def plan_fusion(graph: Graph, saved_values: Collection[Value]) -> dict[Node, list[Node]]:
    """Return, for each node, the following nodes whose forward work it can take over.

    A fusion is declared by the two layers alone: the `fusion_role` of the second is among the
    `fusible_roles` of the first. `saved_values` are read by backward, so they must be computed.
    """
    return {
        node: _find_fusible_chain(node, islice(graph.nodes, index, None), saved_values)
        for index, node in enumerate(graph.nodes)
    }


def _find_fusible_chain(
    first: Node, nodes_from_first: Iterable[Node], saved_values: Collection[Value]
) -> list[Node]:
    remaining_roles = list(first.layer.fusible_roles)
    chain = []
    for producer, consumer in pairwise(nodes_from_first):
        role = consumer.layer.fusion_role
        if role not in remaining_roles or not _can_skip_top(producer, consumer, saved_values):
            break
        chain.append(consumer)
        remaining_roles = remaining_roles[remaining_roles.index(role) + 1 :]
    return chain


def _can_skip_top(producer: Node, consumer: Node, saved_values: Collection[Value]) -> bool:
    """Return whether `consumer` overwrites the top of `producer`, and nothing else needs it."""
    if not (consumer.in_place and consumer.bottoms == producer.tops):
        return False
    top = producer.tops[0]
    return not top.loss_weight and top not in saved_values
