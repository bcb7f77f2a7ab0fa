"""Construction of a training net's graph, and the checks of that graph before training starts."""

import logging
import statistics

import numpy as np

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.detection.architectures.components import DataLayer, select_builtin
from caffe_lite.detection.architectures.registry import complete_training_net
from caffe_lite.detection.architectures.spec import DetectorSpec, analyze_definition, analyze_graph
from caffe_lite.detection.training.checks.rpn_batches import check_batch_support
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.evaluation.anchor_coverage import COVERAGE_IOU_THRESHOLDS, compute_anchor_coverage
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.ranks import world
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

log = logging.getLogger("caffe_lite")

_MIN_GOOD_COVERAGE = 0.8
"""If the anchors cover a smaller fraction of the objects, fitting them is recommended."""


def analyze_training_net(definition: SolverDefinition, cfg: Config) -> DetectorSpec:
    """Return the analysis of a solver's net that `configure` has already cached.

    Raises:
        CaffeError: The prototxt has errors, which are thus reported before any data is opened.
    """
    state = definition.message.train_state
    spec = analyze_definition(definition.net, TRAIN, state)
    # The analysis uses the default settings, under which a net that needs a size multiple always
    # has shape errors. A data layer with an error is not built, and so looks like a custom one.
    if spec.graph.errors and (cfg.TRAIN.SCALE_MULTIPLE_OF == 1 or spec.has_custom_data_layer):
        # A strict graph raises the errors that remain under `cfg`.
        context = Context(TRAIN, cfg, imports_user_code=False)
        Graph(complete_training_net(definition.net, state), context, state)
    return spec


def build_training_graph(definition: SolverDefinition, cfg: Config) -> Graph:
    """Return the graph of a net that is trained on a dataset, with a copy of `cfg`.

    Raises:
        CaffeError: The net cannot be trained with these settings.
    """
    state = definition.message.train_state
    graph = Graph(complete_training_net(definition.net, state), Context(TRAIN, cfg.copy()), state)
    spec = analyze_graph(graph)
    _check_batch_size(graph)
    if not any(top.loss_weight for node in graph.nodes for top in node.tops):
        raise CaffeError(f"{graph.definition.location.path}: the net has no loss to train with")
    _warn_about_batch_norms(spec)
    _check_exact_gradient(spec)
    _check_anchor_levels(spec)
    _check_fork_settings(spec)
    return graph


def build_custom_data_graph(definition: SolverDefinition, cfg: Config) -> Graph:
    """Return the graph of a net whose data a user's Python layer reads, with a copy of `cfg`."""
    path = definition.net.location.path
    if world.size > 1:
        raise CaffeError(
            f"{path} is fed by a Python layer of your own, which would give every rank the same "
            "data. Train it in one process"
        )
    graph = Graph(definition.net, Context(TRAIN, cfg.copy()), definition.message.train_state)
    if not analyze_graph(graph).has_custom_data_layer:
        raise CaffeError(f"{path} has no Python layer that reads its data, so it needs a dataset")
    return graph


def get_data_layer(graph: Graph) -> DataLayer:
    """Return the built-in RoIDataLayer of a training net, and raise unless there is exactly one."""
    data_layers = analyze_graph(graph).data_layers
    if len(data_layers) != 1:
        raise CaffeError(
            f"{graph.definition.location.path}: a training net needs one RoIDataLayer, and this "
            f"has {len(data_layers)}. Does the solver name the test net?"
        )
    (data_layer,) = data_layers
    if not data_layer.is_builtin:
        raise data_layer.node.create_error(
            "this RoIDataLayer is your own and reads its own data, so it takes no dataset. Train "
            "without one, or use module 'roi_data_layer.layer'",
            "module",
        )
    return data_layer


