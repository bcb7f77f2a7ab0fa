"""Losses on the CPU."""

import numpy as np

from caffe_lite.backends.cpu.device import CpuDevice
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.loss import DeviceCount, LossOps

_MIN_PROBABILITY = np.finfo(np.float32).tiny


class CpuLossOps(CpuDevice, LossOps):
    """Losses in NumPy, since their arrays are small."""

    def compute_softmax_loss(
        self,
        probabilities: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        is_counted = labels != ignore_label
        is_counted.reshape(-1)[_read_count(valid_count) :] = False
        one_hot = np.trunc(labels)[:, None] == np.arange(probabilities.shape[1])[:, None]
        likelihoods = np.where(one_hot.any(1), (probabilities * one_hot).sum(1), np.nan)
        losses[...] = np.where(is_counted, -np.log(np.maximum(likelihoods, _MIN_PROBABILITY)), 0)
        gradients[...] = np.where(is_counted[:, None], probabilities - one_hot, 0)
        return is_counted.astype(np.int32)

    def compute_sigmoid_loss(
        self,
        logits: Array,
        labels: Array,
        ignore_label: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> Array:
        is_counted = np.trunc(labels) != ignore_label
        is_counted[_read_count(valid_count) :] = False
        # This form never exponentiates a positive number, which could overflow.
        is_positive = logits >= 0
        decay = np.exp(-np.abs(logits))
        probabilities = np.where(is_positive, 1, decay) / (1 + decay)
        losses[...] = np.where(is_counted, logits * (is_positive - labels) + np.log1p(decay), 0)
        gradients[...] = np.where(is_counted, probabilities - labels, 0)
        return is_counted.astype(np.int32)

    def compute_smooth_l1_loss(
        self,
        inputs: list[Array],
        sigma_squared: float,
        valid_count: DeviceCount,
        losses: Array,
        gradients: Array,
    ) -> None:
        inside_weights = inputs[2] if len(inputs) > 2 else 1
        outside_weights = inputs[3] if len(inputs) > 3 else 1
        difference = (inputs[0] - inputs[1]) * inside_weights
        derivative = np.clip(difference * sigma_squared, -1, 1)
        # One expression covers both the quadratic and the linear range.
        losses[...] = (
            outside_weights * derivative * (difference - derivative * (0.5 / sigma_squared))
        )
        gradients[...] = outside_weights * inside_weights * derivative
        padding_start = _read_count(valid_count)
        losses.reshape(-1)[padding_start:] = 0
        gradients.reshape(-1)[padding_start:] = 0

    def reduce_sum(self, x: Array, factor: float, out: Array) -> None:
        out[...] = x.sum() * np.float32(factor)

    def reduce_mean(self, losses: Array, count: DeviceCount, divisor: Array, out: Array) -> None:
        divisor[...] = max(_read_count(count), 1)
        out[...] = losses.sum() / divisor

    def scale_loss_gradient(
        self, x: Array, sign: int, loss_weight: Array, divisor: Array, out: Array
    ) -> None:
        np.multiply(x, loss_weight * sign / divisor, out=out)


def _read_count(count: DeviceCount) -> int:
    return count.multiplier * (1 if count.counts is None else int(count.counts.sum()))
