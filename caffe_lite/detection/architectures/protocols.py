"""The attributes of built-in layers that detector code reads.

`layers/` is loaded only through the layer registry, so its classes cannot be imported for typing.
"""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.config.settings import TestSettings


class WeightLayer(Protocol):
    """A Convolution or InnerProduct layer."""

    num_output: int


class BatchNormLayer(Protocol):
    """A BatchNorm layer."""

    use_global_stats: bool


class RoISamplingLayer(Protocol):
    """A layer that samples RoIs and assigns their classes and box targets."""

    num_classes: int


class RoIDataLayer(RoISamplingLayer, Protocol):
    """The layer through which a trainer feeds its batches."""

    feeds_rpn: bool
    """Whether its tops are data, im_info and gt_boxes, rather than Fast R-CNN's sampled RoIs."""
    batch_source: Callable[[int], Any] | None
    """The function from a pass index to that pass's batch."""
    target_statistics: tuple[np.ndarray, np.ndarray] | None
    """The measured means and stds of each class's box targets, (K, 4) each."""

    @property
    def box_class_count(self) -> int:
        """The number of groups of four columns in the box targets."""

    def compute_box_targets(
        self, ops: Ops, boxes: np.ndarray, gt_boxes: np.ndarray, /
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (R,) class indices and (R, 4) unnormalized deltas of the (R, 4) `boxes`."""


@runtime_checkable
class AnchorLayer(Protocol):
    """A layer that tiles a feature map with anchors."""

    base_anchors: np.ndarray
    """The (A, 4) anchors of the cell at the origin."""
    feat_stride: float
    geometry: str
    """The anchor sizes and the stride as text, which is equal for equal anchors."""


class AnchorTargetLayer(AnchorLayer, Protocol):
    """A layer that labels anchors."""

    @property
    def allowed_border(self) -> float:
        """The distance in pixels by which a trained anchor may cross the image's edge."""

    def compute_foreground_deltas(
        self, ops: Ops, map_size: Shape, im_info: np.ndarray, gt_boxes: np.ndarray, /
    ) -> np.ndarray:
        """Return the unnormalized deltas of one image's foreground anchors, in rows of four."""


class ProposalLayer(AnchorLayer, Protocol):
    """A layer that decodes an RPN's outputs into RoIs."""

    exact_gradient: bool
    """Whether it backpropagates from the RoIs to the RPN's deltas."""
    fixed_settings: TestSettings | None
    """The settings that it uses instead of the net's `RPN_` keys, if any."""


@runtime_checkable
class RoIPoolingLayer(Protocol):
    """A layer that extracts a fixed-size feature map for each RoI."""

    pooled_size: tuple[int, int]
    spatial_scale: float