def log_anchor_coverage(graph: Graph, dataset: Dataset) -> None:
    """Log how well an RPN's anchors cover the objects, and warn about images without anchors."""
    levels = select_builtin(analyze_graph(graph).anchor_levels)
    if not levels:
        return
    train_cfg = graph.context.cfg.TRAIN
    coverage = compute_anchor_coverage(
        dataset,
        [level.layer for level in levels],
        short_side=statistics.median_high(train_cfg.SCALES),
        max_size=train_cfg.MAX_SIZE,
    )
    is_poor = np.mean(coverage.best_ious >= COVERAGE_IOU_THRESHOLDS[0]) < _MIN_GOOD_COVERAGE
    advice = ". `caffe-lite new` fits them to the data" if is_poor else ""
    log.info("%s%s", coverage.format_summary(), advice)
    if coverage.examples_without_anchors:
        log.warning(
            "no anchor fits inside these images, so the RPN learns nothing from them: %s. "
            "Add smaller scales or an allowed_border at %s",
            format_list(str(example.image_path) for example in coverage.examples_without_anchors),
            levels[0].node.location.find_field("param_str"),
        )


def _check_batch_size(graph: Graph) -> None:
    data_layer = get_data_layer(graph)
    train_cfg = graph.context.cfg.TRAIN
    if data_layer.layer.feeds_rpn:
        check_batch_support(graph, data_layer.node)
    elif train_cfg.BATCH_SIZE > 0 and train_cfg.BATCH_SIZE % train_cfg.IMS_PER_BATCH:
        raise CaffeError(
            f"TRAIN.BATCH_SIZE is {train_cfg.BATCH_SIZE} RoIs, which TRAIN.IMS_PER_BATCH "
            f"{train_cfg.IMS_PER_BATCH} images cannot share equally; make it a multiple"
        )


def _warn_about_batch_norms(spec: DetectorSpec) -> None:
    nodes = [norm.node for norm in spec.batch_norms if not norm.layer.use_global_stats]
    if not nodes:
        return
    batch_size = spec.graph.context.cfg.TRAIN.IMS_PER_BATCH
    log.warning(
        "%s: these BatchNorm layers take their statistics from %s at a time, which "
        "costs much accuracy. Give each batch_norm_param { use_global_stats: true }: %s",
        nodes[0].location,
        "one image" if batch_size == 1 else f"only {batch_size} images",
        format_list(node.layer.name for node in nodes),
    )


def _check_exact_gradient(spec: DetectorSpec) -> None:
    proposal_layers = select_builtin(spec.proposal_layers)
    if not any(proposals.layer.exact_gradient for proposals in proposal_layers):
        return
    for pooler in spec.roi_poolers:
        if not pooler.node.layer.is_differentiable(1):
            raise pooler.node.create_error(
                f"the proposal layer sets exact_gradient, but {pooler.node.layer.type} has no "
                "gradient with respect to its RoIs. Use CropAndResize, or remove exact_gradient",
                "type",
            )


def _check_anchor_levels(spec: DetectorSpec) -> None:
    background_weight = spec.graph.context.cfg.TRAIN.RPN_BG_WEIGHT
    for level in select_builtin(spec.anchor_levels):
        if background_weight != 1 and not spec.architecture.has_rpn_label_weights:
            raise level.node.create_error(
                "this layer outputs no label weights, so TRAIN.RPN_BG_WEIGHT must be 1, not "
                f"{background_weight:g}. Only the MATLAB release's RPN has label weights"
            )
        regressors = spec.find_rpn_regressors_of(level)
        for proposals in select_builtin(spec.proposal_layers):
            reads_level = not regressors.isdisjoint(spec.find_rpn_regressors_of(proposals))
            if reads_level and proposals.layer.geometry != level.layer.geometry:
                raise proposals.node.create_error(
                    f"the anchors are {proposals.layer.geometry}, but those at "
                    f"{level.node.location} are {level.layer.geometry}. Give both the same "
                    "feat_stride, scales, ratios and base_size",
                    "param_str",
                )


def _check_fork_settings(spec: DetectorSpec) -> None:
    train_cfg = spec.graph.context.cfg.TRAIN
    if train_cfg.HAS_ATTRIBUTES:
        raise CaffeError(
            "datasets hold no attributes to train on; --set TRAIN.HAS_ATTRIBUTES False"
        )
    if train_cfg.USE_OHEM and not (spec.ohem_samplers or spec.ohem_annotators):
        path = spec.graph.definition.location.path
        raise CaffeError(f"{path}: TRAIN.USE_OHEM needs an OHEMDataLayer to choose the hard RoIs")
