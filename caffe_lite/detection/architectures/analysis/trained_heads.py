"""The classifiers and box regressors of a training net."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from caffe_lite.detection.architectures.analysis.heads import AGNOSTIC_DELTA_COUNT
from caffe_lite.detection.architectures.analysis.target_flow import (
    LABEL_TOP_INDICES,
    Prediction,
    TargetFlow,
)
from caffe_lite.detection.architectures.analysis.wiring import (
    count_outputs,
    find_ancestors,
    find_descendants,
    find_per_roi_values,
    find_producer,
    find_weight_layers,
)
from caffe_lite.detection.architectures.components import AnchorLevel, Proposals, RoISampler
from caffe_lite.detection.architectures.layer_types import (
    BOX_LOSS_TYPES,
    CHANNEL_POOLING_TYPES,
    CLASS_LOSS_TYPES,
    PROPOSAL_TYPES,
    find_builtin_nodes,
    has_layer_type,
)
from caffe_lite.runtime.graph import Graph, Node


class TrainedHeads:
    """The weight layers that a graph trains on labels and box targets, under any loss.

    `DetectorSpec` exposes and documents the public members.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weight_layers = find_weight_layers(graph)
        self.target_flow = TargetFlow(graph)

    @cached_property
    def classifiers(self) -> list[Node]:
        predictions = self.target_flow.find_predictions(
            self.target_flow.labels, self._class_counts, through_softmax=True
        )
        layers = _select_by_output_count(_get_weight_layers(predictions), self._class_counts)
        return self._add_sharing_layers(self._find_layers_trained_by(CLASS_LOSS_TYPES) + layers)

    @cached_property
    def regressors(self) -> list[Node]:
        delta_counts = self._delta_counts | {AGNOSTIC_DELTA_COUNT}
        layers = _select_by_output_count(_get_weight_layers(self._roi_predictions), delta_counts)
        return self._add_sharing_layers(self._find_layers_trained_by(BOX_LOSS_TYPES) + layers)

    def find_rpn_regressors_of(self, component: AnchorLevel | Proposals) -> set[Node]:
        if isinstance(component, Proposals):
            return set(self._trace_deltas(component).weight_layers)
        return set(_get_weight_layers(self._find_rpn_predictions(component.node)))

    def find_foldable_rpn_regressors(self, has_means: bool) -> list[Node]:
        predictions = self._find_rpn_predictions()
        traced = [prediction for prediction in predictions if prediction.weight_layers]
        proposal_nodes = find_builtin_nodes(self._graph, *PROPOSAL_TYPES)
        if proposal_nodes and (not predictions or len(traced) < len(predictions)):
            # The losses do not identify the regressors, but the proposal layers read them too.
            predictions = traced + [self._trace_deltas(Proposals(node)) for node in proposal_nodes]
        return self._get_foldable_layers(predictions, has_means, "TRAIN.RPN_NORMALIZE_TARGETS")

    def find_foldable_box_regressors(self, has_means: bool) -> list[Node]:
        is_fast_rcnn = any(targets.value.is_source for targets in self.target_flow.box_targets)
        setting_key = "TRAIN.BBOX_NORMALIZE_TARGETS"
        if not is_fast_rcnn:
            setting_key = "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED"
        if self._roi_predictions:
            return self._get_foldable_layers(self._roi_predictions, has_means, setting_key)
        return self._find_regressors_without_targets(setting_key)

    @cached_property
    def _class_counts(self) -> set[int]:
        """The `num_classes` of the built-in layers that label RoIs."""
        nodes = find_builtin_nodes(
            self._graph, "ProposalTargetLayer", "RoIDataLayer", "OHEMDataLayer"
        )
        return {RoISampler(node).layer.num_classes for node in nodes}

    @cached_property
    def _delta_counts(self) -> set[int]:
        delta_counts = {4 * class_count for class_count in self._class_counts}
        if self._graph.context.cfg.TRAIN.AGNOSTIC:
            delta_counts.add(AGNOSTIC_DELTA_COUNT)
        return delta_counts

    @cached_property
    def _roi_predictions(self) -> list[Prediction]:
        references = [
            targets.value for targets in self.target_flow.box_targets if not targets.are_for_anchors
        ]
        return list(self.target_flow.find_predictions(references, self._delta_counts))

    def _find_rpn_predictions(self, target_node: Node | None = None) -> list[Prediction]:
        """Return what is compared with the anchors' box targets: all, or those of `target_node`."""
        references = [
            targets.value
            for targets in self.target_flow.box_targets
            if targets.are_for_anchors and target_node in (None, targets.node)
        ]
        levels = map(AnchorLevel, find_builtin_nodes(self._graph, "AnchorTargetLayer"))
        delta_counts = {4 * len(level.layer.base_anchors) for level in levels}
        return list(self.target_flow.find_predictions(references, delta_counts))

    def _trace_deltas(self, proposals: Proposals) -> Prediction:
        return self.target_flow.trace_prediction(proposals.node, proposals.deltas)

    def _find_layers_trained_by(self, loss_types: Sequence[str]) -> list[Node]:
        """Return the weight layers that such a loss compares with a top of a RoI target layer."""
        layers = []
        for loss in find_builtin_nodes(self._graph, *loss_types):
            layer = find_producer(loss.bottoms[0], *CHANNEL_POOLING_TYPES)
            target_layer = find_producer(loss.bottoms[1])
            reads_targets = target_layer and has_layer_type(target_layer, *LABEL_TOP_INDICES)
            if layer and reads_targets and layer in self._weight_layers:
                layers.append(layer)
        return layers

    def _add_sharing_layers(self, layers: list[Node]) -> list[Node]:
        """Return the distinct `layers`, and the weight layers that share their params."""
        names = {param.name for node in layers for param in node.layer.spec.param if param.name}
        sharing_layers = [
            node
            for node in self._weight_layers
            if any(param.name in names for param in node.layer.spec.param)
        ]
        return list(dict.fromkeys(layers + sharing_layers))

    def _get_foldable_layers(
        self, predictions: list[Prediction], has_means: bool, setting_key: str
    ) -> list[Node]:
        for prediction in predictions:
            if not prediction.weight_layers or (prediction.is_scaled and has_means):
                raise prediction.consumer.create_error(
                    "the box loss must read an InnerProduct or Convolution layer, into which "
                    "snapshots can fold the targets' normalization. Give it that layer's top as "
                    f"its first bottom and the targets as its second, or else --set {setting_key} "
                    "False"
                )
        return self._add_sharing_layers(_get_weight_layers(predictions))

    def _find_regressors_without_targets(self, setting_key: str) -> list[Node]:
        """Return the output layers of a regressor's size, if no loss reads the RoIs' targets."""
        output_layers = self._find_per_roi_output_layers()
        delta_counts = self._delta_counts or {4 * count_outputs(node) for node in output_layers}
        regressors = [
            node
            for node in _select_by_output_count(output_layers, delta_counts)
            if node not in self.classifiers
        ]
        if all(targets.are_for_anchors for targets in self.target_flow.box_targets):
            return regressors
        for node in regressors:
            if any(value.loss_weight for value in find_descendants(self._graph, node.tops)):
                raise node.create_error(
                    "the loss of this layer does not read the net's box targets, so whether it "
                    "learns normalized deltas is unknown. Give the loss those targets, or "
                    f"--set {setting_key} False"
                )
        return regressors

    def _find_per_roi_output_layers(self) -> list[Node]:
        """Return the per-RoI weight layers on which no other weight layer depends."""
        per_roi_values = find_per_roi_values(self._graph)
        features = {
            value for node in self._weight_layers for value in find_ancestors(node.bottoms[0])
        }
        return [
            node
            for node in self._weight_layers
            if features.isdisjoint(node.tops)
            and (
                node.layer.type == "InnerProduct"
                or per_roi_values & find_descendants(self._graph, node.tops)
            )
        ]


def _get_weight_layers(predictions: Iterable[Prediction]) -> list[Node]:
    return [node for prediction in predictions for node in prediction.weight_layers]


def _select_by_output_count(layers: Iterable[Node], output_counts: set[int]) -> list[Node]:
    return [node for node in layers if count_outputs(node) in output_counts]
