"""The epilogue that the GEMM, Winograd and depthwise kernels apply before they store a result."""

import numpy as np

from caffe_lite.backends.cpu.jit import inlined
from caffe_lite.backends.cpu.kernels.common import Array
from caffe_lite.backends.cpu.kernels.simd import Vector, apply_relu, load_partial
from caffe_lite.backends.ops.epilogue import Epilogue

KernelEpilogue = tuple[Array, Array, bool, bool]
"""The scale, the bias, whether to apply ReLU, and whether a GEMM then adds to its output."""

_ABSENT = np.empty(0, np.float32)


def to_kernel_epilogue(epilogue: Epilogue, accumulate: bool = False) -> KernelEpilogue:
    """Flatten `epilogue`, with empty arrays for None so that each kernel is compiled only once."""
    scale = _ABSENT if epilogue.scale is None else epilogue.scale
    bias = epilogue.bias_array
    return scale, _ABSENT if bias is None else bias, epilogue.has_relu, accumulate


@inlined
def apply_to_vector(
    vector: Vector, epilogue: KernelEpilogue, first_channel: int, lane_count: int
) -> Vector:
    """Apply the scale, bias and ReLU to `lane_count` channels, starting at `first_channel`."""
    scale, bias, has_relu, _ = epilogue
    if len(scale):
        vector = vector * load_partial(scale, first_channel, lane_count)
    if len(bias):
        vector = vector + load_partial(bias, first_channel, lane_count)
    return apply_relu(vector) if has_relu else vector
