"""A net's weights: their creation, their sharing by name, and their loading."""

from dataclasses import dataclass, field

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.proto.weights import (
    LayerWeights,
    Weights,
    extract_inline_weights,
    is_shape_compatible,
)
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.context import derive_rng_key
from caffe_lite.runtime.fillers import generate_filler_values
from caffe_lite.runtime.graph import Graph, Node


@dataclass
class Parameter:
    """One weight blob, which several layers may share."""

    blob: Blob
    owner: Node
    """The first layer that uses the blob."""
    multipliers: dict[str, float] = field(default_factory=dict)
    """The `lr_mult` and `decay_mult`, if any of those layers sets them."""

    @property
    def lr_mult(self) -> float:
        return self.multipliers.get("lr_mult", 1.0)

    @property
    def decay_mult(self) -> float:
        return self.multipliers.get("decay_mult", 1.0)


def get_param_keys(node: Node) -> list[object]:
    """Return a key for each weight blob of a node. Layers that share a blob have equal keys."""
    names = dict(enumerate(spec.name for spec in node.layer.spec.param))
    return [names.get(index) or (node, index) for index in range(len(node.params))]


def create_parameters(graph: Graph) -> list[Parameter]:
    """Create and fill each layer's `blobs`, and return them in a solver state's order."""
    parameters: dict[object, Parameter] = {}
    for node in graph.nodes:
        blobs = node.layer.blobs
        for index, key in enumerate(get_param_keys(node)):
            if index == len(blobs):  # A user's layer has already created its blobs.
                shape = node.params[index].shape
                blobs.append(Blob.zeros(graph.context, shape, is_activation=False))
            if key not in parameters:
                parameters[key] = Parameter(blobs[index], node)
                _apply_filler(node, index)
            parameter = parameters[key]
            _merge_multipliers(parameter, node, index)
            # A user's layer may have kept a reference to the blob that is replaced here.
            blobs[index].values = parameter.blob.values
            blobs[index].gradients = parameter.blob.gradients
            blobs[index] = parameter.blob
    definition = graph.definition
    copy_weights(graph, extract_inline_weights(definition.message, definition.location.path))
    return list(parameters.values())


def _apply_filler(node: Node, index: int) -> None:
    layer = node.layer
    param = node.params[index]
    if param.filler.type != "constant" or param.filler.value != 0:
        rng_key = derive_rng_key(layer.context.seed, layer.name, index)
        layer.blobs[index].values.assign(generate_filler_values(param.filler, param.shape, rng_key))


def _merge_multipliers(parameter: Parameter, node: Node, index: int) -> None:
    """Add the multipliers that `node` sets, which must agree with those of earlier layers."""
    param_specs = node.layer.spec.param
    multipliers = {
        name: getattr(param_specs[index], name)
        for name in ("lr_mult", "decay_mult")
        if index < len(param_specs) and param_specs[index].HasField(name)
    }
    if not node.layer.is_learnable(index):
        multipliers["lr_mult"] = 0.0
    for name, multiplier in multipliers.items():
        first_multiplier = parameter.multipliers.setdefault(name, multiplier)
        if first_multiplier != multiplier:
            message = (
                f"shared param '{get_param_keys(node)[index]}' has {name} {first_multiplier:g} "
                f"where it is first used, but {multiplier:g} here"
            )
            raise node.create_error(message, "param", index)


def copy_weights(graph: Graph, weights: Weights) -> list[str]:
    """Copy `weights` into the layers with matching names, and return those names.

    Raises:
        PrototxtError: The shapes of one layer do not match. Nothing has been copied.
    """
    nodes_by_name = {node.layer.name: node for node in graph.nodes if node.params}
    matches: list[tuple[Node, list[np.ndarray]]] = []
    for stored_layer in weights.layers:
        node = nodes_by_name.get(stored_layer.name)
        if not (node and stored_layer.blobs):
            continue
        if mismatch := describe_shape_mismatch(_get_shapes(node), stored_layer, weights.origin):
            advice = "Change the layer to match, or rename it to train it from its fillers"
            raise node.create_error(f"{mismatch}. {advice}", "num_output")
        matches.append((node, stored_layer.blobs))
    for node, arrays in matches:
        for blob, array in zip(node.layer.blobs, arrays):
            blob.values.assign(array.reshape(blob.shape))
    return [node.layer.name for node, _ in matches]


def share_weights(graph: Graph, source_graph: Graph) -> None:
    """Make layers use the weight values, but not the gradients, of the same-named source layers."""
    sources = {node.layer.name: node for node in source_graph.nodes if node.params}
    matches = [
        (node, sources[node.layer.name])
        for node in graph.nodes
        if node.params and node.layer.name in sources
    ]
    for node, source in matches:
        if _get_shapes(node) != _get_shapes(source):
            mismatch = _format_mismatch(_get_shapes(node), _get_shapes(source), "the other net")
            raise node.create_error(f"{mismatch}, so the weights cannot be shared", "num_output")
    for node, source in matches:
        for blob, source_blob in zip(node.layer.blobs, source.layer.blobs):
            blob.values = source_blob.values


def describe_shape_mismatch(
    expected_shapes: list[Shape], stored_layer: LayerWeights, origin: str
) -> str | None:
    """Return why weights from the file `origin` do not fit `expected_shapes`, or else None."""
    stored_shapes = [blob.shape for blob in stored_layer.blobs]
    if are_shapes_compatible(stored_shapes, expected_shapes):
        return None
    return _format_mismatch(expected_shapes, stored_shapes, origin)


def are_shapes_compatible(stored_shapes: list[Shape], expected_shapes: list[Shape]) -> bool:
    """Return whether there is one stored array for each expected shape, and each fits it."""
    if len(stored_shapes) != len(expected_shapes):
        return False
    return all(map(is_shape_compatible, stored_shapes, expected_shapes))


def _get_shapes(node: Node) -> list[Shape]:
    return [blob.shape for blob in node.layer.blobs]


def _format_mismatch(expected_shapes: list[Shape], actual_shapes: list[Shape], origin: str) -> str:
    expected = " and ".join(map(str, expected_shapes))
    actual = " and ".join(map(str, actual_shapes))
    return f"weight shape mismatch: the layer has {expected}, but {origin} holds {actual}"
