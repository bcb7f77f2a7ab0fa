"""A net's layers, their connections and their shapes. A graph needs no data and no device."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from caffe_lite.backends.device import Shape
from caffe_lite.errors import CaffeError, LayerError, format_suggestion
from caffe_lite.fileio.limits import describe_invalid_shape
from caffe_lite.proto.locations import PrototxtError, SourceLocation, raise_collected_errors
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import PHASE_NAMES
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.fillers import check_filler
from caffe_lite.runtime.layer import Layer, Param, PlaceholderLayer
from caffe_lite.runtime.module_search import list_module_directories
from caffe_lite.runtime.registry import build_layer

_MAX_EXPLAINED_ERRORS = 100
"""Later errors get no hint, because finding the cause of a missing bottom scans the whole net."""


@dataclass(eq=False)
class Value:
    """One version of a blob. Each in-place layer produces a new value with the same name."""

    name: str
    producer: "Node | None" = None
    loss_weight: float = 0.0
    consumers: list["Node"] = field(default_factory=list)

    @property
    def is_source(self) -> bool:
        """Whether this is an input, or the top of a layer without bottoms."""
        return not (self.producer and self.producer.bottoms)


@dataclass(eq=False, repr=False)
class Node:
    """A layer and its connections."""

    layer: Layer
    location: SourceLocation
    bottoms: list[Value] = field(default_factory=list)
    tops: list[Value] = field(default_factory=list)
    params: list[Param] = field(default_factory=list)
    """The layer's weight declarations, as of the latest `Graph.infer_shapes`."""

    @property
    def is_built(self) -> bool:
        """Whether the layer is a real one, and not a placeholder."""
        return not isinstance(self.layer, PlaceholderLayer)

    @property
    def in_place(self) -> bool:
        """Whether the first top overwrites the first bottom."""
        return bool(self.bottoms and self.tops) and self.bottoms[0].name == self.tops[0].name

    def infer_top_shapes(self, bottom_shapes: list[Shape]) -> list[Shape]:
        """Return the shape of each top, or raise a PrototxtError if the bottoms do not fit."""
        with self.annotate_errors(bottom_shapes):
            top_shapes = self.layer.reshape(bottom_shapes)[: len(self.tops)]
            for top, shape in zip(self.tops, top_shapes):
                if error := describe_invalid_shape(shape):
                    raise LayerError(f"top '{top.name}': {error}")
        return top_shapes

    def create_error(self, message: str, field: str = "", index: int = 0) -> PrototxtError:
        """Return an error that names this layer and the line of occurrence `index` of `field`."""
        location = self.location.find_field(field, index)
        return PrototxtError(location, f"layer '{self.layer.name}': {message}")

    def annotate_errors(self, bottom_shapes: Iterable[Shape]) -> AbstractContextManager[None]:
        """Return a context that adds the location and the bottoms' origins to a LayerError.

        Running out of memory on the net's device is reported in the same way. `bottom_shapes` is
        iterated only after an error, so it may be lazy. The context can be entered repeatedly.
        """
        return _ErrorAnnotator(self, bottom_shapes)


class _ErrorAnnotator:
    """A class instead of a `contextmanager`, which is too slow for each layer of each pass."""

    def __init__(self, node: Node, bottom_shapes: Iterable[Shape]) -> None:
        self._node = node
        self._bottom_shapes = bottom_shapes

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        node = self._node
        if isinstance(error, MemoryError) and node.layer.context.has_device:
            error = LayerError(node.layer.ops.describe_out_of_memory())
        if isinstance(error, LayerError):
            lines = [str(error), *map(_describe_bottom, node.bottoms, self._bottom_shapes)]
            raise node.create_error("\n".join(lines), error.field) from error.__cause__


