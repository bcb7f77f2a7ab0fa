"""A prediction of what `Net.copy_from` does with a weights file, made without building the net.

The field names of the dataclasses and the statuses appear in `inspect`'s JSON output.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from caffe_lite.errors import format_list, format_suggestion
from caffe_lite.inspection.summary import NetSummary, format_shape
from caffe_lite.proto.weights import LayerWeights, Weights
from caffe_lite.runtime.graph import Graph, Node
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.parameters import describe_shape_mismatch, get_param_keys

MatchStatus = Literal["loads", "shared", "missing", "does not fit", "unknown", "unused"]
"""`unknown` means that the layer's shapes are unknown, and `unused` that no layer of the net
takes the stored blobs. docs/inspecting.md describes them all."""


@dataclass
class LayerMatch:
    """The status of one layer of the net or of the file."""

    name: str
    status: MatchStatus
    remarks: list[str] = field(default_factory=list)


@dataclass
class WeightMatches:
    """The net's layers that have weights, followed by the file's unused layers."""

    layers: list[LayerMatch]

    @property
    def mismatched_names(self) -> list[str]:
        """The names of the layers whose stored shapes differ from the net's."""
        return [layer.name for layer in self.layers if layer.status == "does not fit"]

    @property
    def is_accepted(self) -> bool:
        """Whether `copy_from` accepts the file."""
        return not self.mismatched_names


class _ParamSource(NamedTuple):
    layer_name: str
    blob: np.ndarray


def match_weights(graph: Graph, summary: NetSummary, weights: Weights) -> WeightMatches:
    """Match the layers of `weights` by name with those of `graph`, which `summary` describes."""
    stored_layers = [layer for layer in weights.layers if layer.blobs]
    nodes = {node.layer.name: node for node in graph.nodes if node.params}
    unknown_names = {layer.name for layer in summary.layers if layer.params is None} - nodes.keys()
    mismatches = {}
    for stored in stored_layers:
        if stored.name in nodes and not _has_matching_shapes(nodes[stored.name], stored):
            mismatches[stored.name] = _describe_mismatch(nodes[stored.name], stored)
    # Layers are copied in the file's order, so the last one that writes a shared blob wins.
    param_sources = {
        key: _ParamSource(stored.name, blob)
        for stored in stored_layers
        if stored.name in nodes and stored.name not in mismatches
        for key, blob in zip(get_param_keys(nodes[stored.name]), stored.blobs)
    }
    stored_by_name = {stored.name: stored for stored in stored_layers}
    unused_layers = {
        name: stored
        for name, stored in stored_by_name.items()
        if name not in nodes and name not in unknown_names
    }

    matches = []
    net_layers = {node.layer.name: node.layer for node in graph.nodes}
    for name, layer in net_layers.items():
        if name in mismatches:
            matches.append(LayerMatch(name, "does not fit", [mismatches[name]]))
        elif name in nodes:
            matches.append(
                _match_layer(nodes[name], stored_by_name.get(name), param_sources, unused_layers)
            )
        elif name in unknown_names and name in stored_by_name:
            matches.append(LayerMatch(name, "unknown", _describe_contents(stored_by_name[name])))
        elif name in unknown_names and type(layer).declare_params is not Layer.declare_params:
            matches.append(LayerMatch(name, "unknown", ["not in the file"]))
    for name, stored in unused_layers.items():
        reason = (
            "the net's layer has no weights" if name in net_layers else "the net has no such layer"
        )
        matches.append(LayerMatch(name, "unused", [reason, *_describe_contents(stored)]))
    return WeightMatches(matches)


def _match_layer(
    node: Node,
    stored: LayerWeights | None,
    param_sources: dict[object, _ParamSource],
    unused_layers: dict[str, LayerWeights],
) -> LayerMatch:
    """Match a layer that is either absent from the file or stored with the right shapes."""
    name = node.layer.name
    keys = get_param_keys(node)
    remarks = []
    for index, key in enumerate(keys):
        source = param_sources.get(key)
        if source is None or source.layer_name == name:
            continue
        if not stored:
            remarks.append(f"param '{key}' comes from '{source.layer_name}'")
        elif not np.array_equal(source.blob.ravel(), stored.blobs[index].ravel(), equal_nan=True):
            remarks.append(
                f"param '{key}' is then overwritten by '{source.layer_name}', which differs"
            )
    if all(key in param_sources for key in keys):
        remarks += _describe_anomalies([param_sources[key].blob for key in keys])
        return LayerMatch(name, "loads" if stored else "shared", remarks)

    filler = node.params[0].filler
    is_zero = keys[0] not in param_sources and filler.type == "constant" and filler.value == 0
    remarks.append(f"not in the file, so {'all zero' if is_zero else 'initialized by its filler'}")
    candidates = [
        other.name for other in unused_layers.values() if _has_matching_shapes(node, other)
    ]
    if suggestion := format_suggestion(name, candidates) or format_suggestion(name, unused_layers):
        remarks[-1] += f".{suggestion}"
    elif candidates:
        remarks.append(f"unused layers of the same shapes: {format_list(candidates, 3)}")
    return LayerMatch(name, "missing", remarks)


def _has_matching_shapes(node: Node, stored: LayerWeights) -> bool:
    return not describe_shape_mismatch([param.shape for param in node.params], stored, "")


def _describe_mismatch(node: Node, stored: LayerWeights) -> str:
    has_same_count = len(node.params) == len(stored.blobs)
    difference = "other shapes" if has_same_count else "another number of blobs"
    expected = ", ".join(format_shape(param.shape) for param in node.params)
    return f"{difference}: the net needs {expected}; {_describe_stored_shapes(stored)}"


def _describe_contents(stored: LayerWeights) -> list[str]:
    return [_describe_stored_shapes(stored), *_describe_anomalies(stored.blobs)]


def _describe_stored_shapes(stored: LayerWeights) -> str:
    return f"the file holds {', '.join(format_shape(blob.shape) for blob in stored.blobs)}"


def _describe_anomalies(blobs: list[np.ndarray]) -> list[str]:
    # A bias of zeros is normal, so only the first blob is checked for zeros.
    remarks = [] if blobs[0].any() else ["the weights are all zero"]
    for index, blob in enumerate(blobs):
        if non_finite_count := blob.size - np.count_nonzero(np.isfinite(blob)):
            remarks.append(
                f"blob {index} is NaN or infinite in {non_finite_count:,} of {blob.size:,} elements"
            )
    return remarks
