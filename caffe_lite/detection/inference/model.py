"""Loading of a test net with its trained weights and settings."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from caffe_lite.config import Config
from caffe_lite.detection.architectures.analysis.blobs import reject_training_net
from caffe_lite.detection.architectures.box_normalization import (
    convert_regressors,
    get_inference_form,
)
from caffe_lite.detection.architectures.checks.geometry import check_geometry
from caffe_lite.detection.architectures.checks.stride_positions import check_stride_positions
from caffe_lite.detection.architectures.components import select_builtin
from caffe_lite.detection.architectures.registry import complete_rpn_net, identify_architecture
from caffe_lite.detection.architectures.spec import analyze_definition, analyze_graph
from caffe_lite.detection.recipe import configure, warn_of_changed_preprocessing
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, LayerParameter
from caffe_lite.proto.weights import Weights, read_weights
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Node
from caffe_lite.runtime.net import Net

log = logging.getLogger("caffe_lite")


@dataclass(frozen=True)
class TrainedModel:
    """A test net's definition, its weights, and the result of `configure` for the two."""

    definition: NetDefinition
    weights: Weights
    cfg: Config

    def build_graph(self) -> Graph:
        """Return a new graph of the test net, with a copy of the settings."""
        return Graph(self.definition, Context(TEST, self.cfg.copy()))


def load_model(
    prototxt: PathLike | NetDefinition,
    weights: PathLike | Weights,
    base: Config | None = None,
    *,
    cfg_file: PathLike | None = None,
    overrides: Sequence[str] = (),
    rpn: NetDefinition | None = None,
) -> TrainedModel:
    """Read a test net and its weights, and resolve their settings as `configure` describes.

    `rpn` is the RPN that proposes for a Fast R-CNN net. Only it reveals whether weights without
    metadata are the MATLAB release's or py-faster-rcnn's.
    """
    definition, weights = _read_files(prototxt, weights)
    recipe = None
    if rpn and not weights.info.classes:
        recipe = identify_architecture(rpn, TEST).second_stage_settings
    cfg = configure(definition, TEST, weights, base, cfg_file, overrides, recipe)
    return TrainedModel(definition, weights, cfg)


def load_rpn_model(
    prototxt: PathLike | NetDefinition,
    weights: PathLike | Weights,
    base: Config | None = None,
    *,
    cfg_file: PathLike | None = None,
    overrides: Sequence[str] = (),
    ignore_pyramid: bool = False,
) -> TrainedModel:
    """Load an RPN's test net, or the RPN of a whole detector, like `load_model`.

    The net of the result ends in a proposal layer that outputs RoIs and scores. With
    `ignore_pyramid`, several TEST.SCALES are taken to be meant for a Fast R-CNN net that shares
    the user's settings, and the RPN keeps its own scale.
    """
    definition, weights = _read_files(prototxt, weights)
    definition = _extract_rpn(definition)
    model = load_model(definition, weights, base, cfg_file=cfg_file, overrides=overrides)
    if ignore_pyramid and len(model.cfg.TEST.SCALES) > 1:
        model.cfg.TEST.SCALES = configure(definition, TEST, weights).TEST.SCALES[:1]
    return model


def load_trained_weights(net: Net, weights: Weights) -> None:
    """Copy `weights` into a test net, and warn of settings that differ from their training's.

    Raises:
        CaffeError: If a layer gets no weights, a weight is not finite, or the net's anchors,
            RoI pooling or strides differ from those in training.
    """
    graph = net.graph
    converted = convert_regressors(weights, graph, get_inference_form(weights.info))
    if unloaded_nodes := find_unloaded_layers(graph, net.copy_from(converted)):
        names = format_list(node.layer.name for node in unloaded_nodes)
        raise unloaded_nodes[0].create_error(
            f"{weights.origin} has no weights for it (missing: {names}). A detector needs weights "
            "that were trained with the same layer names"
        )
    if layer_name := net.find_non_finite_layer():
        raise CaffeError(
            f"{weights.origin}: the weights of layer '{layer_name}' hold NaN or infinity, so the "
            "training that wrote them had diverged; use an earlier snapshot"
        )
    check_geometry(graph, weights.info, weights.origin)
    check_stride_positions(graph, weights)
    _warn_of_unused_rpn_settings(graph)
    warn_of_changed_preprocessing(graph.definition, weights, net.cfg)


def find_unloaded_layers(graph: Graph, copied_names: Collection[str]) -> list[Node]:
    """Return the layers with weights that were neither copied nor shared with a copied layer."""
    copied_nodes = [node for node in graph.nodes if node.layer.name in copied_names]
    loaded_ids = {id(blob) for node in copied_nodes for blob in node.layer.blobs}
    return [node for node in graph.nodes if not loaded_ids.issuperset(map(id, node.layer.blobs))]


def _read_files(
    prototxt: PathLike | NetDefinition, weights: PathLike | Weights
) -> tuple[NetDefinition, Weights]:
    """Return the definition and the weights, reading each that is a path."""
    return (
        prototxt if isinstance(prototxt, NetDefinition) else NetDefinition.read(prototxt),
        weights if isinstance(weights, Weights) else read_weights(weights),
    )


def _warn_of_unused_rpn_settings(graph: Graph) -> None:
    keys = [key for key in graph.context.cfg.get_changed_values() if key.startswith("TEST.RPN_")]
    for proposals in select_builtin(analyze_graph(graph).proposal_layers):
        if keys and proposals.layer.fixed_settings:
            message = f"this layer has its own settings, not {', '.join(keys)}"
            log.warning("%s", proposals.node.create_error(message))


def _extract_rpn(definition: NetDefinition) -> NetDefinition:
    """Return the net up to its first proposal layer, with a top for the proposals' scores."""
    # The strict graph also reports errors in the layers that are about to be dropped.
    reject_training_net(Graph(definition, Context(TEST, Config())))
    definition = complete_rpn_net(definition)
    spec = analyze_definition(definition, TEST)
    if len(spec.proposal_layers) > 1 and not spec.roi_poolers:
        raise CaffeError(f"{definition.location.path} has several proposal layers; run it as a Net")
    index = spec.graph.nodes.index(spec.proposal_layers[0].node)
    *layers, (message, location) = definition.select_layers(TEST)[: index + 1]
    proposal_layer = LayerParameter()
    proposal_layer.CopyFrom(message)
    if len(proposal_layer.top) == 1:
        proposal_layer.top.append("(scores)")
    layers.append((proposal_layer, location))
    return definition.with_layers(layers, definition.get_input_shapes())
