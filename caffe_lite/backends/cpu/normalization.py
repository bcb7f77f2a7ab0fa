"""Local response normalization and softmax on the CPU."""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice, count_rows
from caffe_lite.backends.cpu.kernels import lrn
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.normalization import LrnParams, NormalizationOps


class CpuNormalizationOps(CpuDevice, NormalizationOps):
    """LRN as kernels, and softmax in NumPy."""

    def lrn_forward(self, x: Array, params: LrnParams, base: Array, y: Array) -> None:
        radii = params.pixel_radius, params.channel_radius
        coefficients = np.array([params.k, params.alpha, params.beta], np.float32)
        arguments = x, radii, coefficients, base, y
        self.run_parallel(lrn.lrn_forward, count_rows(x), 4 * x.size, *arguments)

    def lrn_backward(self, x: Array, params: LrnParams, base: Array, dy: Array, dx: Array) -> None:
        ratios = self.get_workspace("lrn", x.shape)
        beta = np.float32(params.beta)
        ratio_arguments = dy.reshape(-1), base.reshape(-1), beta, ratios.reshape(-1)
        self.run_parallel(lrn.compute_ratios, x.size, x.size, *ratio_arguments)
        radii = params.pixel_radius, params.channel_radius
        factor = np.float32(2 * params.alpha * params.beta)
        arguments = x, radii, factor, base, ratios, dx
        self.run_parallel(lrn.lrn_backward, count_rows(x), 4 * x.size, *arguments)

    def softmax_forward(self, x: Array, y: Array) -> None:
        if not x.size:
            return
        # NumPy reduces quickly only over an outer axis, so the classes go first.
        logits = np.ascontiguousarray(x.transpose(1, 0, 2))
        exponentials = np.exp(logits - logits.max(0))
        np.divide(exponentials, exponentials.sum(0), out=y.transpose(1, 0, 2))

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        np.multiply(y, dy - (y * dy).sum(1, keepdims=True), out=dx)
