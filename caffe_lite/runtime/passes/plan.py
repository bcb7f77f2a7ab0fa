"""The decisions that are made once for a graph, before it runs."""

from dataclasses import dataclass

from caffe_lite.backends.device import Shape
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.passes.fusion import plan_fusion
from caffe_lite.runtime.passes.gradients import find_backward_reads, plan_gradients
from caffe_lite.runtime.passes.padding import can_pad_rows
from caffe_lite.runtime.passes.precision import find_low_precision_blobs


@dataclass(frozen=True)
class Plan:
    """The results of the passes."""

    shapes: dict[Value, Shape]
    """The shapes that the plan was made for. It remains valid when the inputs are resized."""
    propagate_down: dict[Node, list[bool]]
    """The nodes that run backward, and which of their bottoms get a gradient."""
    backward_reads: set[Value]
    """The values that the backward pass reads."""
    overwritten_values: set[Value]
    """Those of `backward_reads` that an in-place layer overwrites, and that need a copy."""
    fused_nodes: dict[Node, list[Node]]
    """For each node, the in-place nodes whose forward work it takes over."""
    allows_padding: bool
    """Whether blobs with a data-dependent row count may be padded to their capacity."""
    low_precision_blobs: set[str]
    """The names of the blobs that may be bf16."""


def create_plan(graph: Graph, shapes: dict[Value, Shape]) -> Plan:
    """Run the passes over a graph, with the result of its `infer_shapes`."""
    propagate_down = plan_gradients(graph)
    backward_reads = find_backward_reads(propagate_down)
    overwritten_values = backward_reads & {node.bottoms[0] for node in graph.nodes if node.in_place}
    return Plan(
        shapes=shapes,
        propagate_down=propagate_down,
        backward_reads=backward_reads,
        overwritten_values=overwritten_values,
        fused_nodes=plan_fusion(graph, overwritten_values),
        allows_padding=can_pad_rows(graph, shapes),
        low_precision_blobs=find_low_precision_blobs(graph, shapes),
    )
