"""`DetectorSpec`, the description of a net that training, inference and export work from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from caffe_lite.detection.architectures.analysis.blobs import (
    DetectorBlobs,
    RpnBlobs,
    find_rpn_blobs,
)
from caffe_lite.detection.architectures.analysis.heads import DetectionHead, iter_heads_from_last
from caffe_lite.detection.architectures.analysis.inputs import find_inputs
from caffe_lite.detection.architectures.analysis.target_flow import BoxTargets
from caffe_lite.detection.architectures.analysis.trained_heads import TrainedHeads
from caffe_lite.detection.architectures.analysis.wiring import (
    count_outputs,
    find_per_roi_values,
    find_producer,
    find_source,
    find_weight_layers,
    get_tops,
)
from caffe_lite.detection.architectures.base import Architecture
from caffe_lite.detection.architectures.components import (
    AnchorLevel,
    Component,
    DataLayer,
    Proposals,
    RoIPooler,
    RoISampler,
    select_builtin,
)
from caffe_lite.detection.architectures.layer_types import (
    CHANNEL_POOLING_TYPES,
    PROPOSAL_TYPES,
    ROI_POOLING_TYPES,
    find_builtin_nodes,
    find_nodes,
)
from caffe_lite.detection.architectures.outline import build_outline_graph
from caffe_lite.detection.architectures.protocols import BatchNormLayer
from caffe_lite.detection.architectures.registry import identify_architecture
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.graph import Graph, Node, Value

_LINEAR_TYPES = ("Convolution", "ConvolutionDepthwise", "Deconvolution", "InnerProduct")


@dataclass(frozen=True, eq=False, repr=False)
class DetectorSpec:
    """The architecture of one graph, and its layers and blobs by role. See `analyze_graph`.

    Every tuple is in graph order, and is empty if the net has no such layer. Components include
    users' layers with the class name of a built-in one; tuples of nodes do not.

    The properties are computed on first use. Those that document an error raise it only when they
    are read, so any net can be analyzed.
    """

    graph: Graph
    architecture: Architecture
    inputs: tuple[Value, ...]
    """The values that a caller fills."""
    data_layers: tuple[DataLayer, ...]
    anchor_levels: tuple[AnchorLevel, ...]
    proposal_layers: tuple[Proposals, ...]
    roi_samplers: tuple[RoISampler, ...]
    """The proposal target layers."""
    ohem_samplers: tuple[RoISampler, ...]
    """The OHEMDataLayers, which pass the hardest RoIs to a second head with the same weights."""
    ohem_annotators: tuple[Component[Any], ...]
    """R-FCN's BoxAnnotatorOHEM layers, which mask the losses of all but the hardest RoIs."""
    roi_poolers: tuple[RoIPooler, ...]
    batch_norms: tuple[Component[BatchNormLayer], ...]
    convolutions: tuple[Node, ...]
    inner_products: tuple[Node, ...]
    weight_layers: tuple[Node, ...]
    """The `convolutions` and `inner_products`."""
    linear_layers: tuple[Node, ...]
    """The `weight_layers`, and the depthwise and transposed convolutions."""
    scale_layers: tuple[Node, ...]

    # Any net

    @cached_property
    def per_roi_values(self) -> frozenset[Value]:
        """The values that depend on a RoI pooler."""
        return frozenset(find_per_roi_values(self.graph))

    @property
    def has_roi_softmax(self) -> bool:
        """Whether a Softmax follows a RoI pooler, as in any two-stage detector's test net."""
        return not self.per_roi_values.isdisjoint(get_tops(find_nodes(self.graph, "Softmax")))

    @property
    def needs_proposals(self) -> bool:
        """Whether the net takes its RoIs from outside, through its data layer or as an input."""
        if data_layers := select_builtin(self.data_layers):
            return not data_layers[0].layer.feeds_rpn
        poolers = select_builtin(self.roi_poolers)
        return any(find_source(pooler.rois) in self.inputs for pooler in poolers)

    @property
    def class_count(self) -> int | None:
        """The outputs of the last classifier, including the background, or None if unknown.

        Raises:
            CaffeError: If a test net's last head is ambiguous.
        """
        if self.classifiers:
            return count_outputs(self.classifiers[-1])
        head = next(iter_heads_from_last(self.graph), None)
        classifier = self._find_weight_layer(head.logits) if head else None
        return count_outputs(classifier) if classifier else None

    # Test nets

    @cached_property
    def heads(self) -> tuple[DetectionHead, ...]:
        """The head on each set of RoIs: one, or one for each stage of a cascade.

        Raises:
            CaffeError: If the RoIs or the box deltas of a head are ambiguous.
        """
        return tuple(iter_heads_from_last(self.graph))[::-1]

    @cached_property
    def outputs(self) -> DetectorBlobs:
        """The blobs through which a detector runs.

        Raises:
            CaffeError: If the graph is not a detector's test net.
        """
        return self.architecture.find_detector_blobs(self.graph)

    @property
    def output_layers(self) -> tuple[Node | None, Node | None]:
        """The weight layers that predict the logits and the deltas of `outputs`, where known."""
        deltas = self.outputs.deltas
        regressor = self._find_weight_layer(deltas) if deltas else None
        return self._find_weight_layer(self.outputs.logits), regressor

    @cached_property
    def rpn_blobs(self) -> RpnBlobs:
        """The blobs through which an RPN runs.

        Raises:
            CaffeError: Unless the net has one proposal layer, and takes an image and im_info.
        """
        return find_rpn_blobs(self.graph)

    def _find_weight_layer(self, value: Value) -> Node | None:
        node = find_producer(value, "Softmax", *CHANNEL_POOLING_TYPES)
        return node if node in self.weight_layers else None

    # Training nets

    @property
    def has_custom_data_layer(self) -> bool:
        """Whether a user's Python layer feeds the net, which then takes no dataset."""
        has_custom_source = any(
            not node.bottoms and (node.layer.is_user_defined or not node.is_built)
            for node in self.graph.nodes
        )
        return has_custom_source and not select_builtin(self.data_layers)

    @property
    def box_targets(self) -> tuple[BoxTargets, ...]:
        """The box targets of the built-in and the custom target layers."""
        return tuple(self._trained_heads.target_flow.box_targets)

    @property
    def classifiers(self) -> tuple[Node, ...]:
        """The weight layers that are trained to predict one output for each class."""
        return tuple(self._trained_heads.classifiers)

    @property
    def regressors(self) -> tuple[Node, ...]:
        """The weight layers that are trained to predict four deltas per class, or 8 in all."""
        return tuple(self._trained_heads.regressors)

    def find_rpn_regressors_of(self, component: AnchorLevel | Proposals) -> set[Node]:
        """Return the weight layers that an anchor level trains, or that a proposal layer reads."""
        return self._trained_heads.find_rpn_regressors_of(component)

    def find_foldable_box_regressors(self, has_means: bool = True) -> list[Node]:
        """Return the layers that predict the RoIs' box deltas, in a training net or a test net.

        Raises:
            CaffeError: Unless the targets' normalization can be folded into those layers: its
                standard deviations and, if `has_means`, means other than 0.
        """
        return self._trained_heads.find_foldable_box_regressors(has_means)

    def find_foldable_rpn_regressors(self, has_means: bool = True) -> list[Node]:
        """Return the layers that predict the anchors' deltas, like the method for the RoIs'."""
        return self._trained_heads.find_foldable_rpn_regressors(has_means)

    @cached_property
    def _trained_heads(self) -> TrainedHeads:
        return TrainedHeads(self.graph)


