"""The RoI heads of a test net: which class probabilities, box deltas and RoIs belong together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from caffe_lite.detection.architectures.analysis.wiring import (
    count_outputs,
    find_ancestors,
    find_descendants,
    find_producer,
    find_source,
    find_weight_layers,
    get_tops,
)
from caffe_lite.detection.architectures.components import RoIPooler
from caffe_lite.detection.architectures.layer_types import (
    ROI_POOLING_TYPES,
    find_nodes,
    has_layer_type,
    is_builtin,
)
from caffe_lite.errors import format_list
from caffe_lite.runtime.graph import Graph, Node, Value

AGNOSTIC_DELTA_COUNT = 8
"""The outputs of a class-agnostic regressor: four for the background and four for any object."""

# py-faster-rcnn's blob names, which decide only between blobs that the wiring does not distinguish.
_PROBABILITIES_NAME = "cls_prob"
_DELTAS_NAME = "bbox_pred"


class DetectionHead(NamedTuple):
    """The predictions for one set of RoIs."""

    pooler: RoIPooler
    logits: Value
    probabilities: Value
    deltas: Value | None
    """None if the head has no box regressor."""


def iter_heads_from_last(graph: Graph) -> Iterator[DetectionHead]:
    """Yield one head for each set of RoIs that a Softmax classifies, from the last to the first.

    Raises:
        CaffeError: On reaching a head whose RoIs or box deltas are ambiguous.
    """
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    poolers_by_softmax = {
        softmax: [RoIPooler(node) for node in sorted(nodes, key=node_indices.__getitem__)]
        for softmax in find_nodes(graph, "Softmax")
        if (nodes := _find_pooling_nodes(softmax.tops[0]))
    }
    while poolers_by_softmax:
        last_poolers = max(poolers_by_softmax.values(), key=lambda p: node_indices[p[-1].node])
        roi_sets = _get_roi_sets(last_poolers)
        softmaxes = [
            softmax
            for softmax, poolers in poolers_by_softmax.items()
            if _get_roi_sets(poolers) & roi_sets
        ]
        matcher = _DeltaMatcher(graph, softmaxes, roi_sets)
        softmax = matcher.select_softmax()
        yield DetectionHead(
            pooler=_select_pooler(poolers_by_softmax[softmax]),
            logits=softmax.bottoms[0],
            probabilities=softmax.tops[0],
            deltas=matcher.select_deltas(softmax),
        )
        for softmax in softmaxes:
            del poolers_by_softmax[softmax]


def _find_pooling_nodes(value: Value) -> set[Node]:
    """Return the RoI pooling layers whose features reach `value` without being pooled again."""
    producers = (ancestor.producer for ancestor in find_ancestors(value, ROI_POOLING_TYPES))
    return {node for node in producers if node and has_layer_type(node, *ROI_POOLING_TYPES)}


def _get_roi_sets(poolers: Iterable[RoIPooler]) -> set[Value]:
    return {find_source(pooler.rois) for pooler in poolers}


def _select_pooler(poolers: list[RoIPooler]) -> RoIPooler:
    """Return the pooler from whose RoIs the others' derive, as those of a context region do."""
    ancestor_sets = [find_ancestors(pooler.rois) for pooler in poolers]
    for pooler in reversed(poolers):
        if all(find_source(pooler.rois) in ancestors for ancestors in ancestor_sets):
            return pooler
    names = format_list(dict.fromkeys(pooler.rois.name for pooler in poolers))
    raise poolers[-1].node.create_error(
        f"one head pools from several sets of RoIs ({names}), so the RoIs that its rows belong "
        "to are unknown. Run the net as a Net, and read its outputs"
    )


