"""Gradient clipping and weight updates on the CPU."""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.cpu.kernels import optimizer as kernels
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.optimizer import OptimizerOps, UpdateParams
from caffe_lite.backends.weight_cache import WeightCache

_MAX_DOT_LENGTH = 1 << 22
"""A longer float32 dot product would lose precision."""


class CpuOptimizerOps(CpuDevice, OptimizerOps):
    """The solver's operations. The CPU's ReLU propagates NaN, so it sets no overflow flag."""

    def compute_gradient_scale(
        self, gradients: list[Array], max_norm: float, base_scale: float, losses: Array
    ) -> Array:
        squared_norm = np.float32(0)
        for gradient in gradients:
            for start in range(0, gradient.size, _MAX_DOT_LENGTH):
                chunk = gradient.reshape(-1)[start : start + _MAX_DOT_LENGTH]
                squared_norm += chunk @ chunk
        norm = np.sqrt(squared_norm)
        scale = np.float32(base_scale)
        if norm > max_norm:
            scale = scale * np.float32(max_norm) / norm
        return np.array([scale if np.isfinite(losses).all() else np.nan], np.float32)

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
        if not gradient_scale[0] >= 0:  # NaN skips the step.
            return
        blob_learning_rate = learning_rate[0] * np.float32(params.lr_multiplier)
        hyperparameters = np.array([gradient_scale[0], blob_learning_rate, *params[2:]], np.float32)
        self.run_parallel(
            kernels.update_weights,
            gradient.size,
            gradient.size,
            int(params.optimizer_type),
            hyperparameters,
            weight_cache.weights.reshape(-1),
            gradient.reshape(-1),
            history[0].reshape(-1),
            history[-1].reshape(-1),
        )
