"""The splitting of a pass into ranges that can be captured and ranges that must run eagerly."""

from collections.abc import Collection
from dataclasses import dataclass

from caffe_lite.runtime.graph import Node, Value
from caffe_lite.runtime.passes.plan import Plan


@dataclass(frozen=True)
class Segment:
    """Nodes that are either captured together or all run eagerly."""

    nodes: list[Node]
    is_replayable: bool
    suffix: str
    """What distinguishes the segment's name in the capture cache."""
    input_names: list[str]
    """The blobs that come from outside the segment, whose shapes determine all others."""
    blob_names: list[str]
    """All blobs that the segment reads or writes."""
    input_consumers: list[Node]
    """The nodes that read a blob from outside the segment, which the host may have written."""
    runs_backward: bool
    values_with_gradients: set[Value]
    """The values whose gradients the segment's backward pass writes."""


def split_into_segments(
    nodes: list[Node], plan: Plan, *, allow_replay: bool = True, boundaries: Collection[Node] = ()
) -> list[Segment]:
    """Return the segments of `nodes`, in forward order.

    The first segment holds all layers without bottoms, and is never captured. Each node of
    `boundaries` that has bottoms starts a new segment.
    """
    runs: list[tuple[bool, list[Node]]] = []
    for node in nodes:
        if not node.bottoms:
            continue
        is_replayable = allow_replay and node.layer.replayable
        if not runs or runs[-1][0] != is_replayable or node in boundaries:
            runs.append((is_replayable, []))
        runs[-1][1].append(node)

    source_nodes = [node for node in nodes if not node.bottoms]
    segments = [_create_segment(source_nodes, plan, is_replayable=False, suffix="")]
    for number, (is_replayable, run) in enumerate(runs, 1):
        suffix = f" {number}" if number > 1 else ""
        segments.append(_create_segment(run, plan, is_replayable=is_replayable, suffix=suffix))
    return segments


def _create_segment(nodes: list[Node], plan: Plan, *, is_replayable: bool, suffix: str) -> Segment:
    tops = {top for node in nodes for top in node.tops}
    inputs = [bottom for node in nodes for bottom in node.bottoms if bottom not in tops]
    return Segment(
        nodes=nodes,
        is_replayable=is_replayable,
        suffix=suffix,
        input_names=list(dict.fromkeys(value.name for value in inputs)),
        blob_names=list({value.name for value in (*inputs, *tops)}),
        input_consumers=[node for node in nodes if not tops.issuperset(node.bottoms)],
        runs_backward=any(node in plan.propagate_down for node in nodes),
        values_with_gradients={
            bottom
            for node in nodes
            for bottom, flag in zip(node.bottoms, plan.propagate_down.get(node, ()))
            if flag
        },
    )