class Graph:
    """The layers of `definition` that are included in the context's phase and in `state`.

    All errors are collected and raised together. A `lenient` graph raises none: it keeps them in
    `errors`, and has a placeholder for each layer that cannot be built.

    Attributes:
        nodes: The layers, in execution order.
        declared_inputs: The values of the prototxt's `input` fields, by name.
        declared_shapes: The shapes of those inputs, by name.
        latest_values: The last value of each blob, by name, in order of first appearance.
        errors: The error messages, by location.
        analyses: A cache for higher packages' analyses of this graph, keyed by the result's type.
    """

    def __init__(
        self, definition: NetDefinition, context: Context, state: Any = None, lenient: bool = False
    ) -> None:
        self.definition = definition
        self.context = context
        self.state = state
        self.lenient = lenient
        self.errors = dict(definition.location.unknown_fields)
        self.analyses: dict[type, Any] = {}
        context.force_backward = definition.message.force_backward
        context.module_directories = list_module_directories(definition.location.path)
        self.declared_shapes = definition.get_input_shapes()
        self.declared_inputs = {name: Value(name) for name in self.declared_shapes}
        self.latest_values = dict(self.declared_inputs)
        self.nodes: list[Node] = []
        for spec, location in definition.select_layers(context.phase, state):
            self._add_node(spec, location)
        if self.errors and not lenient:
            self.infer_shapes(row_count=1)  # Raises the errors together with any shape errors.

    @property
    def inputs(self) -> list[str]:
        """The names of the blobs that the caller fills."""
        input_nodes = [node for node in self.nodes if node.layer.tops_are_inputs]
        return [*self.declared_inputs, *(top.name for node in input_nodes for top in node.tops)]

    @property
    def outputs(self) -> list[str]:
        """The sorted names of the blobs whose last value no layer reads."""
        return sorted(name for name, value in self.latest_values.items() if not value.consumers)

    def infer_shapes(
        self, input_shapes: Mapping[str, Shape] | None = None, row_count: int | None = None
    ) -> dict[Value, Shape]:
        """Return the shape of every value, and set each node's `params`.

        A lenient graph omits the shapes that cannot be inferred.

        Args:
            input_shapes: Replacement shapes for inputs, and for the tops of data layers and
                placeholders, by blob name.
            row_count: The number of rows of data-dependent tops. The default is their capacity.
        """
        unused_shapes = dict(input_shapes or {})
        if row_count is None and any(node.layer.is_user_defined for node in self.nodes):
            row_count = 1  # Such a layer may have one row until its `forward` resizes the tops.
        shapes = {}
        for index, (name, value) in enumerate(self.declared_inputs.items()):
            shapes[value] = unused_shapes.pop(name, self.declared_shapes[name])
            if message := describe_invalid_shape(shapes[value]):
                location = self.definition.location.find_field("input", index)
                raise CaffeError(f"{location}: input '{name}': {message}")
        for node in self.nodes:
            try:
                shapes |= _infer_node_shapes(node, shapes, row_count)
            except PrototxtError as error:
                self._add_error(error)
            if not (node.bottoms and node.is_built):
                for top in node.tops:
                    if top.name in unused_shapes:
                        shapes[top] = unused_shapes.pop(top.name)
        self._check_weight_names()
        if not self.lenient:
            errors = self.errors
            self.errors = {}
            raise_collected_errors(errors)
        if unused_shapes:
            source_names = [value.name for value in shapes if value.is_source]
            raise CaffeError(
                f"{self.definition.location.path}: '{next(iter(unused_shapes))}' is not an input "
                f"of this net. The inputs are: {', '.join(source_names)}"
            )
        return shapes

    def _add_node(self, spec: Any, location: SourceLocation) -> None:
        layer, layer_errors = build_layer(spec, location, self.definition, self.context)
        node = Node(layer, location)
        self.nodes.append(node)
        for error in layer_errors:
            self._add_error(node.create_error(str(error), error.field))
        for field_name, blob_role in (("loss_weight", "top"), ("propagate_down", "bottom")):
            if len(getattr(spec, field_name)) not in (0, len(getattr(spec, blob_role))):
                message = f"give {field_name} once for each {blob_role}, or not at all"
                self._add_error(node.create_error(message, field_name))
        self._connect_bottoms(node)
        self._connect_tops(node)

    def _connect_bottoms(self, node: Node) -> None:
        for index, name in enumerate(node.layer.spec.bottom):
            if name not in self.latest_values:
                message = self._describe_missing_bottom(name)
                self._add_error(node.create_error(message, "bottom", index))
                self.latest_values[name] = Value(name)
            value = self.latest_values[name]
            node.bottoms.append(value)
            value.consumers.append(node)
        producer = node.bottoms[0].producer if node.bottoms else None
        if producer and (conflict := node.layer.describe_conflict_with(producer.layer)):
            self._add_error(node.create_error(conflict, "bottom"))

    def _connect_tops(self, node: Node) -> None:
        layer = node.layer
        spec = layer.spec
        loss_weights = spec.loss_weight or [float(layer.is_loss)]
        rereads_first_bottom = bool(spec.bottom) and spec.bottom[0] in spec.bottom[1:]
        any_top_may_be_in_place = layer.is_user_defined or not node.is_built
        for index, name in enumerate(spec.top):
            has_bottom_name = spec.bottom[index : index + 1] == [name]
            earlier = self.latest_values.get(name)
            if has_bottom_name and (index == 0 or any_top_may_be_in_place):
                if rereads_first_bottom or not layer.works_in_place:
                    message = f"this {spec.type} layer cannot work in place; rename top '{name}'"
                    self._add_error(node.create_error(message, "top", index))
            elif earlier and (earlier.producer or name in self.declared_inputs):
                origin = _describe_node(earlier.producer) if earlier.producer else "an input"
                message = f"top '{name}' is already produced by {origin}"
                self._add_error(node.create_error(message, "top", index))
            loss_weight = loss_weights[index] if index < len(loss_weights) else 0.0
            self.latest_values[name] = Value(name, node, loss_weight)
            node.tops.append(self.latest_values[name])

    def _describe_missing_bottom(self, name: str) -> str:
        message = f"bottom '{name}' is not an input or the top of an earlier layer."
        if len(self.errors) > _MAX_EXPLAINED_ERRORS:
            return message
        for spec in self.definition.message.layer:
            if name in spec.top and name not in spec.bottom:
                phase = PHASE_NAMES[self.context.phase]
                reason = f"is left out in {phase}" if spec.include or spec.exclude else "is later"
                return f"{message} Layer '{spec.name}', which produces it, {reason}."
        return message + format_suggestion(name, self.latest_values)

    def _check_weight_names(self) -> None:
        """Check that layers with weights have unique names, and shared params equal shapes."""
        nodes_by_name: dict[str, Node] = {}
        shared_shapes: dict[str, Shape] = {}
        for node in self.nodes:
            if not node.params:
                continue
            first_node = nodes_by_name.setdefault(node.layer.name, node)
            if first_node is not node:
                message = (
                    f"the layer at {first_node.location} has this name too; weights are stored by "
                    "layer name, so rename one of the layers"
                )
                self._add_error(node.create_error(message, "name"))
            for index, (spec, param) in enumerate(zip(node.layer.spec.param, node.params)):
                if spec.name and shared_shapes.setdefault(spec.name, param.shape) != param.shape:
                    message = (
                        f"shared param '{spec.name}' has shape {shared_shapes[spec.name]} where it "
                        f"is first used, but {param.shape} here"
                    )
                    self._add_error(node.create_error(message, "param", index))

    def _add_error(self, error: PrototxtError) -> None:
        if self.errors.setdefault(error.location, error.description) != error.description:
            # Locations hash by identity, so a copy is the key of a second error at one location.
            self.errors[replace(error.location)] = error.description


