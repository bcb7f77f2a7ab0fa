"""The interface of a detector architecture."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from caffe_lite.detection.architectures.analysis.blobs import DetectorBlobs, find_detector_blobs
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.graph import Graph

if TYPE_CHECKING:  # It imports OpenCV, which `inspect` does not need.
    from caffe_lite.imaging.transforms import ImageScaling


class Architecture:
    """A family of nets with common settings, preprocessing and postprocessing.

    A subclass overrides `matches_net`, and what differs from py-faster-rcnn's conventions. This
    class itself describes the nets that no registered architecture matches, such as classifiers.
    """

    name = "generic"
    uses_py_faster_rcnn_config = True
    """Whether a py-faster-rcnn checkout's source files and YAML recipes are meant for its nets."""
    uses_solver_max_iter = False
    """Whether `max_iter` sets the length of training. py-faster-rcnn ignores that field."""
    has_rpn_label_weights = False
    """Whether the RPN's classification loss weights each anchor, as TRAIN.RPN_BG_WEIGHT needs."""
    proposes_in_original_pixels = False
    """Whether the proposal layer's RoIs refer to the original image, not to the resized one."""
    second_stage_settings: Mapping[str, Any] = MappingProxyType({})
    """The settings of a Fast R-CNN net that runs on this RPN's proposals and records none."""

    def matches_net(self, outline: NetOutline) -> bool:
        """Return whether the net belongs to this architecture."""
        return True

    def get_implied_settings(self, outline: NetOutline) -> dict[str, Any]:
        """Return the settings of the published recipe that differ from the defaults, by key."""
        return {}

    def complete_training_net(self, definition: NetDefinition, state: Any) -> NetDefinition:
        """Add the data and target layers that this architecture's prototxts omit.

        The registry calls this for every net, because an incomplete one may not match yet. Return
        `definition` itself if it is another architecture's or is complete.
        """
        return definition

    def complete_rpn_net(self, definition: NetDefinition) -> NetDefinition:
        """Add the proposal layer that an RPN's test net omits, like `complete_training_net`."""
        return definition

    def find_detector_blobs(self, graph: Graph) -> DetectorBlobs:
        """Return the blobs that inference uses, or raise CaffeError if the net is no detector."""
        return find_detector_blobs(graph)

    def check_weights(self, graph: Graph, blobs: DetectorBlobs, weights: Weights) -> None:
        """Raise CaffeError if the test net cannot be trusted to run correctly with `weights`."""

    def make_im_info(self, scaling: "ImageScaling", length: int) -> np.ndarray:
        """Return the (1, `length`) row of im_info for one resized image."""
        return scaling.make_im_info(length)
