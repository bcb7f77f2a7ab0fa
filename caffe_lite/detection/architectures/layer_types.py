"""The layer types that detectors consist of, and lookup of a graph's nodes by type."""

from typing import Any

from caffe_lite.runtime.graph import Graph, Node

ROI_POOLING_TYPES = ("ROIPooling", "ROIAlign", "CropAndResize", "PSROIPooling")
PROPOSAL_TYPES = ("ProposalLayer", "Proposal")
CLASS_LOSS_TYPES = ("SoftmaxWithLoss", "SoftmaxWithLossOHEM")
BOX_LOSS_TYPES = ("SmoothL1Loss", "SmoothL1LossOHEM")
UPSAMPLING_TYPES = ("Deconvolution", "CuDNNDeconvolution")
CHANNEL_POOLING_TYPES = ("Pooling", "PSROIPooling")
"""The pooling types that commute with scaling and shifting each channel."""
MATLAB_MODULE = "matlab"
"""The `python_param.module` of the layers that are added to the MATLAB release's nets."""


def get_layer_type(layer_message: Any) -> str:
    """Return the type of a LayerParameter or, for a Python layer, its class name."""
    is_python = layer_message.type == "Python"
    return str(layer_message.python_param.layer if is_python else layer_message.type)


def has_layer_type(node: Node, *layer_types: str) -> bool:
    """Return whether the `get_layer_type` of `node` is among `layer_types`."""
    return get_layer_type(node.layer.spec) in layer_types


def is_builtin(node: Node) -> bool:
    """Return whether `node` holds a built-in layer, whose attributes can be read.

    A user's Python layer may have the class name of a built-in one, but none of its attributes.
    """
    return node.is_built and not node.layer.is_user_defined


def is_matlab_layer(node: Node) -> bool:
    """Return whether `node` was added to a net of the MATLAB release."""
    return bool(node.layer.spec.python_param.module == MATLAB_MODULE)


def find_nodes(graph: Graph, *layer_types: str) -> list[Node]:
    """Return the built-in and custom nodes of `layer_types`, in graph order."""
    return [node for node in graph.nodes if has_layer_type(node, *layer_types)]


def find_builtin_nodes(graph: Graph, *layer_types: str) -> list[Node]:
    """Return the built-in nodes of `layer_types`, in graph order."""
    return [node for node in find_nodes(graph, *layer_types) if is_builtin(node)]
