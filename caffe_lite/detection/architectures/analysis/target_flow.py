"""The paths from a training net's labels and box targets to the layers that predict them."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from caffe_lite.detection.architectures.analysis.wiring import (
    count_outputs,
    find_ancestors,
    find_per_roi_values,
    find_source,
    find_weight_layers,
    get_tops,
)
from caffe_lite.detection.architectures.components import DataLayer
from caffe_lite.detection.architectures.layer_types import (
    BOX_LOSS_TYPES,
    CHANNEL_POOLING_TYPES,
    CLASS_LOSS_TYPES,
    PROPOSAL_TYPES,
    ROI_POOLING_TYPES,
    find_nodes,
    get_layer_type,
    has_layer_type,
    is_builtin,
    is_matlab_layer,
)
from caffe_lite.proto.schema import get_enum_name
from caffe_lite.runtime.graph import Graph, Node, Value

LABEL_TOP_INDICES = {
    "ProposalTargetLayer": 1,
    "RoIDataLayer": 2,
    "OHEMDataLayer": 1,
    "BoxAnnotatorOHEM": 0,
}
"""The index of the top that holds the RoIs' classes, by layer type."""
_TARGET_TOP_INDICES = {
    "ProposalTargetLayer": 2,
    "RoIDataLayer": 3,
    "OHEMDataLayer": 2,
    "AnchorTargetLayer": 1,
}
_MATLAB_ANCHOR_TARGET_TOP_INDEX = 2
_VALUE_PRESERVING_TYPES = ("Reshape", "Flatten", "Split", "Dropout", *CHANNEL_POOLING_TYPES)


class BoxTargets(NamedTuple):
    """A blob of box regression targets, and the node that computes it."""

    value: Value
    node: Node
    are_for_anchors: bool
    """Whether they train an RPN, rather than a RoI head."""


class Prediction(NamedTuple):
    """The blob that one layer compares with labels or box targets."""

    consumer: Node
    weight_layers: list[Node]
    """The layers of whose outputs the blob is a linear function; empty if it is nonlinear."""
    is_scaled: bool = False
    """Whether a constant added to each layer's output may change the blob by another amount."""


class TargetFlow:
    """The labels and box targets of one graph, and the predictions that are compared with them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weight_layers = set(find_weight_layers(graph))

    @cached_property
    def labels(self) -> list[Value]:
        """The values that hold the classes of RoIs."""
        labels = []
        for node in find_nodes(self._graph, *LABEL_TOP_INDICES):
            is_data_layer = has_layer_type(node, "RoIDataLayer") and is_builtin(node)
            if not (is_data_layer and DataLayer(node).layer.feeds_rpn):
                index = LABEL_TOP_INDICES[get_layer_type(node.layer.spec)]
                labels += node.tops[index : index + 1]
        return labels

    @cached_property
    def box_targets(self) -> list[BoxTargets]:
        """The box targets of the built-in and the custom target layers, in graph order."""
        per_roi_values = find_per_roi_values(self._graph)
        box_targets: list[BoxTargets] = []
        for node in self._graph.nodes:
            if has_layer_type(node, *_TARGET_TOP_INDICES):
                are_for_anchors = has_layer_type(node, "AnchorTargetLayer")
                for top in _get_target_tops(node):
                    box_targets.append(BoxTargets(top, node, are_for_anchors))
            elif _may_be_target_layer(node, box_targets):
                for top in _get_target_tops(node):
                    compared = [value for consumer in top.consumers for value in consumer.bottoms]
                    box_targets.append(BoxTargets(top, node, per_roi_values.isdisjoint(compared)))
        return box_targets

    def find_predictions(
        self,
        references: Collection[Value],
        output_counts: Collection[int],
        *,
        through_softmax: bool = False,
    ) -> Iterator[Prediction]:
        """Yield what the net compares with the `references`, which are labels or box targets.

        A loss whose weight layer cannot be determined yields a prediction without weight layers.

        Args:
            references: The labels or box targets.
            output_counts: The expected `count_outputs` of a weight layer. They select among the
                bottoms of a custom loss, which may read several heads.
            through_softmax: Whether a prediction may pass through a Softmax or Sigmoid layer.
        """
        unmatched = set(references)
        derived = set(references)
        for node in self._graph.nodes:
            is_skipped = node in self._sampling_layers or has_layer_type(node, *ROI_POOLING_TYPES)
            if is_skipped or derived.isdisjoint(node.bottoms):
                continue
            derived.update(node.tops)
            is_box_loss = has_layer_type(node, *BOX_LOSS_TYPES) and is_builtin(node)
            bottoms = node.bottoms[:2] if is_box_loss else node.bottoms
            is_unmatched = not unmatched.isdisjoint(bottoms)
            if not (is_unmatched or (is_box_loss and bottoms[1] in derived)):
                continue
            candidates = {
                value: self.trace_prediction(node, value, through_softmax=through_softmax)
                for value in bottoms
                if value in self._learned_values and value not in derived
            }
            prediction = _select_prediction(node, candidates, derived, output_counts)
            is_loss = is_box_loss or _has_loss_weight(node)
            if prediction.weight_layers or (is_loss and is_unmatched):
                yield prediction
            elif is_unmatched:
                unmatched.update(node.tops)

    def trace_prediction(
        self, consumer: Node, bottom: Value, *, through_softmax: bool = False
    ) -> Prediction:
        """Trace a `bottom` of `consumer` back through layers that commute with output scaling."""
        weight_layers = []
        is_scaled = False
        values = [bottom]
        for value in values:
            node = value.producer
            if node is None:
                return Prediction(consumer, [])
            if node in self._weight_layers:
                weight_layers.append(node)
                continue
            is_skipped = through_softmax and node.layer.type in ("Softmax", "Sigmoid")
            inputs = node.bottoms if is_skipped else _get_linear_inputs(node, self._learned_values)
            if not inputs:
                return Prediction(consumer, [])
            is_scaled |= len(inputs) > 1 or node.layer.spec.power_param.scale != 1
            values += [source for source in dict.fromkeys(inputs) if source not in values]
        return Prediction(consumer, weight_layers, is_scaled)

    @cached_property
    def _sampling_layers(self) -> set[Node]:
        """The layers that produce RoIs, labels or box targets."""
        target_layers = {targets.node for targets in self.box_targets}
        return target_layers.union(find_nodes(self._graph, *LABEL_TOP_INDICES, *PROPOSAL_TYPES))

    @cached_property
    def _learned_values(self) -> set[Value]:
        """The values that depend on a weight layer, other than through a sampling layer."""
        learned_values = set(get_tops(self._weight_layers))
        for node in self._graph.nodes:
            if node not in self._sampling_layers and not learned_values.isdisjoint(node.bottoms):
                learned_values.update(node.tops)
        return learned_values


def _has_loss_weight(node: Node) -> bool:
    return any(top.loss_weight for top in node.tops)


def _may_be_target_layer(node: Node, earlier_targets: list[BoxTargets]) -> bool:
    """Return whether `node` is a custom layer that reads a data layer's top, but no box targets."""
    is_custom = node.layer.type == "Python" and not is_builtin(node)
    if not (is_custom and len(node.tops) > 2 and any(value.is_source for value in node.bottoms)):
        return False
    return find_ancestors(node.tops[0]).isdisjoint(targets.value for targets in earlier_targets)