class _DeltaMatcher:
    """The matching of the `softmaxes` on `roi_sets` with the blobs that may hold their deltas."""

    def __init__(self, graph: Graph, softmaxes: list[Node], roi_sets: set[Value]) -> None:
        self._softmaxes = softmaxes
        self._weight_layers = set(find_weight_layers(graph))
        self._softmax_ancestors = {node: find_ancestors(node.tops[0]) for node in softmaxes}
        self._logit_descendants = {
            node: find_descendants(graph, [find_source(node.bottoms[0])]) for node in softmaxes
        }
        self._candidate_ancestors = {
            value: find_ancestors(value) for value in self._find_candidates(graph, roi_sets)
        }

    def select_softmax(self) -> Node:
        """Return the Softmax over the classes, which unlike one over attributes has deltas."""
        return max(
            self._softmaxes,
            key=lambda node: (self._has_deltas(node), node.tops[0].name == _PROBABILITIES_NAME),
        )

    def select_deltas(self, softmax: Node) -> Value | None:
        """Return the candidate of the right size that shares the most layers with `softmax`."""
        ranks = {
            value: self._rank_deltas(softmax, value) for value in self._get_candidates(softmax)
        }
        ranks = {value: rank for value, rank in ranks.items() if any(rank)}
        best_values = [value for value, rank in ranks.items() if rank == max(ranks.values())]
        if len(best_values) > 1:
            names = format_list(value.name for value in best_values)
            raise softmax.create_error(
                f"the box deltas of this head could be any of {names}. Name the correct blob "
                f"{_DELTAS_NAME}"
            )
        return best_values[0] if best_values else None

    def _find_candidates(self, graph: Graph, roi_sets: set[Value]) -> list[Value]:
        """Return the per-RoI values that are not features, probabilities or decoded boxes."""
        poolers = map(RoIPooler, find_nodes(graph, *ROI_POOLING_TYPES))
        values = set(get_tops(p.node for p in poolers if find_source(p.rois) in roi_sets))
        head_nodes = []
        for node in graph.nodes:
            if not has_layer_type(node, *ROI_POOLING_TYPES) and not values.isdisjoint(node.bottoms):
                values.update(node.tops)
                head_nodes.append(node)

        features: set[Value] = set()
        for node in reversed(head_nodes):
            reads_features = node in self._weight_layers or node in self._softmaxes
            if reads_features or not features.isdisjoint(node.tops):
                features.update(node.bottoms)
        decoded_boxes = get_tops(
            node for node in head_nodes if not roi_sets.isdisjoint(map(find_source, node.bottoms))
        )
        values.difference_update(features, decoded_boxes)
        return [
            value
            for value in graph.latest_values.values()
            if value in values and find_producer(value) not in self._softmaxes
        ]

    def _get_candidates(self, softmax: Node) -> list[Value]:
        excluded = self._logit_descendants[softmax]
        return [value for value in self._candidate_ancestors if value not in excluded]

    def _has_deltas(self, softmax: Node) -> bool:
        """Return whether some deltas of the right size share the most layers with `softmax`."""
        for value in self._get_candidates(softmax):
            shared_counts = {
                node: self._count_shared_ancestors(node, value)
                for node in self._softmaxes
                if self._has_matching_size(node, value)
            }
            if softmax in shared_counts and shared_counts[softmax] == max(shared_counts.values()):
                return True
        return False

    def _rank_deltas(self, softmax: Node, value: Value) -> tuple[bool, int, bool, bool]:
        has_matching_size = self._has_matching_size(softmax, value)
        shared_count = self._count_shared_ancestors(softmax, value) if has_matching_size else 0
        return has_matching_size, shared_count, value.name == _DELTAS_NAME, not value.consumers

    def _count_shared_ancestors(self, softmax: Node, value: Value) -> int:
        return len(self._softmax_ancestors[softmax] & self._candidate_ancestors[value])

    def _has_matching_size(self, softmax: Node, value: Value) -> bool:
        class_count = self._count_outputs(softmax.bottoms[0])
        delta_count = self._count_outputs(value)
        if delta_count is None:
            return False
        if class_count is None:
            return delta_count % 4 == 0
        return delta_count in (4 * class_count, AGNOSTIC_DELTA_COUNT)

    def _count_outputs(self, value: Value) -> int | None:
        """Return the outputs per RoI of the weight layer behind `value`, or None if unknown."""
        node = value.producer
        while node and node not in self._weight_layers:
            if not (node.bottoms and is_builtin(node)) or node.layer.type in ("Concat", "Slice"):
                return None
            node = node.bottoms[0].producer
        return count_outputs(node) if node else None
