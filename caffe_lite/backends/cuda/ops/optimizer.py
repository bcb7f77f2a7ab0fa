"""Gradient clipping and weight updates on a GPU."""

from itertools import accumulate

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.cuda.launcher import count_chunks
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.optimizer import UpdateParams
from caffe_lite.backends.weight_cache import WeightCache

_SQUARES_PER_BLOCK = 1 << 14


class CudaOptimizerOps(CudaDevice):
    """`OptimizerOps` through kernels/optimizer.cu."""

    def compute_gradient_scale(
        self, gradients: list[Array], max_norm: float, base_scale: float, losses: Array
    ) -> Array:
        block_counts = [count_chunks(gradient.size, _SQUARES_PER_BLOCK) for gradient in gradients]
        offsets = accumulate(block_counts, initial=0)
        block_sums = self.empty((sum(block_counts),))
        for gradient, block_count, offset in zip(gradients, block_counts, offsets):
            self.kernels.launch_blocks(
                "sum_squares", block_count, gradient.size, gradient, block_sums[offset:]
            )
        gradient_scale = self.empty((1,))
        self.kernels.launch_blocks(
            "compute_gradient_scale",
            1,
            block_sums.size,
            block_sums,
            max_norm,
            base_scale,
            losses.size,
            losses,
            gradient_scale,
        )
        return gradient_scale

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
        self.kernels.launch(
            "update_weights",
            gradient.size,
            *params,
            learning_rate,
            gradient_scale,
            gradient,
            weight_cache.weights,
            history[0],
            history[-1],
            weight_cache.get_low_precision_for_write(),
            overflow_flag,
        )
