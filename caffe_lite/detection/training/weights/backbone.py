"""The adaptation of a VGG's or ResNet's weights to a net that expresses it in another way."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from caffe_lite.detection.architectures.analysis.wiring import find_feature_ancestors
from caffe_lite.detection.architectures.checks.stride_positions import check_source_strides
from caffe_lite.detection.architectures.spec import DetectorSpec, analyze_graph
from caffe_lite.detection.training.weights.layer_names import (
    RESNET_CONV_NAME,
    RESNET_STEM_NAME,
    VGG_CONV_NAME,
    find_skipped_layers,
    get_norm_layer_names,
    parse_position,
)
from caffe_lite.detection.training.weights.pretrained import BATCH_NORM_EPS
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.proto.weights import LayerWeights, Weights, is_pretrained
from caffe_lite.runtime.graph import Graph, Node

_REINIT_ADVICE = (
    "Give weights of this net's architecture, or add --reinit to train from those that fit"
)


def adapt_backbone(graph: Graph, weights: Weights, reinit: bool) -> Weights:
    """Return `weights` with the backbone in the net's layer names and form.

    The graph's shapes must have been inferred.

    Raises:
        CaffeError: The net has its strides in other layers than the weights had or, unless
            `reinit` is True, its backbone is not the one that the weights hold.
    """
    stored = {layer.name: layer for layer in weights.layers if layer.blobs}
    stored_by_position = {parse_position(name): layer for name, layer in stored.items()}
    stored_by_position.pop(None, None)
    spec = analyze_graph(graph)
    sources = {}
    for node in spec.convolutions:
        name = node.layer.name
        if source := stored.get(name) or stored_by_position.get(parse_position(name)):
            sources[node] = source
    if not reinit:
        _check_complete(graph, weights, sources)
    check_source_strides(graph, sources, weights.origin)

    is_resnet = any(RESNET_CONV_NAME.fullmatch(node.layer.name) for node in sources)
    has_resnet_stem = is_resnet or is_pretrained(weights.origin)
    for node, source in sources.items():
        name = node.layer.name
        if RESNET_CONV_NAME.fullmatch(name) or (name == RESNET_STEM_NAME and has_resnet_stem):
            layers = _adapt_convolution(spec, node, source, weights, is_resnet=is_resnet)
            stored |= {layer.name: layer for layer in layers}
    return replace(weights, layers=list(stored.values()))


def _check_complete(graph: Graph, weights: Weights, sources: Mapping[Node, LayerWeights]) -> None:
    """Reject a backbone that has more convolutions than the weights, or skips stored ones.

    Renaming a layer is Caffe's way to reinitialize it, so a caffemodel may leave gaps.
    """
    is_converted = is_pretrained(weights.origin)
    used_names = {source.name for source in sources.values()}
    unused_names = [
        layer.name
        for layer in weights.layers
        if layer.blobs and parse_position(layer.name) and layer.name not in used_names
    ]
    naming_schemes = [
        pattern
        for pattern in (RESNET_CONV_NAME, VGG_CONV_NAME)
        if any(map(pattern.fullmatch, used_names))
    ]
    unloaded_nodes = [node for node in analyze_graph(graph).convolutions if node not in sources]
    missing_nodes = [
        node
        for node in unloaded_nodes
        if any(pattern.fullmatch(node.layer.name) for pattern in naming_schemes)
    ]
    if not is_converted:
        missing_nodes = [
            node for node in missing_nodes if RESNET_CONV_NAME.fullmatch(node.layer.name)
        ]
    elif min(len(unloaded_nodes), len(unused_names)) > len(used_names) > 0:
        missing_nodes = unloaded_nodes  # Few names match, so the net has another naming scheme.
    if missing_nodes:
        missing_names = format_list(node.layer.name for node in missing_nodes)
        raise missing_nodes[0].create_error(
            f"{weights.origin} has no weights for this layer, so only a part of the backbone "
            f"would be loaded (missing: {missing_names}). {_REINIT_ADVICE}"
        )

    skipped_names = find_skipped_layers(used_names, weights)
    if not (skipped_names and naming_schemes):
        return
    loaded_nodes = [node for node in sources if parse_position(node.layer.name)]
    has_renamed_layer = not find_feature_ancestors(loaded_nodes).isdisjoint(unloaded_nodes)
    if is_converted or not has_renamed_layer:
        raise CaffeError(
            f"{graph.definition.location.path} has no layers for {format_list(skipped_names)}, on "
            f"whose outputs the later layers of {weights.origin} were trained. {_REINIT_ADVICE}"
        )


def _find_consumer(node: Node, candidates: Collection[Node]) -> Node | None:
    return next((consumer for consumer in node.tops[0].consumers if consumer in candidates), None)


def _adapt_convolution(
    spec: DetectorSpec, node: Node, source: LayerWeights, weights: Weights, *, is_resnet: bool
) -> list[LayerWeights]:
    """Return the weights of a ResNet's convolution, and of the BatchNorm and Scale after it.

    The net may have a bias where the source has none or the reverse, and may have merged the
    BatchNorm into the Scale, or both into the convolution. The outputs stay the same.
    """
    stored_blobs = {layer.name: layer.blobs for layer in weights.layers}
    statistics, affine = (stored_blobs.get(name, []) for name in get_norm_layer_names(source.name))
    norm_node = _find_consumer(node, [batch_norm.node for batch_norm in spec.batch_norms])
    scale_node = _find_consumer(norm_node or node, spec.scale_layers)
    filters, *biases = source.blobs
    is_converted = is_pretrained(weights.origin)
    channel_shape = node.params[0].shape[:1]
    is_normalized = (
        len(statistics) == 3
        and len(affine) == 2
        and all(blob.shape == channel_shape for blob in (*biases, *statistics[:2], *affine))
    )

    if is_normalized and filters.shape == node.params[0].shape:
        # Caffe stores the mean and the variance multiplied by `factor`.
        mean, variance, factor = statistics
        bias = biases[0] if biases else np.zeros(channel_shape, np.float32)
        folds_into_convolution = is_resnet and not (norm_node or scale_node)
        if not folds_into_convolution:
            biases = [bias] if len(node.params) == 2 else []
        if not biases:  # BatchNorm subtracts the mean, so it can add the bias.
            mean = mean - bias * factor.ravel()[:1]
        if norm_node:
            if is_converted:
                if not scale_node:
                    raise norm_node.create_error(
                        f"{weights.origin} needs a Scale layer after this BatchNorm"
                    )
                net_eps = np.float32(norm_node.layer.spec.batch_norm_param.eps)
                variance = variance + (np.float32(BATCH_NORM_EPS) - net_eps)
            statistics = [mean, variance, factor]
        else:
            inverse_factor = 1 / factor.item() if factor.size == 1 and factor.any() else 0
            gain = affine[0] / np.sqrt(variance * inverse_factor + BATCH_NORM_EPS)
            shift = affine[1] - gain * mean * inverse_factor
            affine = [gain, shift]
            if folds_into_convolution:
                filters = filters * gain[:, None, None, None]
                biases = [shift + gain * sum(biases)]

    layers = [replace(source, name=node.layer.name, blobs=[filters, *biases])]
    name_suffix = node.layer.name.removeprefix("res")
    for next_node, blobs in ((norm_node, statistics), (scale_node, affine)):
        # With a caffemodel, a layer that was renamed is meant to be reinitialized.
        if next_node and blobs and (is_converted or next_node.layer.name.endswith(name_suffix)):
            layers.append(LayerWeights(next_node.layer.name, next_node.layer.type, blobs))
    return layers
