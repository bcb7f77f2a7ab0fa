"""The MATLAB release of Faster R-CNN.

Its prototxts declare inputs where py-faster-rcnn's have Python layers, because MATLAB code computes
the targets and proposals. This module adds equivalent layers, so that other code sees a whole net.
"""

from collections.abc import Iterable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from caffe_lite.detection.architectures.analysis.cell_grids import trace_cell_grids
from caffe_lite.detection.architectures.analysis.wiring import (
    find_producer,
    find_source,
    find_weight_layers,
    get_num_output,
)
from caffe_lite.detection.architectures.base import Architecture
from caffe_lite.detection.architectures.faster_rcnn import RPN_ONLY_SETTINGS
from caffe_lite.detection.architectures.layer_types import (
    MATLAB_MODULE,
    ROI_POOLING_TYPES,
    find_nodes,
)
from caffe_lite.detection.architectures.outline import NetOutline, build_outline_graph
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.proto.locations import SourceLocation, raise_collected_errors
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, TRAIN, LayerParameter
from caffe_lite.runtime.graph import Graph, Node, Value

if TYPE_CHECKING:  # It imports OpenCV, which `inspect` does not need.
    from caffe_lite.imaging.transforms import ImageScaling

_IMAGE_SETTINGS = {"MATLAB_BOXES": True, "PIXEL_MEANS": [128] * 3}
_RPN_TRAINING_SETTINGS = RPN_ONLY_SETTINGS | {
    "TRAIN.RPN_NORMALIZE_TARGETS": True,
    "TRAIN.RPN_NORMALIZE_TARGETS_PRECOMPUTED": False,
}
# The numbers of bottoms of the classification loss and of the box loss.
_RPN_LOSS_BOTTOM_COUNTS = ([3, 3],)
_FAST_RCNN_LOSS_BOTTOM_COUNTS = ([2, 3], [2, 4])
_IM_INFO_SHAPE = (1, 7)


class MatlabFasterRcnn(Architecture):
    """The nets with that release's box loss and no Python layer, or with the layers added here.

    Its Fast R-CNN test net cannot be distinguished from py-faster-rcnn's, and does not match.
    """

    name = "matlab"
    uses_py_faster_rcnn_config = False
    uses_solver_max_iter = True
    has_rpn_label_weights = True
    proposes_in_original_pixels = True
    second_stage_settings = MappingProxyType(_IMAGE_SETTINGS)

    def matches_net(self, outline: NetOutline) -> bool:
        layers = outline.layers
        modules = {layer.python_param.module for layer in layers if layer.type == "Python"}
        has_loss = any(layer.type == "SmoothL1Loss" and len(layer.bottom) == 3 for layer in layers)
        return modules <= {MATLAB_MODULE} and (has_loss or outline.has_any("ProposalLayer"))

    def get_implied_settings(self, outline: NetOutline) -> dict[str, Any]:
        trains_rpn = outline.is_training and not outline.has_roi_pooling
        return _IMAGE_SETTINGS | (_RPN_TRAINING_SETTINGS if trains_rpn else {})

    def complete_training_net(self, definition: NetDefinition, state: Any) -> NetDefinition:
        layer_types = {layer.type for layer, _ in definition.select_layers(TRAIN, state)}
        if "Python" in layer_types or "SmoothL1Loss" not in layer_types:
            return definition
        return _add_data_layers(_build_valid_graph(definition, TRAIN, state))

    def complete_rpn_net(self, definition: NetDefinition) -> NetDefinition:
        if NetOutline(definition, TEST).has_proposal_layer:
            return definition
        return _add_proposal_layer(_build_valid_graph(definition, TEST))

    def make_im_info(self, scaling: "ImageScaling", length: int) -> np.ndarray:
        return scaling.make_matlab_im_info()


def _build_valid_graph(definition: NetDefinition, phase: int, state: Any = None) -> Graph:
    graph = build_outline_graph(definition, phase, state)
    if graph.errors:
        graph.infer_shapes(row_count=1)  # This adds the shape errors to the report.
        raise_collected_errors(graph.errors)
    return graph


