"""The reuse of one buffer by tensors that are never in use at the same time."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from caffe_lite.runtime.graph import Graph, Value
from caffe_lite.runtime.passes.plan import Plan


class TensorId(NamedTuple):
    """The values or the gradients of a blob."""

    blob_name: str
    is_gradient: bool


class _Lifetime(NamedTuple):
    """The first and last step that use a tensor, counted through forward and then backward."""

    first: int
    last: int

    def overlaps(self, other: "_Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


def plan_memory_sharing(graph: Graph, plan: Plan, keep: Collection[str]) -> list[list[TensorId]]:
    """Return groups of tensors that can share a buffer, filled greedily from the largest tensor.

    No group holds a blob in `keep`, an input, an output, a blob of a user's layer, or values that
    backward reads.
    """
    versions: dict[str, list[Value]] = defaultdict(list)
    for value in plan.shapes:
        versions[value.name].append(value)
    candidates = {name: values for name, values in versions.items() if name not in keep}
    lifetimes = _compute_lifetimes(graph, plan, candidates)

    def count_elements(tensor: TensorId) -> int:
        return math.prod(plan.shapes[versions[tensor.blob_name][0]])

    groups: list[list[TensorId]] = []
    for tensor in sorted(lifetimes, key=count_elements, reverse=True):
        for group in groups:
            if not any(lifetimes[tensor].overlaps(lifetimes[member]) for member in group):
                group.append(tensor)
                break
        else:
            groups.append([tensor])
    return groups


def _compute_lifetimes(
    graph: Graph, plan: Plan, versions: dict[str, list[Value]]
) -> dict[TensorId, _Lifetime]:
    """Return the lifetimes of the tensors that may be shared, from each blob's values in order."""
    steps = {node: index for index, node in enumerate(graph.nodes)}
    step_count = 2 * len(graph.nodes)
    lifetimes = {}
    for name, values in versions.items():
        producer = values[0].producer
        if producer is None or values[0].is_source or not values[-1].consumers:
            continue
        consumers = [consumer for value in values for consumer in value.consumers]
        if any(node.layer.is_user_defined for node in (producer, *consumers)):
            continue
        first = steps[producer]
        last = max(steps[consumer] for consumer in consumers)
        if values[-1] not in plan.backward_reads:
            lifetimes[TensorId(name, is_gradient=False)] = _Lifetime(first, last)
        if producer in plan.propagate_down:
            backward_lifetime = _Lifetime(step_count - last, step_count - first)
            lifetimes[TensorId(name, is_gradient=True)] = backward_lifetime
    return lifetimes
