"""What can be known about a net before its settings are."""

from typing import Any

from caffe_lite.config import Config
from caffe_lite.detection.architectures.layer_types import (
    PROPOSAL_TYPES,
    ROI_POOLING_TYPES,
    get_layer_type,
)
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TRAIN
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.module_search import is_user_module

_MAX_CACHED_GRAPHS = 8
_cached_graphs: dict[tuple[Any, ...], Graph] = {}


class NetOutline:
    """The layers of a net in one phase, without their wiring.

    Attributes:
        layers: The LayerParameter messages, in order.
        layer_types: Their types; for a Python layer, its class name.
    """

    def __init__(self, definition: NetDefinition, phase: int) -> None:
        self.is_training = phase == TRAIN
        self.layers = [layer for layer, _ in definition.select_layers(phase)]
        self.layer_types = frozenset(map(get_layer_type, self.layers))

    def has_any(self, *layer_types: str) -> bool:
        """Return whether the net has a layer of one of the `layer_types`."""
        return not self.layer_types.isdisjoint(layer_types)

    @property
    def has_roi_pooling(self) -> bool:
        return self.has_any(*ROI_POOLING_TYPES)

    @property
    def has_proposal_layer(self) -> bool:
        return self.has_any(*PROPOSAL_TYPES)

    @property
    def has_rpn(self) -> bool:
        """Whether the net trains or runs an RPN."""
        return self.has_any("AnchorTargetLayer", *PROPOSAL_TYPES)

    @property
    def is_end_to_end(self) -> bool:
        """Whether the net trains an RPN and a RoI head together."""
        return {"AnchorTargetLayer", "ProposalTargetLayer"} <= self.layer_types

    @property
    def has_training_layers(self) -> bool:
        """Whether the net has a loss or a target layer, judging by the type names."""
        return any("Loss" in name or "Target" in name for name in self.layer_types)


def build_outline_graph(definition: NetDefinition, phase: int, state: Any = None) -> Graph:
    """Return a lenient graph with the default settings, built without importing users' code.

    The most recent graphs are cached, so callers share the result and must not modify it.
    """
    graph = _cached_graphs.get(_make_cache_key(definition, phase, state))
    if graph is None:
        context = Context(phase, Config(), imports_user_code=False)
        graph = Graph(definition, context, state, lenient=True)
        # Building adds a top to each loss that lacks one, which changes the key.
        _cached_graphs[_make_cache_key(definition, phase, state)] = graph
        for key in list(_cached_graphs)[:-_MAX_CACHED_GRAPHS]:
            _cached_graphs.pop(key, None)
    return graph


def _make_cache_key(definition: NetDefinition, phase: int, state: Any) -> tuple[Any, ...]:
    # A cached graph references its definition, so the id cannot be reused while the entry exists.
    modules = {layer.python_param.module for layer in definition.message.layer}
    return (
        id(definition),
        definition.message.SerializePartialToString(),
        phase,
        b"" if state is None else state.SerializeToString(),
        frozenset(filter(is_user_module, modules)),
    )
