"""The settings that a net's layers imply, which py-faster-rcnn and its forks keep in YAML files."""

import math
from typing import Any

from caffe_lite.detection.architectures.analysis.heads import AGNOSTIC_DELTA_COUNT
from caffe_lite.detection.architectures.analysis.wiring import count_outputs
from caffe_lite.detection.architectures.components import select_builtin
from caffe_lite.detection.architectures.layer_types import (
    ROI_POOLING_TYPES,
    UPSAMPLING_TYPES,
    has_layer_type,
)
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.detection.architectures.registry import identify_architecture
from caffe_lite.detection.architectures.spec import DetectorSpec, analyze_definition
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.graph import Graph

HYPERPARAMETER_KEYS = (
    "TRAIN.BG_THRESH_LO",
    "TRAIN.RPN_NORMALIZE_TARGETS",
    "TRAIN.RPN_PRE_NMS_TOP_N",
    "TRAIN.RPN_POST_NMS_TOP_N",
)
"""The implied settings that a published recipe chose, but that its net does not require."""

_PROBE_IMAGE_SIZE = 1024
"""A height and width that is a multiple of any feature stride."""


def infer_implied_settings(definition: NetDefinition, phase: int) -> dict[str, Any]:
    """Return the settings of the net's architecture, and those that its layers require, by key."""
    outline = NetOutline(definition, phase)
    settings = identify_architecture(definition, phase).get_implied_settings(outline)
    if outline.is_training:
        settings = _adapt_to_training_layers(settings, analyze_definition(definition, phase))
    if outline.has_any(*UPSAMPLING_TYPES):
        size_multiple = _infer_size_multiple(analyze_definition(definition, phase).graph)
        if size_multiple > 1:
            settings["TRAIN.SCALE_MULTIPLE_OF"] = size_multiple
            settings["TEST.SCALE_MULTIPLE_OF"] = size_multiple
    return settings


def _adapt_to_training_layers(recipe: dict[str, Any], spec: DetectorSpec) -> dict[str, Any]:
    """Return `recipe` with the changes that the net's layers require in any architecture."""
    settings = dict(recipe)
    if any(data.layer.feeds_rpn for data in select_builtin(spec.data_layers)):
        settings["TRAIN.IMS_PER_BATCH"] = 1  # This includes a frozen or custom RPN.
    if spec.ohem_annotators:
        settings |= {"TRAIN.BATCH_SIZE": -1, "TRAIN.BG_THRESH_LO": 0.0}
    if spec.ohem_samplers:
        settings |= {"TRAIN.USE_OHEM": True, "TRAIN.BG_THRESH_LO": 0.0}
    if _has_agnostic_regressor(spec):
        settings["TRAIN.AGNOSTIC"] = True

    # A custom layer may ignore the settings that normalize box targets.
    is_end_to_end = spec.anchor_levels and spec.roi_samplers
    if is_end_to_end and all(sampler.is_builtin for sampler in spec.roi_samplers):
        settings["TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED"] = True
    if not all(component.is_builtin for component in spec.anchor_levels + spec.proposal_layers):
        settings.pop("TRAIN.RPN_NORMALIZE_TARGETS", None)
    return settings


def _has_agnostic_regressor(spec: DetectorSpec) -> bool:
    """Return whether a training net has one box regressor for several object classes."""
    delta_counts = set(map(count_outputs, spec.regressors))
    box_class_counts = {sampler.layer.num_classes for sampler in select_builtin(spec.roi_samplers)}
    class_counts = set(map(count_outputs, spec.classifiers))
    class_counts |= {data.layer.num_classes for data in select_builtin(spec.data_layers)}
    has_agnostic_boxes = delta_counts == {AGNOSTIC_DELTA_COUNT} and box_class_counts <= {2}
    return has_agnostic_boxes and min(class_counts, default=0) > 2


def _infer_size_multiple(graph: Graph) -> int:
    """Return the stride of the coarsest map that is upsampled and, uncropped, joined to another."""
    declared_shapes = graph.infer_shapes()
    images = [
        value for value, shape in declared_shapes.items() if value.is_source and len(shape) == 4
    ]
    if not images:
        return 1
    image = images[0]
    probe_shape = (*declared_shapes[image][:2], _PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE)
    shapes = graph.infer_shapes({image.name: probe_shape})

    # For each feature map, the largest stride from which it was upsampled since the last Crop.
    upsampled_strides = {image: 1}
    size_multiple = 1
    for node in graph.nodes:
        strides = [upsampled_strides[value] for value in node.bottoms if value in upsampled_strides]
        if not strides or has_layer_type(node, *ROI_POOLING_TYPES):
            continue
        stride = 1 if has_layer_type(node, "Crop") else max(strides)
        if has_layer_type(node, *UPSAMPLING_TYPES) and node.bottoms[0] in shapes:
            size_ratio = _PROBE_IMAGE_SIZE / max(shapes[node.bottoms[0]][-1], 1)
            stride = max(stride, int(2 ** round(math.log2(size_ratio))))
        if has_layer_type(node, "Concat", "Eltwise"):
            size_multiple = max(size_multiple, stride)
        upsampled_strides |= dict.fromkeys(node.tops, stride)
    return size_multiple
