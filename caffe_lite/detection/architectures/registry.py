"""The list of architectures, and the selection of a net's."""

from typing import Any

from caffe_lite.detection.architectures.base import Architecture
from caffe_lite.detection.architectures.fast_rcnn import FastRcnn
from caffe_lite.detection.architectures.faster_rcnn import FasterRcnn
from caffe_lite.detection.architectures.matlab import MatlabFasterRcnn
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.detection.architectures.rfcn import Rfcn
from caffe_lite.proto.nets import NetDefinition

ARCHITECTURES: list[Architecture] = [MatlabFasterRcnn(), Rfcn(), FasterRcnn(), FastRcnn()]
"""The first match applies, so a specialization precedes the architecture that it refines."""


def identify_architecture(definition: NetDefinition, phase: int) -> Architecture:
    """Return the first of `ARCHITECTURES` that matches the net, or else the generic one."""
    outline = NetOutline(definition, phase)
    matches = (architecture for architecture in ARCHITECTURES if architecture.matches_net(outline))
    return next(matches, Architecture())


def complete_training_net(definition: NetDefinition, state: Any = None) -> NetDefinition:
    """Return the net with any data and target layers that it omits, or `definition` itself.

    Args:
        definition: A training net.
        state: The solver's `train_state`.
    """
    for architecture in ARCHITECTURES:
        definition = architecture.complete_training_net(definition, state)
    return definition


def complete_rpn_net(definition: NetDefinition) -> NetDefinition:
    """Return an RPN's test net with a proposal layer, or raise CaffeError if it is no RPN."""
    for architecture in ARCHITECTURES:
        definition = architecture.complete_rpn_net(definition)
    return definition
