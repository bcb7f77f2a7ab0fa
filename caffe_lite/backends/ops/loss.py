"""Elementwise losses with their gradients, and the reductions that follow them."""

from abc import abstractmethod
from typing import NamedTuple

from caffe_lite.backends.device import Array, Device


class DeviceCount(NamedTuple):
    """A number that the host need not know: multiplier * sum(counts), or else the multiplier."""

    multiplier: int
    counts: Array | None = None
    """int32, on the device."""


class LossOps(Device):
    """Losses over float32 arrays.

    `valid_count` is the number of leading elements of `losses` that are not padding. Its `counts`
    has at most one element. Padding and ignored labels have a loss and a gradient of 0.
    """

    @abstractmethod
    def compute_softmax_loss(
        self,
        probabilities: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        """Compute each label's negative log-likelihood, and its gradient by the logits.

        Args:
            probabilities: (outer, K, inner), the softmax of the logits.
            labels: (outer, inner) class indices. One that is out of range has a loss of NaN.
            ignore_label: The label to skip, or NaN for none.
            valid_count: The number of labels that are not padding.
            losses: The (outer, inner) output.
            gradients: The (outer, K, inner) output.

        Returns:
            (outer, inner) int32: 1 for a label that is valid and not ignored, otherwise 0.
        """

    @abstractmethod
    def compute_sigmoid_loss(
        self,
        logits: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        """Compute each logit's binary cross-entropy and its gradient. All arrays are (M,).

        Labels range from 0 to 1. A label is ignored if its integer part equals `ignore_label`.

        Returns:
            (M,) int32: 1 for a label that is valid and not ignored, otherwise 0.
        """

    @abstractmethod
    def compute_smooth_l1_loss(
        self,
        inputs: list[Array],
        sigma_squared: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> None:
        """Compute outside * smooth_l1(inside * (a - b)) for each element, and its gradient by a.

        `inputs` is [a, b], optionally followed by the inside and the outside weights. All arrays
        have the same shape.
        """

    @abstractmethod
    def reduce_sum(self, x: Array, factor: float, out: Array) -> None:
        """Write factor * sum(x), for x of any shape, to the one element of `out`."""

    @abstractmethod
    def reduce_mean(self, losses: Array, count: DeviceCount, divisor: Array, out: Array) -> None:
        """Write max(count, 1) to `divisor` and sum(losses) / divisor to `out`, each one element."""

    @abstractmethod
    def scale_loss_gradient(
        self, x: Array, sign: int, loss_weight: Array, divisor: Array, out: Array
    ) -> None:
        """Compute out = x * sign * loss_weight / divisor, where the last two have one element."""