def _add_data_layers(graph: Graph) -> NetDefinition:
    """Replace a training net's inputs with a RoIDataLayer and, for an RPN, an anchor layer."""
    definition = graph.definition
    losses = find_nodes(graph, "SoftmaxWithLoss") + find_nodes(graph, "SmoothL1Loss")
    poolers = find_nodes(graph, *ROI_POOLING_TYPES)
    image_name, label_names = _identify_training_inputs(graph, losses, poolers)
    classifier = find_producer(losses[0].bottoms[0], "Pooling")
    if classifier is None or classifier not in find_weight_layers(graph):
        raise losses[0].create_error(
            "the first bottom must be the scores of an InnerProduct or Convolution layer"
        )

    nodes = [node for node in graph.nodes if not node.layer.tops_are_inputs]
    data_layer = _make_python_layer(
        "input-data",
        "RoIDataLayer",
        bottoms=[],
        tops=[image_name, *label_names] if poolers else [image_name, "im_info", "gt_boxes"],
        param_str=f"num_classes: {get_num_output(classifier) if poolers else 2}",
    )
    layers = [(data_layer, definition.location.find_field("input"))]
    if poolers:
        return definition.with_layers(layers + _get_located_layers(nodes), {})

    # The anchors' labels take their size from the scores, so their consumers must come later.
    early_nodes = [
        node
        for node in nodes[: nodes.index(classifier) + 1]
        if not any(find_source(value).name in label_names for value in node.bottoms)
    ]
    target_layer = _make_python_layer(
        "rpn-data",
        "AnchorTargetLayer",
        bottoms=[classifier.tops[0].name, "gt_boxes", "im_info"],
        tops=label_names,
        param_str=_format_feat_stride(graph, classifier),
    )
    layers += _get_located_layers(early_nodes)
    layers.append((target_layer, classifier.location))
    layers += _get_located_layers(node for node in nodes if node not in early_nodes)
    return definition.with_layers(layers, {})


def _identify_training_inputs(
    graph: Graph, losses: list[Node], poolers: list[Node]
) -> tuple[str, list[str]]:
    """Return the name of the image input, and the other inputs' in the order of a layer's tops."""
    label_values = [pooler.bottoms[1] for pooler in poolers[:1]]
    label_values += [value for loss in losses for value in loss.bottoms[1:]]
    label_names = [find_source(value).name for value in label_values]
    image_names = [name for name in graph.inputs if name not in label_names]
    expected_counts = _FAST_RCNN_LOSS_BOTTOM_COUNTS if poolers else _RPN_LOSS_BOTTOM_COUNTS
    has_known_losses = [len(loss.bottoms) for loss in losses] in expected_counts
    if not has_known_losses or len(image_names) != 1 or len(graph.inputs) != 1 + len(label_names):
        raise CaffeError(
            f"{graph.definition.location.path}: a training net without a RoIDataLayer must have "
            "the MATLAB release's inputs, each read by a loss or by RoI pooling: data, labels, "
            "labels_weights, bbox_targets and bbox_loss_weights for an RPN, and rois in place of "
            f"labels_weights for Fast R-CNN. This net has: {format_list(graph.inputs) or 'none'}"
        )
    return image_names[0], label_names


def _add_proposal_layer(graph: Graph) -> NetDefinition:
    """Append a proposal layer to an RPN whose outputs are its probabilities and its deltas."""
    outputs_by_type: dict[str, Value] = {}
    for name in graph.outputs:
        if producer := find_producer(graph.latest_values[name]):
            outputs_by_type[producer.layer.type] = graph.latest_values[name]
    probabilities = outputs_by_type.get("Softmax") or outputs_by_type.get("Sigmoid")
    deltas = outputs_by_type.get("Convolution")
    if not (probabilities and deltas and len(graph.inputs) == 1 and len(graph.outputs) == 2):
        raise CaffeError(
            f"{graph.definition.location.path}: not an RPN's test net, which has a ProposalLayer "
            "or, as in the MATLAB release, takes an image and ends in a Softmax and a box regressor"
        )
    classifier = find_producer(probabilities, "Softmax", "Sigmoid")
    assert classifier is not None

    proposal_layer = _make_python_layer(
        "proposal",
        "ProposalLayer",
        bottoms=["by_anchor", deltas.name, "im_info"],
        tops=["rois"],
        param_str=_format_feat_stride(graph, classifier),
    )
    channel_count = graph.infer_shapes()[classifier.tops[0]][1]
    reshape_layer = LayerParameter(
        name="by_anchor",
        type="Reshape",
        bottom=[probabilities.name],
        top=["by_anchor"],
        reshape_param={"shape": {"dim": [0, channel_count, -1, 0]}},
    )
    layers = _get_located_layers(graph.nodes)
    layers += [(reshape_layer, classifier.location), (proposal_layer, classifier.location)]
    return graph.definition.with_layers(layers, graph.declared_shapes | {"im_info": _IM_INFO_SHAPE})


def _get_located_layers(nodes: Iterable[Node]) -> list[tuple[Any, SourceLocation]]:
    return [(node.layer.spec, node.location) for node in nodes]


def _make_python_layer(
    name: str, class_name: str, *, bottoms: list[str], tops: list[str], param_str: str
) -> Any:
    python = {"module": MATLAB_MODULE, "layer": class_name, "param_str": param_str}
    return LayerParameter(name=name, type="Python", bottom=bottoms, top=tops, python_param=python)


def _format_feat_stride(graph: Graph, classifier: Node) -> str:
    """Return the param_str that gives the stride of the RPN `classifier`'s feature map."""
    shapes = graph.infer_shapes()
    raise_collected_errors(graph.errors)
    grid = trace_cell_grids(graph, shapes).get(classifier.tops[0])
    if grid is None or grid.strides[0] != grid.strides[1]:
        raise classifier.create_error(
            "anchors require a feature map with the same stride in height and in width"
        )
    return f"feat_stride: {float(grid.strides[0]):g}"
