"""The blobs that inference writes to and reads from a test net."""

import math
from typing import NamedTuple

from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.analysis.heads import iter_heads_from_last
from caffe_lite.detection.architectures.analysis.inputs import find_inputs
from caffe_lite.detection.architectures.analysis.target_flow import LABEL_TOP_INDICES
from caffe_lite.detection.architectures.analysis.wiring import find_ancestors
from caffe_lite.detection.architectures.components import Proposals, RoIPooler
from caffe_lite.detection.architectures.layer_types import (
    BOX_LOSS_TYPES,
    PROPOSAL_TYPES,
    find_builtin_nodes,
    find_nodes,
)
from caffe_lite.errors import CaffeError
from caffe_lite.runtime.graph import Graph, Value

_IM_INFO_LENGTHS = (2, 3, 4, 6, 7)


class DetectorBlobs(NamedTuple):
    """The inputs of a detector, and the outputs of its last head."""

    image: Value
    im_info: Value | None
    """None for a net without an RPN, which takes `rois` as an input instead."""
    rois: Value
    probabilities: Value
    logits: Value
    deltas: Value | None


class RpnBlobs(NamedTuple):
    """The inputs of an RPN, and the tops of its proposal layer."""

    image: Value
    im_info: Value
    rois: Value
    scores: Value | None


def reject_training_net(graph: Graph) -> None:
    """Raise CaffeError at the first layer that only a training net has."""
    for node in find_nodes(graph, *LABEL_TOP_INDICES, "AnchorTargetLayer", *BOX_LOSS_TYPES):
        raise node.create_error("this is a training net; to detect, give its test.prototxt")


def find_detector_blobs(graph: Graph) -> DetectorBlobs:
    """Return the blobs of a two-stage detector's test net, or raise CaffeError if it is not one."""
    path = graph.definition.location.path
    reject_training_net(graph)
    head = next(iter_heads_from_last(graph), None)
    if head is None:
        if len(find_nodes(graph, *PROPOSAL_TYPES)) > 1:
            raise CaffeError(
                f"{path}: not a two-stage detector: no Softmax follows a RoI pooling layer. Run a "
                f"single-stage one as a Net, and read its outputs: {', '.join(graph.outputs)}"
            )
        raise CaffeError(
            f"{path}: not a detector: no Softmax follows a RoI pooling layer. An RPN alone is "
            "for --rpn-def and `caffe-lite rpn-generate`"
        )

    inputs = find_inputs(graph)
    rois = head.pooler.rois
    im_info = _find_im_info(graph, head.pooler, inputs)
    images = [value for value in inputs if value not in (im_info, rois)]
    if len(images) != 1 or not (im_info or rois in inputs):
        raise CaffeError(f"{path}: a detector's inputs are an image, then im_info or rois")
    return DetectorBlobs(images[0], im_info, rois, head.probabilities, head.logits, head.deltas)


def find_rpn_blobs(graph: Graph) -> RpnBlobs:
    """Return the blobs of a net with one proposal layer, or raise CaffeError for any other."""
    path = graph.definition.location.path
    nodes = find_nodes(graph, *PROPOSAL_TYPES)
    if len(nodes) != 1:
        raise CaffeError(f"{path}: an RPN has one proposal layer, but this net has {len(nodes)}")
    bottoms = nodes[0].bottoms
    images = [value for value in find_inputs(graph) if value not in bottoms[2:3]]
    if len(images) != 1 or len(bottoms) < 3:
        raise CaffeError(f"{path}: an RPN's inputs are an image and im_info")
    rois, *scores = nodes[0].tops
    return RpnBlobs(images[0], bottoms[2], rois, scores[0] if scores else None)


def _find_im_info(graph: Graph, pooler: RoIPooler, inputs: list[Value]) -> Value | None:
    """Return the input from which the proposal layer before `pooler` takes the image's size."""
    if proposal_nodes := find_builtin_nodes(graph, *PROPOSAL_TYPES):
        return Proposals(proposal_nodes[0]).im_info
    if pooler.rois in inputs:
        return None
    # A custom proposal layer may take im_info as any bottom, so its shape identifies it.
    shapes = {graph.declared_inputs[name]: shape for name, shape in graph.declared_shapes.items()}
    for node in {value.producer for value in inputs if value.producer}:
        shapes.update(zip(node.tops, node.infer_top_shapes([])))
    candidates = [value for value in inputs if _is_im_info_shape(shapes[value])]
    feature_ancestors = find_ancestors(pooler.features)
    return min(candidates, key=lambda value: value in feature_ancestors, default=None)


def _is_im_info_shape(shape: Shape) -> bool:
    """Return whether `shape` holds a few numbers for an image, rather than pixels or RoIs."""
    row_length = math.prod(shape[1:])
    return (row_length if row_length > 1 else math.prod(shape)) in _IM_INFO_LENGTHS