def _infer_node_shapes(
    node: Node, shapes: Mapping[Value, Shape], row_count: int | None
) -> dict[Value, Shape]:
    """Return the shapes of the node's tops, where they can be inferred, and set its `params`."""
    if not all(bottom in shapes for bottom in node.bottoms):
        return {}
    bottom_shapes = [shapes[bottom] for bottom in node.bottoms]
    if not node.is_built:
        return {node.tops[0]: bottom_shapes[0]} if node.in_place else {}
    top_shapes = dict(zip(node.tops, node.infer_top_shapes(bottom_shapes)))
    with node.annotate_errors(bottom_shapes):
        params = node.layer.declare_params(bottom_shapes)
        _check_params(node.layer, params)
    node.params = params
    for index, top in enumerate(node.tops):
        if row_count is not None and index in node.layer.variable_tops:
            top_shapes[top] = (row_count, *top_shapes[top][1:])
    return top_shapes


def _check_params(layer: Layer, params: list[Param]) -> None:
    block_count = len(layer.spec.param)
    if block_count > len(params):
        message = f"the layer has {block_count} param blocks for {len(params)} weight blobs"
        raise LayerError(message, "param")
    for index, param in enumerate(params):
        if error := describe_invalid_shape(param.shape):
            raise LayerError(f"params[{index}]: {error}")
        if not math.prod(param.shape):
            raise LayerError(f"params[{index}], of shape {param.shape}, would be empty")
        check_filler(param.filler, param.shape, param.filler_field)


def _describe_node(node: Node) -> str:
    return f"layer '{node.layer.name}' at {node.location}"


def _describe_bottom(bottom: Value, shape: Shape) -> str:
    origin = f", from {_describe_node(bottom.producer)}" if bottom.producer else ""
    return f"  bottom '{bottom.name}' is {shape}{origin}"
