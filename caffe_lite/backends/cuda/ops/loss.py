"""Losses and their reductions on a GPU."""

import numpy as np

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.loss import DeviceCount


class CudaLossOps(CudaDevice):
    """`LossOps` through kernels/loss.cu."""

    def compute_softmax_loss(
        self,
        probabilities: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        counted_mask = self.empty(labels.shape, np.int32)
        self.kernels.launch(
            "compute_softmax_loss",
            losses.size,
            probabilities,
            labels,
            ignore_label,
            *valid_count,
            *probabilities.shape[1:],
            losses,
            gradients,
            counted_mask,
        )
        return counted_mask

    def compute_sigmoid_loss(
        self,
        logits: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        counted_mask = self.empty(labels.shape, np.int32)
        self.kernels.launch(
            "compute_sigmoid_loss",
            logits.size,
            logits,
            labels,
            ignore_label,
            *valid_count,
            losses,
            gradients,
            counted_mask,
        )
        return counted_mask

    def compute_smooth_l1_loss(
        self,
        inputs: list[Array],
        sigma_squared: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> None:
        predictions, targets, inside_weights, outside_weights = [*inputs, None, None][:4]
        self.kernels.launch(
            "compute_smooth_l1_loss",
            losses.size,
            sigma_squared,
            *valid_count,
            losses,
            gradients,
            predictions,
            targets,
            inside_weights,
            outside_weights,
        )

    def reduce_sum(self, x: Array, factor: float, out: Array) -> None:
        self._launch_reduction(x, factor, DeviceCount(1), None, out)

    def reduce_mean(self, losses: Array, count: DeviceCount, divisor: Array, out: Array) -> None:
        self._launch_reduction(losses, 1, count, divisor, out)

    def scale_loss_gradient(
        self, x: Array, sign: int, loss_weight: Array, divisor: Array, out: Array
    ) -> None:
        self.kernels.launch("scale_loss_gradient", x.size, x, sign, loss_weight, divisor, out)

    def _launch_reduction(
        self, x: Array, factor: float, count: DeviceCount, divisor: Array | None, out: Array
    ) -> None:
        multiplier, counts = count
        counts_length = 0 if counts is None else counts.size
        self.kernels.launch_blocks(
            "reduce_sum", 1, x.size, x, factor, multiplier, counts_length, counts, divisor, out
        )
