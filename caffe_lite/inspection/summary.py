"""The shapes, parameter count, memory, FLOPs and receptive field of each layer of a net."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from caffe_lite.backends.device import Shape
from caffe_lite.errors import CaffeError
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.parameters import get_param_keys
from caffe_lite.runtime.passes.receptive_fields import infer_receptive_fields

DynamicShape = tuple[int | None, ...]
"""A shape in which None stands for a dimension that depends on the data."""
NamedShape = tuple[str, DynamicShape | None]
"""A blob's name and shape. The shape is None after a layer that is not built or has an error."""
LayerTrouble = Literal["fault", "not imported"]

_FLOAT32_BYTES = 4


@dataclass
class LayerSummary:
    """One row of `inspect`'s table. The field names are keys of its JSON output.

    `params` and the fields after it are None if the layer's shapes are unknown.
    """

    name: str
    type: str
    line: int
    bottoms: list[NamedShape]
    tops: list[NamedShape]
    trouble: LayerTrouble | None
    params: list[Shape] | None = None
    param_count: int | None = None
    memory_bytes: int | None = None
    flops: int | None = None
    stride: tuple[int, int] | None = None
    """The (y, x) distance between adjacent pixels of the first top, in input pixels."""
    receptive_field: tuple[int, int] | None = None
    learning: bool | None = None
    """Whether any param is learnable; None for a layer without params."""


@dataclass
class NetSummary:
    """The summaries of a graph's nodes, in order, and the net's totals."""

    inputs: dict[str, DynamicShape]
    blobs: dict[str, DynamicShape | None]
    layers: list[LayerSummary]
    param_count: int
    """A shared blob counts once."""

    @property
    def is_complete(self) -> bool:
        """Whether the totals include every layer."""
        return all(layer.params is not None for layer in self.layers)

    @property
    def memory_bytes(self) -> int:
        """The size of the weights and tops in float32."""
        return sum(layer.memory_bytes or 0 for layer in self.layers)

    @property
    def flops(self) -> int:
        """The floating-point operations of one forward pass."""
        return sum(layer.flops or 0 for layer in self.layers)


def summarize_net(graph: Graph, input_shapes: Mapping[str, Shape] | None = None) -> NetSummary:
    """Summarize `graph`, with `input_shapes` in place of the declared shapes of those inputs.

    Memory and FLOPs assume that each data-dependent blob holds its maximum number of rows.
    """
    shapes = graph.infer_shapes(input_shapes)
    receptive_fields = infer_receptive_fields(graph, shapes)
    dynamic_shapes: dict[Value, DynamicShape] = dict(shapes)
    layers = []
    sizes_by_param: dict[object, int] = {}
    for node in graph.nodes:
        has_shapes = node.is_built and all(value in shapes for value in node.bottoms + node.tops)
        if has_shapes and not node.layer.is_user_defined:
            _probe_dynamic_axes(node, shapes, dynamic_shapes)
        else:
            _inherit_dynamic_axes(node, shapes, dynamic_shapes)
        layer = LayerSummary(
            name=node.layer.name,
            type=node.layer.spec.python_param.layer or node.layer.type,
            line=node.location.line,
            bottoms=[(value.name, dynamic_shapes.get(value)) for value in node.bottoms],
            tops=[(value.name, dynamic_shapes.get(value)) for value in node.tops],
            trouble=_find_trouble(graph, node),
        )
        layers.append(layer)
        if has_shapes:
            _fill_costs(layer, node, shapes)
            param_sizes = (math.prod(param.shape) for param in node.params)
            sizes_by_param.update(zip(get_param_keys(node), param_sizes))
            if node.tops and node.tops[0] in receptive_fields:
                layer.stride = receptive_fields[node.tops[0]].stride
                layer.receptive_field = receptive_fields[node.tops[0]].size
    return NetSummary(
        inputs={name: dynamic_shapes[value] for name, value in graph.declared_inputs.items()},
        blobs={name: dynamic_shapes.get(value) for name, value in graph.latest_values.items()},
        layers=layers,
        param_count=sum(sizes_by_param.values()),
    )


def format_shape(shape: DynamicShape | None) -> str:
    """Format a shape like `?x512x7x7`."""
    if shape is None:
        return "unknown"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def _fill_costs(layer: LayerSummary, node: Node, shapes: Mapping[Value, Shape]) -> None:
    bottom_shapes = [shapes[value] for value in node.bottoms]
    top_shapes = [shapes[value] for value in node.tops]
    allocated_shapes = top_shapes[1:] if node.in_place else top_shapes
    layer.params = [param.shape for param in node.params]
    layer.param_count = sum(map(math.prod, layer.params))
    element_count = layer.param_count + sum(map(math.prod, allocated_shapes))
    layer.memory_bytes = _FLOAT32_BYTES * element_count
    layer.flops = node.layer.count_flops(bottom_shapes, top_shapes)
    if node.params:
        layer.learning = any(map(node.layer.is_learnable, range(len(node.params))))


def _find_trouble(graph: Graph, node: Node) -> LayerTrouble | None:
    locations = (node.location, *node.location.iter_descendants()) if graph.errors else ()
    if any(location in graph.errors for location in locations):
        return "fault"
    return None if node.is_built else "not imported"


def _inherit_dynamic_axes(
    node: Node, shapes: Mapping[Value, Shape], dynamic_shapes: dict[Value, DynamicShape]
) -> None:
    """Give each top the dynamic axes of the first bottom that has the same shape.

    This is the estimate for a layer whose `reshape` cannot be probed.
    """
    by_shape = {
        shapes[bottom]: dynamic_shapes[bottom]
        for bottom in reversed(node.bottoms)
        if bottom in shapes
    }
    for top in node.tops:
        if shapes.get(top) in by_shape:
            dynamic_shapes[top] = by_shape[shapes[top]]


def _probe_dynamic_axes(
    node: Node, shapes: Mapping[Value, Shape], dynamic_shapes: dict[Value, DynamicShape]
) -> None:
    """Mark the axes of the tops that change when the bottoms' dynamic axes are doubled."""
    doubled_shapes = [
        tuple(
            2 * size if static_size is None else size
            for size, static_size in zip(shapes[bottom], dynamic_shapes[bottom])
        )
        for bottom in node.bottoms
    ]
    try:
        probed_shapes = node.infer_top_shapes(doubled_shapes)
    except CaffeError:  # The layer accepts only one size, so its tops are static.
        return
    if node.bottoms:
        for top, probed_shape in zip(node.tops, probed_shapes):
            dynamic_shapes[top] = tuple(
                size if size == probed_size else None
                for size, probed_size in zip(shapes[top], probed_shape)
            )
    for index, top in enumerate(node.tops):
        if index in node.layer.variable_tops:
            dynamic_shapes[top] = (None, *dynamic_shapes[top][1:])