def analyze_graph(graph: Graph) -> DetectorSpec:
    """Return the `DetectorSpec` of any graph. It is computed once, and cached on the graph."""
    if DetectorSpec not in graph.analyses:
        graph.analyses[DetectorSpec] = _create_spec(graph)
    spec: DetectorSpec = graph.analyses[DetectorSpec]
    return spec


def analyze_definition(definition: NetDefinition, phase: int, state: Any = None) -> DetectorSpec:
    """Return the `DetectorSpec` of a net whose settings are not known yet.

    Its graph is lenient, has the default settings, and imports no user's code. Repeated calls for
    an unchanged `definition` share that graph.
    """
    return analyze_graph(build_outline_graph(definition, phase, state))


def _create_spec(graph: Graph) -> DetectorSpec:
    return DetectorSpec(
        graph=graph,
        architecture=identify_architecture(graph.definition, graph.context.phase),
        inputs=tuple(find_inputs(graph)),
        data_layers=tuple(map(DataLayer, find_nodes(graph, "RoIDataLayer"))),
        anchor_levels=tuple(map(AnchorLevel, find_nodes(graph, "AnchorTargetLayer"))),
        proposal_layers=tuple(map(Proposals, find_nodes(graph, *PROPOSAL_TYPES))),
        roi_samplers=tuple(map(RoISampler, find_nodes(graph, "ProposalTargetLayer"))),
        ohem_samplers=tuple(map(RoISampler, find_nodes(graph, "OHEMDataLayer"))),
        ohem_annotators=tuple(map(Component, find_nodes(graph, "BoxAnnotatorOHEM"))),
        roi_poolers=tuple(map(RoIPooler, find_nodes(graph, *ROI_POOLING_TYPES))),
        batch_norms=tuple(map(Component, find_builtin_nodes(graph, "BatchNorm"))),
        convolutions=tuple(find_builtin_nodes(graph, "Convolution")),
        inner_products=tuple(find_builtin_nodes(graph, "InnerProduct")),
        weight_layers=tuple(find_weight_layers(graph)),
        linear_layers=tuple(find_builtin_nodes(graph, *_LINEAR_TYPES)),
        scale_layers=tuple(find_builtin_nodes(graph, "Scale")),
    )
