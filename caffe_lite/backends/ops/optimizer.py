"""Gradient clipping and weight updates."""

from abc import abstractmethod
from enum import IntEnum
from typing import NamedTuple

from caffe_lite.backends.device import Array, Device
from caffe_lite.backends.weight_cache import WeightCache


class OptimizerType(IntEnum):
    """The solver types, named and numbered as in caffe.proto. The kernels use the numbers."""

    SGD = 0
    Nesterov = 1
    AdaGrad = 2
    RMSProp = 3
    AdaDelta = 4
    Adam = 5


class UpdateParams(NamedTuple):
    """The hyperparameters of one blob's update that stay constant from step to step."""

    optimizer_type: int
    lr_multiplier: float
    l2_decay: float
    l1_decay: float
    momentum: float
    square_decay: float
    """RMSProp's rms_decay, or Adam's momentum2."""
    delta: float


class OptimizerOps(Device):
    """The solver's operations, over float32 arrays."""

    @abstractmethod
    def compute_gradient_scale(
        self, gradients: list[Array], max_norm: float, base_scale: float, losses: Array
    ) -> Array:
        """Return the (1,) array base_scale * min(1, max_norm / norm), for `update_weights`.

        The norm is the L2 norm of all `gradients` together. The result is NaN if an element of
        `losses` is not finite. The arrays may have any shapes.
        """

    @abstractmethod
    def update_weights(
        self,
        params: UpdateParams,
        learning_rate: Array,
        gradient_scale: Array,
        weight_cache: WeightCache,
        gradient: Array,
        history: list[Array],
        overflow_flag: Array,
    ) -> None:
        """Apply one optimizer step to the weights and their history, in place.

        Args:
            params: The optimizer type and its hyperparameters.
            learning_rate: (1,), before `lr_multiplier`.
            gradient_scale: (1,), which multiplies the gradient. NaN skips the step.
            weight_cache: The weights, of any shape.
            gradient: Shaped like the weights.
            history: Two arrays for AdaDelta and Adam, otherwise one, shaped like the weights.
            overflow_flag: On a device whose ReLU may hide NaN from the next loss, its first element
                becomes NaN if a new weight is not finite.
        """
