"""The fused weight update of each optimizer type."""

import math

from caffe_lite.backends.cpu.jit import inlined, kernel
from caffe_lite.backends.cpu.kernels.common import ONE, ZERO, Array, Float, f32
from caffe_lite.backends.ops.optimizer import OptimizerType


@inlined
def _regularize_gradient(
    gradient: Float, weight: Float, scale: Float, l2_decay: Float, l1_decay: Float
) -> Float:
    sign = f32(weight > ZERO) - f32(weight < ZERO)
    return gradient * scale + l2_decay * weight + l1_decay * sign


@kernel
def update_weights(
    start: int,
    stop: int,
    optimizer_type: int,
    hyperparameters: Array,
    weights: Array,
    gradients: Array,
    history: Array,
    second_history: Array,
) -> None:
    """Apply one optimizer step to flat arrays of equal length. An item is a weight.

    `hyperparameters` is (7,): the gradient scale, the learning rate, and the last five fields of
    `UpdateParams`. Only AdaDelta and Adam use `second_history`.
    """
    scale, learning_rate, l2_decay, l1_decay, momentum, square_decay, delta = hyperparameters
    w = weights[start:stop]
    dw = gradients[start:stop]
    h1 = history[start:stop]
    h2 = second_history[start:stop]
    # Each type has a separate loop, so that LLVM vectorizes it.
    if optimizer_type == OptimizerType.SGD.value:
        for i in range(len(w)):
            g = _regularize_gradient(dw[i], w[i], scale, l2_decay, l1_decay)
            step = momentum * h1[i] + learning_rate * g
            h1[i] = step
            w[i] -= step
    elif optimizer_type == OptimizerType.Nesterov.value:
        for i in range(len(w)):
            g = _regularize_gradient(dw[i], w[i], scale, l2_decay, l1_decay)
            previous_step = h1[i]
            h1[i] = momentum * previous_step + learning_rate * g
            w[i] -= (ONE + momentum) * h1[i] - momentum * previous_step
    elif optimizer_type == OptimizerType.AdaDelta.value:
        for i in range(len(w)):
            g = _regularize_gradient(dw[i], w[i], scale, l2_decay, l1_decay)
            h1[i] = momentum * h1[i] + (ONE - momentum) * g * g
            step = g * math.sqrt((h2[i] + delta) / (h1[i] + delta))
            h2[i] = momentum * h2[i] + (ONE - momentum) * step * step
            w[i] -= learning_rate * step
    elif optimizer_type == OptimizerType.Adam.value:
        for i in range(len(w)):
            g = _regularize_gradient(dw[i], w[i], scale, l2_decay, l1_decay)
            h1[i] = momentum * h1[i] + (ONE - momentum) * g
            h2[i] = square_decay * h2[i] + (ONE - square_decay) * g * g
            w[i] -= learning_rate * h1[i] / (math.sqrt(h2[i]) + delta)
    else:  # AdaGrad sums the squares, and RMSProp keeps their moving average.
        is_adagrad = optimizer_type == OptimizerType.AdaGrad.value
        history_factor = ONE if is_adagrad else square_decay
        square_factor = ONE if is_adagrad else ONE - square_decay
        for i in range(len(w)):
            g = _regularize_gradient(dw[i], w[i], scale, l2_decay, l1_decay)
            h1[i] = history_factor * h1[i] + square_factor * g * g
            w[i] -= learning_rate * g / (math.sqrt(h1[i]) + delta)
