"""Loading the initial weights into a training net, and filling the layers that have none."""

import logging
from dataclasses import replace

import numpy as np

from caffe_lite.detection.architectures.box_normalization import (
    DeltaStatistics,
    convert_regressors,
    find_regressors_to_convert,
)
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.model import find_unloaded_layers
from caffe_lite.detection.training.checks.custom_targets import record_custom_target_encoding
from caffe_lite.detection.training.weights.backbone import adapt_backbone
from caffe_lite.detection.training.weights.shared_classes import SharedClasses
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.schema import FillerParameter
from caffe_lite.proto.weights import Weights, is_pretrained
from caffe_lite.runtime.context import derive_rng_key
from caffe_lite.runtime.fillers import generate_filler_values
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.parameters import describe_shape_mismatch

log = logging.getLogger("caffe_lite")

IMAGENET_PIXEL_STD = 58
"""The standard deviation of ImageNet's pixels, on a scale of 0 to 255."""
_MAX_LISTED_LAYERS = 20


def select_compatible_weights(
    graph: Graph, weights: Weights, shared_classes: SharedClasses, reinit: bool
) -> Weights:
    """Return the layers of `weights` that can be copied into the net, with the backbone adapted.

    The heads in `shared_classes` are omitted, and with `reinit` so is any layer of another shape.

    Raises:
        CaffeError: Without `reinit`, a layer's shapes differ. The message lists all such layers.
    """
    weights = adapt_backbone(graph, weights, reinit)
    nodes = {node.layer.name: node for node in graph.nodes if node.params}
    layers = [layer for layer in weights.layers if layer.name not in shared_classes]
    mismatches = {}
    for layer in layers:
        if layer.blobs and layer.name in nodes:
            shapes = [param.shape for param in nodes[layer.name].params]
            if mismatch := describe_shape_mismatch(shapes, layer, weights.origin):
                mismatches[layer.name] = nodes[layer.name].create_error(mismatch, "num_output")
    if mismatches and not reinit:
        advice = "Add --reinit to reinitialize these layers, or change them to match"
        raise CaffeError("\n".join([*map(str, mismatches.values()), advice]))
    if mismatches:
        log.info(
            "These layers have another shape in %s, so they are reinitialized: %s",
            weights.origin,
            format_list(mismatches),
        )
    return replace(weights, layers=[layer for layer in layers if layer.name not in mismatches])


def record_target_encoding(graph: Graph, info: ModelInfo) -> None:
    """Record in `info` how the net's built-in and custom layers encode their training targets."""
    for node in graph.nodes:
        node.layer.record_training_info(info)
    record_custom_target_encoding(graph, info)


def load_for_training(
    net: Net, weights: Weights, shared_classes: SharedClasses, form: ModelInfo
) -> None:
    """Copy the result of `select_compatible_weights` and the rows of `shared_classes` into `net`.

    The box regressors are converted to `form`, which describes the net's training targets.
    """
    if is_pretrained(weights.origin) and np.any(net.cfg.PIXEL_STDS != 1):
        raise CaffeError(
            f"{weights.origin} is converted for pixels that are not divided by PIXEL_STDS; unset "
            "PIXEL_STDS"
        )
    copied_names = net.copy_from(convert_regressors(weights, net.graph, form))
    if not copied_names:
        stored_names = format_list(layer.name for layer in weights.layers if layer.blobs)
        raise CaffeError(
            f"{weights.origin} has no layer in common with {net.graph.definition.location.path}. "
            f"The file holds {stored_names}"
        )
    log.info("Loaded %d layers from %s", len(copied_names), weights.origin)
    shared_classes.copy_into(net, form)
    unloaded_names = [
        node.layer.name
        for node in find_unloaded_layers(net.graph, copied_names)
        if node.layer.name not in shared_classes
    ]
    if unloaded_names:
        log.info(
            "Not in that file, so initialized by their fillers: %s",
            format_list(unloaded_names, _MAX_LISTED_LAYERS),
        )
    for head, (old, new) in find_regressors_to_convert(net.graph, weights.info, form).items():
        if head.layer.name in copied_names:
            old_form = _describe_form(old)
            if not weights.info.box_form:
                old_form = "unmarked, so taken as folded like py-faster-rcnn's snapshots"
            log.info(
                "Box regressor '%s' is %s; it is now %s for training",
                head.layer.name,
                old_form,
                _describe_form(new),
            )


def fill_zero_layers(net: Net, filler_type: str | None) -> None:
    """Initialize all-zero weights and empty BatchNorm statistics, which prevent learning.

    Raises:
        CaffeError: The net has such a layer, and `filler_type` is None.
    """
    _fill_zero_weights(net, filler_type)
    for batch_norm in analyze_graph(net.graph).batch_norms:
        _, variance, factor = (blob.values for blob in batch_norm.node.layer.blobs)
        if batch_norm.layer.use_global_stats and not factor.read_host().any():
            if filler_type is None:
                raise batch_norm.node.create_error(
                    "use_global_stats is set but there are no statistics, so the layer would "
                    "multiply by 1 / sqrt(eps). Give --weights that hold them, or --init msra"
                )
            variance.assign(np.ones(variance.shape))
            factor.assign(np.ones(factor.shape))


def _fill_zero_weights(net: Net, filler_type: str | None) -> None:
    spec = analyze_graph(net.graph)
    zero_nodes = [
        node for node in spec.linear_layers if not node.layer.blobs[0].values.read_host().any()
    ]
    if not zero_nodes:
        return
    names = format_list((node.layer.name for node in zero_nodes), _MAX_LISTED_LAYERS)
    if filler_type is None:
        raise zero_nodes[0].create_error(
            f"the weights are all zero, so the net cannot learn (all such layers: {names}). Start "
            "from ImageNet with --weights (for VGG16, --weights hf:timm/vgg16.tv_in1k), or from "
            "random values with --init msra"
        )
    # MSRA preserves a signal's variance, and that of pixels is enough to make training diverge.
    # Scaling down only the first layer would make its updates huge, so all convolutions share it.
    reads_pixels = zero_nodes[0] is spec.linear_layers[0]
    scaled_nodes = [node for node in zero_nodes if reads_pixels and node in spec.convolutions]
    input_std = IMAGENET_PIXEL_STD / net.cfg.PIXEL_STDS.mean()
    filler = FillerParameter(type=filler_type)
    for node in zero_nodes:
        blob = node.layer.blobs[0]
        rng_key = derive_rng_key(net.context.seed, node.layer.name, "init")
        gain = input_std ** (-1 / len(scaled_nodes)) if node in scaled_nodes else 1
        blob.values.assign(generate_filler_values(filler, blob.shape, rng_key) * gain)
    log.info("Filled at random (%s): %s", filler_type, names)


def _describe_form(statistics: DeltaStatistics) -> str:
    return "folded" if statistics == DeltaStatistics() else "normalized"
