"""The per-channel scale, bias and activation that end a convolution, a GEMM or an addition."""

from enum import IntEnum
from typing import NamedTuple

from caffe_lite.backends.device import Array
from caffe_lite.backends.weight_cache import WeightCache


class Activation(IntEnum):
    """The activation functions that an epilogue can apply."""

    NONE = 0
    RELU = 1


_RELU = Activation.RELU  # Reading an enum member is slow, and every layer call does so.


class Epilogue(NamedTuple):
    """The function activation(x * scale + bias), applied along the last axis of a result.

    A backend fuses it into the kernel that computes the result where it can, and otherwise applies
    it in a second pass.
    """

    scale: Array | None = None
    """(C,) float32."""
    bias: WeightCache | Array | None = None
    """(C,) float32. Pass a learned bias as its cache: cuDNN and cuBLASLt need it in the result's
    dtype, and only the cache keeps that conversion between passes."""
    activation: Activation = Activation.NONE

    @property
    def bias_array(self) -> Array | None:
        """The bias as a float32 array."""
        return self.bias.weights if isinstance(self.bias, WeightCache) else self.bias

    @property
    def has_relu(self) -> bool:
        """Whether the activation is ReLU."""
        return self.activation is _RELU

    @property
    def has_affine(self) -> bool:
        """Whether there is a scale or a bias."""
        return self.scale is not None or self.bias is not None

    @property
    def is_identity(self) -> bool:
        """Whether it leaves a result unchanged."""
        return self.scale is None and self.bias is None and not self.activation


NO_EPILOGUE = Epilogue()
