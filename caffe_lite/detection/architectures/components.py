"""Typed views of the graph nodes that have a role in a detector."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from caffe_lite.detection.architectures import protocols
from caffe_lite.detection.architectures.layer_types import is_builtin, is_matlab_layer
from caffe_lite.runtime.graph import Node, Value

LayerT = TypeVar("LayerT")
ComponentT = TypeVar("ComponentT", bound="Component[Any]")


@dataclass(frozen=True)
class Component(Generic[LayerT]):
    """A node with a known role. Its layer is built in, or a user's class of the same name.

    The properties that name a bottom or top assume the order of the built-in layer.
    """

    node: Node

    @property
    def is_builtin(self) -> bool:
        return is_builtin(self.node)

    @property
    def is_implicit(self) -> bool:
        """Whether the layer was added to the net, and so has no block in the prototxt."""
        return is_matlab_layer(self.node)

    @property
    def layer(self) -> LayerT:
        """The node's layer. It has the protocol's attributes only if it `is_builtin`."""
        return cast(LayerT, self.node.layer)


class DataLayer(Component[protocols.RoIDataLayer]):
    """The source of a training net's images and labels."""


class AnchorLevel(Component[protocols.AnchorTargetLayer]):
    """The anchors that are trained on one feature map."""

    @property
    def scores(self) -> Value:
        return self.node.bottoms[0]

    @property
    def im_info(self) -> Value:
        return self.node.bottoms[2]


class Proposals(Component[protocols.ProposalLayer]):
    """The layer that turns an RPN's scores and deltas into RoIs."""

    @property
    def deltas(self) -> Value:
        return self.node.bottoms[1]

    @property
    def im_info(self) -> Value:
        return self.node.bottoms[2]

    @property
    def rois(self) -> Value:
        return self.node.tops[0]


class RoISampler(Component[protocols.RoISamplingLayer]):
    """A layer that selects and labels the RoIs that a head is trained on."""


class RoIPooler(Component[protocols.RoIPoolingLayer]):
    """A RoI pooling layer of any type."""

    @property
    def features(self) -> Value:
        return self.node.bottoms[0]

    @property
    def rois(self) -> Value:
        return self.node.bottoms[1]


def select_builtin(components: Iterable[ComponentT]) -> list[ComponentT]:
    """Return the `components` whose layers are built in."""
    return [component for component in components if component.is_builtin]
