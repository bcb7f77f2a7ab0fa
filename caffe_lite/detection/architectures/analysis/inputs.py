"""A net's inputs, and their roles according to the layers that read them."""

import enum
from collections.abc import Iterator

from caffe_lite.detection.architectures.layer_types import (
    PROPOSAL_TYPES,
    ROI_POOLING_TYPES,
    find_nodes,
    get_layer_type,
)
from caffe_lite.runtime.graph import Graph, Node, Value


class InputRole(enum.Enum):
    """The content that a net expects in one of its inputs."""

    IM_INFO = enum.auto()
    ROIS = enum.auto()
    GT_BOXES = enum.auto()
    DATA = enum.auto()
    """Images or features: any other input that is the first bottom of a layer."""
    LABELS = enum.auto()
    """Labels, box targets or loss weights: an input that is the first bottom of no layer."""


_ROLES_BY_USE = {
    ("AnchorTargetLayer", 1): InputRole.GT_BOXES,
    ("AnchorTargetLayer", 2): InputRole.IM_INFO,
    ("ProposalTargetLayer", 0): InputRole.ROIS,
    ("ProposalTargetLayer", 1): InputRole.GT_BOXES,
    **{(layer_type, 2): InputRole.IM_INFO for layer_type in PROPOSAL_TYPES},
    **{(layer_type, 1): InputRole.ROIS for layer_type in ROI_POOLING_TYPES},
}
"""Roles by (layer type, bottom index)."""


def find_inputs(graph: Graph) -> list[Value]:
    """Return the values that a caller may fill: the inputs, and constant DummyData tops."""
    inputs = [graph.latest_values[name] for name in graph.inputs]
    for node in find_nodes(graph, "DummyData"):
        fillers = node.layer.spec.dummy_data_param.data_filler
        if all(filler.type == "constant" for filler in fillers):  # These are filled only once.
            inputs += node.tops
    return inputs


def find_input_layers(graph: Graph) -> list[Node]:
    """Return the Input and RoIDataLayer nodes, then the DummyData nodes that provide im_info."""
    dummy_nodes = [
        node
        for node in find_nodes(graph, "DummyData")
        if InputRole.IM_INFO in map(get_input_role, node.tops)
    ]
    return find_nodes(graph, "Input", "RoIDataLayer") + dummy_nodes


def get_input_role(value: Value) -> InputRole:
    """Return the role of the input `value`."""
    uses = list(_iter_uses(value))
    for use in uses:
        if use in _ROLES_BY_USE:
            return _ROLES_BY_USE[use]
    is_first_bottom = any(bottom_index == 0 for _, bottom_index in uses)
    return InputRole.DATA if is_first_bottom else InputRole.LABELS


def _iter_uses(value: Value) -> Iterator[tuple[str, int]]:
    """Yield (layer type, bottom index) for each consumer, through layers that compute nothing."""
    for node in value.consumers:
        if node.layer.type in ("Reshape", "Split", "Silence"):
            for top in node.tops:
                yield from _iter_uses(top)
        else:
            yield get_layer_type(node.layer.spec), node.bottoms.index(value)
