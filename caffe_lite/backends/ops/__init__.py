"""The array operations that layers call and that each backend implements, one module per family.

Conventions that the docstrings rely on:

- Arrays are on the device, float32 and C-contiguous unless stated otherwise. An array that is
  called an activation may instead have the device's `compute_dtype`.
- Feature maps are channels-last, (N, H, W, C). The gradient of x is dx, and has the same shape.
- An operation overwrites its output arguments, unless `accumulate` makes it add to them.
- No operation waits for the device, and a value that changes from pass to pass is an array rather
  than a number. A sequence of calls can therefore be captured and replayed.
"""

from caffe_lite.backends.ops.boxes import BoxOps
from caffe_lite.backends.ops.convolution import ConvolutionOps
from caffe_lite.backends.ops.elementwise import ElementwiseOps
from caffe_lite.backends.ops.gemm import GemmOps
from caffe_lite.backends.ops.image import ImageOps
from caffe_lite.backends.ops.loss import LossOps
from caffe_lite.backends.ops.normalization import NormalizationOps
from caffe_lite.backends.ops.optimizer import OptimizerOps
from caffe_lite.backends.ops.pooling import PoolingOps
from caffe_lite.backends.ops.roi import RoiOps


class Ops(
    ImageOps,
    ElementwiseOps,
    GemmOps,
    ConvolutionOps,
    PoolingOps,
    RoiOps,
    NormalizationOps,
    LossOps,
    OptimizerOps,
    BoxOps,
):
    """A device with every family of operations."""
