"""Local response normalization and softmax."""

from abc import abstractmethod
from typing import NamedTuple

from caffe_lite.backends.device import Array, Device


class LrnParams(NamedTuple):
    """The parameters of y = x / (k + alpha * sum(x ** 2)) ** beta. The radii bound the sum."""

    pixel_radius: int
    channel_radius: int
    k: float
    alpha: float
    beta: float


class NormalizationOps(Device):
    """Operations that divide each element by a sum over its neighbors."""

    @abstractmethod
    def lrn_forward(self, x: Array, params: LrnParams, base: Array, y: Array) -> None:
        """Normalize the (N, H, W, C) activation x into the activation y.

        `base` is (N, H, W, C) float32, and receives the term that is raised to beta.
        """

    @abstractmethod
    def lrn_backward(self, x: Array, params: LrnParams, base: Array, dy: Array, dx: Array) -> None:
        """Compute dx from dy, both (N, H, W, C) activations, and the forward x and `base`."""

    @abstractmethod
    def softmax_forward(self, x: Array, y: Array) -> None:
        """Compute the softmax over axis 1. x and y are (outer, K, inner) float32."""

    @abstractmethod
    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        """Compute dx from dy and the forward pass's y, all (outer, K, inner) float32."""