def _get_target_tops(node: Node) -> list[Value]:
    layer_type = get_layer_type(node.layer.spec)
    tops = node.tops
    if is_builtin(node):
        index = _TARGET_TOP_INDICES[layer_type]
        if layer_type == "AnchorTargetLayer" and is_matlab_layer(node):
            index = _MATLAB_ANCHOR_TARGET_TOP_INDEX
        return tops[index : index + 1]
    if compared_tops := [top for top in tops if _is_second_bottom(top, BOX_LOSS_TYPES)]:
        return compared_tops
    if layer_type in _TARGET_TOP_INDICES:
        index = _TARGET_TOP_INDICES[layer_type]
        candidates = tops[index : index + 1]
        return [top for top in candidates if not _is_second_bottom(top, CLASS_LOSS_TYPES)]
    # py-faster-rcnn's target layers end in the targets and their inside and outside weights.
    is_read_with_weights = any(set(tops[-3:]) <= set(loss.bottoms) for loss in tops[-3].consumers)
    return [tops[-3]] if is_read_with_weights and len(tops) > 3 else []


def _is_second_bottom(value: Value, layer_types: Collection[str]) -> bool:
    """Return whether `value`, or a reshaped copy, is the second bottom of one of `layer_types`."""
    for consumer in value.consumers:
        if consumer.layer.type in layer_types and consumer.bottoms[1:2] == [value]:
            return True
        copies = [top for top in consumer.tops if find_source(top) is find_source(value)]
        if any(_is_second_bottom(top, layer_types) for top in copies):
            return True
    return False


def _select_prediction(
    node: Node,
    candidates: dict[Value, Prediction],
    references: Collection[Value],
    output_counts: Collection[int],
) -> Prediction:
    """Return the prediction among the `candidates`, which are keyed by bottoms of `node`."""
    linear = {value: traced for value, traced in candidates.items() if traced.weight_layers}
    if len(candidates) > 1 or node.layer.type == "Python":
        matching = {
            value: traced
            for value, traced in linear.items()
            if count_outputs(traced.weight_layers[0]) in output_counts
        }
        is_sole_candidate = len(candidates) == 1 and _has_loss_weight(node)
        if matching or (output_counts and not is_sole_candidate):
            linear = matching
    if len(linear) == 1:
        return next(iter(linear.values()))
    # Caffe's losses take the prediction first and the reference second.
    if node.bottoms[0] in linear and node.bottoms[1] in references:
        return linear[node.bottoms[0]]
    return Prediction(node, [])


def _get_linear_inputs(node: Node, learned_values: Collection[Value]) -> list[Value]:
    """Return the learned bottoms of `node` if its top is linear in them, or else an empty list."""
    message = node.layer.spec
    inputs = [value for value in node.bottoms if value in learned_values]
    if message.type in _VALUE_PRESERVING_TYPES:
        return [value for value in inputs if value is node.bottoms[0]]
    if message.type == "Power":
        is_linear = message.power_param.power == 1 and message.power_param.shift == 0
        return inputs if is_linear else []
    if message.type == "Eltwise":
        operation = get_enum_name(message.eltwise_param, "operation")
        is_sum = operation == "SUM" and inputs == node.bottoms
        is_masking = operation == "PROD" and len(inputs) == 1
        return inputs if is_sum or is_masking else []
    return []
