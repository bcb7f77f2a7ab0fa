"""The translation of a py-faster-rcnn net and its weights into torchvision's FasterRCNN."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.models.detection import FasterRCNN

from benchmarks.runners.base import Model
from benchmarks.runners.torchvision_modules import (
    ConvReLU,
    FixedAnchors,
    FlatLinear,
    PositionSensitiveHead,
    Residual,
    RoIFeatures,
    RPNHead,
    Stage,
    WithinChannelLRN,
)
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.proto.schema import TRAIN, get_enum_name
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Node, Value

Parameters = dict[Node, list[np.ndarray]]
"""The weights and the bias of each Convolution and InnerProduct."""

_BOX_CODER_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_OHEM_ROI_COUNT = 128
"""torchvision has no OHEM, so it samples as many RoIs as OHEM would keep."""


def to_exclusive_boxes(boxes: np.ndarray) -> np.ndarray:
    """Convert (M, 4) boxes that include x2 and y2, as Caffe's do, to torchvision's in float32."""
    return np.asarray(boxes + np.array([0, 0, 1, 1]), np.float32)


def build_faster_rcnn(model: Model, device: Any, dtype: Any, *, is_training: bool) -> Any:
    """Build the torchvision equivalent of `model`, which takes BGR images from 0 to 255.

    For training the weights are float32, and a lower `dtype` requires autocast.
    """
    cfg = model.cfg
    graph = Graph(model.solver.net, Context(TRAIN, cfg))
    spec = analyze_graph(graph)
    (proposals,) = spec.proposal_layers
    pooler = spec.roi_poolers[0]
    is_position_sensitive = pooler.node.layer.type == "PSROIPooling"
    (regressor,) = spec.find_foldable_box_regressors()
    (classifier,) = spec.classifiers
    features = _find_common_ancestor(pooler.features, proposals.deltas)
    *rpn_nodes, rpn_regressor = _find_path(features, proposals.deltas)
    rpn_classifier = _find_path(rpn_regressor.bottoms[0], proposals.node.bottoms[0])[0]

    stored_blobs = {layer.name: layer.blobs for layer in model.weights.layers}
    parameters = {node: _fold_normalization(node, stored_blobs) for node in spec.weight_layers}
    parameters[rpn_classifier] = list(map(_to_single_logit, parameters[rpn_classifier]))
    bin_count = int(np.prod(pooler.layer.pooled_size)) if is_position_sensitive else 1
    parameters[regressor] = [_scale_deltas(array, bin_count) for array in parameters[regressor]]

    head_input = features if is_position_sensitive else pooler.node.tops[0]
    head = Stage(
        _convert_nodes(_find_path(head_input, regressor.bottoms[0]), parameters),
        _convert_nodes([classifier, regressor], parameters),
        dtype,
    )
    rpn_head = RPNHead(
        _convert_nodes(rpn_nodes, parameters),
        _convert_nodes([rpn_classifier, rpn_regressor], parameters),
        dtype,
    )
    base_anchors = torch.tensor(to_exclusive_boxes(proposals.layer.base_anchors), device=device)
    settings = cfg.TRAIN if is_training else cfg.TEST
    faster_rcnn = FasterRCNN(
        _build_backbone(_find_path(graph.nodes[0].tops[0], features), parameters, dtype),
        min_size=settings.SCALES[0],
        max_size=settings.MAX_SIZE,
        size_divisible=1,
        image_mean=torch.tensor(cfg.PIXEL_MEANS.ravel(), dtype=torch.float32, device=device),
        image_std=torch.ones(3, device=device),
        rpn_anchor_generator=FixedAnchors(base_anchors, int(proposals.layer.feat_stride)),
        rpn_head=rpn_head,
        rpn_pre_nms_top_n_train=cfg.TRAIN.RPN_PRE_NMS_TOP_N,
        rpn_post_nms_top_n_train=cfg.TRAIN.RPN_POST_NMS_TOP_N,
        rpn_pre_nms_top_n_test=cfg.TEST.RPN_PRE_NMS_TOP_N,
        rpn_post_nms_top_n_test=cfg.TEST.RPN_POST_NMS_TOP_N,
        rpn_nms_thresh=settings.RPN_NMS_THRESH,
        rpn_batch_size_per_image=cfg.TRAIN.RPN_BATCHSIZE,
        box_head=nn.Identity() if is_position_sensitive else head,
        box_predictor=nn.Identity(),
        box_nms_thresh=cfg.TEST.NMS,
        box_batch_size_per_image=max(cfg.TRAIN.BATCH_SIZE, 0) or _OHEM_ROI_COUNT,
        bbox_reg_weights=_BOX_CODER_WEIGHTS,
    )
    faster_rcnn.roi_heads.box_roi_pool = _convert_pooler(pooler.layer, head)
    faster_rcnn.rpn.min_size = settings.RPN_MIN_SIZE
    weight_dtype = torch.float32 if is_training else dtype
    return faster_rcnn.to(device, weight_dtype, memory_format=torch.channels_last).train(
        is_training
    )


# Graph traversal


def _is_residual_sum(node: Node) -> bool:
    return node.layer.type == "Eltwise"


def _list_ancestors(value: Value) -> list[Value]:
    """Return `value` and its ancestors, closest first, skipping the inside of residual blocks."""
    node = value.producer
    if not (node and node.bottoms):
        return [value]
    parent = _find_common_ancestor(*node.bottoms) if _is_residual_sum(node) else node.bottoms[0]
    return [value, *_list_ancestors(parent)]


@functools.cache
def _find_common_ancestor(first: Value, second: Value) -> Value:
    second_ancestors = set(_list_ancestors(second))
    return next(value for value in _list_ancestors(first) if value in second_ancestors)


def _find_path(start: Value, end: Value) -> list[Node]:
    """Return the nodes from `start` to `end`, in which its sum stands for each residual block."""
    values = itertools.takewhile(lambda value: value is not start, _list_ancestors(end))
    return [value.producer for value in values if value.producer][::-1]


# Weights


def _fold_normalization(node: Node, stored_blobs: dict[str, list[np.ndarray]]) -> list[np.ndarray]:
    """Return the weights and bias with any following BatchNorm and Scale folded in, for speed."""
    weights, *biases = stored_blobs[node.layer.name]
    bias = biases[0] if biases else np.zeros(len(weights))
    consumer = node.tops[0].consumers[0]
    while consumer.layer.type in ("BatchNorm", "Scale"):
        if consumer.layer.type == "Scale":
            scale, shift = stored_blobs[consumer.layer.name]
        else:
            mean_sum, variance_sum, divisor = stored_blobs[consumer.layer.name]
            scale = (variance_sum / divisor + consumer.layer.spec.batch_norm_param.eps) ** -0.5
            shift = -mean_sum / divisor * scale
        weights = (weights.T * scale).T
        bias = bias * scale + shift
        consumer = consumer.tops[0].consumers[0]
    return [weights, bias]


def _to_single_logit(array: np.ndarray) -> np.ndarray:
    """Convert the RPN's two-class parameters to those of torchvision's one objectness logit."""
    background, foreground = np.split(array, 2)
    return foreground - background


def _scale_deltas(array: np.ndarray, bin_count: int) -> np.ndarray:
    """Convert a box regressor's parameters to the units of torchvision's box coder."""
    factors = np.repeat(_BOX_CODER_WEIGHTS, bin_count)
    return (array.T * np.resize(factors, len(array))).T


# Modules


def _build_backbone(nodes: list[Node], parameters: Parameters, dtype: Any) -> Any:
    backbone = nn.Sequential()
    # Pooling is outside the Stages, as torch.compile would recompile it for odd and even sizes.
    for is_pooling, group in itertools.groupby(nodes, lambda node: node.layer.type == "Pooling"):
        modules = _convert_nodes(list(group), parameters)
        backbone.extend(modules if is_pooling else [Stage(modules, [], dtype)])
    backbone.out_channels = 0  # It is required, but only used to create default heads.
    return backbone


def _convert_pooler(layer: Any, head: Stage) -> Any:
    if layer.type == "PSROIPooling":
        return PositionSensitiveHead(head, layer.pooled_size[0], layer.spatial_scale)
    if layer.type == "ROIAlign":
        pooler = torchvision.ops.RoIAlign(
            layer.pooled_size, layer.spatial_scale, layer.sampling_ratio
        )
        return RoIFeatures(pooler)
    return RoIFeatures(torchvision.ops.RoIPool(layer.pooled_size, layer.spatial_scale))


def _convert_nodes(nodes: list[Node], parameters: Parameters) -> list[Any]:
    modules: list[Any] = []
    for node in nodes:
        spec = node.layer.spec
        if spec.type in ("BatchNorm", "Scale"):  # These are folded into the weights.
            continue
        if spec.type == "ReLU" and isinstance(modules[-1], nn.Conv2d):
            modules[-1] = ConvReLU(modules[-1])
            continue
        if spec.type == "Dropout" and not spec.dropout_param.scale_train:
            # torch's dropout always scales. The inverse factor commutes with the preceding ReLU.
            for parameter in modules[-2].parameters():
                parameter.detach().mul_(1 - spec.dropout_param.dropout_ratio)
        modules.append(_convert_node(node, parameters))
    return modules


def _convert_node(node: Node, parameters: Parameters) -> Any:
    layer: Any = node.layer
    spec = layer.spec
    if node in parameters:
        return _convert_weight_layer(layer, *parameters[node])
    if _is_residual_sum(node):
        block_input = _find_common_ancestor(*node.bottoms)
        shortcut, branch = sorted((_find_path(block_input, end) for end in node.bottoms), key=len)
        return Residual(_convert_nodes(shortcut, parameters), _convert_nodes(branch, parameters))
    if spec.type == "ReLU":
        return nn.ReLU(inplace=True)
    if spec.type == "Dropout":
        return nn.Dropout(spec.dropout_param.dropout_ratio)
    if spec.type == "LRN" and get_enum_name(spec.lrn_param, "norm_region") == "WITHIN_CHANNEL":
        return WithinChannelLRN(spec.lrn_param)
    if spec.type == "Pooling":
        method = get_enum_name(spec.pooling_param, "pool")
        if method == "MAX":
            return nn.MaxPool2d(*_get_window_pairs(layer), ceil_mode=layer.rounds_up)
        if method == "AVE" and spec.pooling_param.global_pooling:
            return nn.AdaptiveAvgPool2d(1)
    raise node.create_error(f"the torchvision model has no equivalent of this {spec.type} layer")


def _get_window_pairs(layer: Any) -> list[tuple[int, int]]:
    """Return the kernel size, stride, padding and dilation, each as (height, width)."""
    return list(zip(layer.kernel_window[::2], layer.kernel_window[1::2]))


def _convert_weight_layer(layer: Any, weights: np.ndarray, bias: np.ndarray) -> Any:
    output_count, input_count = weights.shape[:2]
    if layer.spec.type == "Convolution":
        module = nn.Conv2d(input_count, output_count, *_get_window_pairs(layer), device="meta")
    else:
        module = FlatLinear(input_count, output_count, device="meta")
    is_trainable = all(param.lr_mult for param in layer.spec.param)
    module.weight = nn.Parameter(torch.tensor(weights, dtype=torch.float32), is_trainable)
    module.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32), is_trainable)
    return module
