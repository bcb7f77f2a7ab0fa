"""The weight update, and the history that it keeps."""

import math
from functools import partial
from typing import Any

import numpy as np

from caffe_lite.backends.ops.optimizer import OptimizerType, UpdateParams
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.parameters import are_shapes_compatible
from caffe_lite.runtime.tensor import Tensor


class Optimizer:
    """Gradient clipping, weight decay and the update of one of Caffe's solver types.

    Args:
        settings: The SolverParameter message, which is read at each update.
        losses: The tensor of a `LossBuffer`. While any element is not finite, updates do nothing.

    Attributes:
        history_length: The number of history tensors for each parameter.
        history: The momentum and the other running averages, in a solver state's order.
    """

    def __init__(
        self, net: Net, settings: Any, optimizer_type: OptimizerType, losses: Tensor
    ) -> None:
        self._net = net
        self._settings = settings
        self._type = optimizer_type
        self._losses = losses
        self._learning_rate = Tensor(net.context)
        has_two_moments = optimizer_type in (OptimizerType.AdaDelta, OptimizerType.Adam)
        self.history_length = 2 if has_two_moments else 1
        self.history = [
            Tensor(net.context, parameter.blob.shape, is_activation=False)
            for _ in range(self.history_length)
            for parameter in net.parameters
        ]

    def check_history(self, arrays: list[np.ndarray], state_path: PathLike) -> None:
        """Raise a CaffeError unless a solver state's history fits this optimizer."""
        stored_shapes = [array.shape for array in arrays]
        if not are_shapes_compatible(stored_shapes, [tensor.shape for tensor in self.history]):
            raise CaffeError(
                f"{state_path}: the stored history ({len(arrays)} blobs) does not fit this net "
                f"under {self._type.name} ({len(self.history)} blobs); the state is from another "
                "net or solver type"
            )

    def update_weights(self, iteration: int, learning_rate: float, pass_count: int) -> None:
        """Apply the net's gradients, which are sums over `pass_count` passes."""
        settings = self._settings
        if self._type == OptimizerType.Adam:  # Correct the bias of moments that start at zero.
            step_count = iteration + 1
            first_correction = 1 - settings.momentum**step_count
            second_correction = 1 - settings.momentum2**step_count
            learning_rate *= math.sqrt(second_correction) / first_correction
        self._learning_rate.assign_if_changed([learning_rate])
        variant = (self._get_update_params(1, 1), settings.clip_gradients, pass_count)
        self._net.capture_cache.run("update", variant, partial(self._run_update, pass_count))

    def _get_update_params(self, lr_mult: float, decay_mult: float) -> UpdateParams:
        settings = self._settings
        weight_decay = settings.weight_decay * decay_mult
        is_l2 = settings.regularization_type == "L2"
        is_adam = self._type == OptimizerType.Adam
        return UpdateParams(
            optimizer_type=self._type,
            lr_multiplier=lr_mult,
            l2_decay=weight_decay if is_l2 else 0.0,
            l1_decay=0.0 if is_l2 else weight_decay,
            momentum=settings.momentum,
            square_decay=settings.momentum2 if is_adam else settings.rms_decay,
            delta=settings.delta,
        )

    def _run_update(self, pass_count: int) -> None:
        ops = self._net.context.ops
        parameters = self._net.parameters
        losses = self._losses.modify()
        max_norm = math.inf
        clipped_gradients = []
        if self._settings.clip_gradients >= 0:
            max_norm = self._settings.clip_gradients
            tensors = [parameter.blob.gradients for parameter in parameters]
            clipped_gradients = [tensor.read() for tensor in tensors if not tensor.is_cleared]
        scale = ops.compute_gradient_scale(clipped_gradients, max_norm, 1 / pass_count, losses)

        for index, parameter in enumerate(parameters):
            if not parameter.lr_mult:
                continue
            try:
                parameter.blob.values.modify()
                gradient = parameter.blob.gradients.read()
                history = [tensor.modify() for tensor in self.history[index :: len(parameters)]]
            except MemoryError:
                raise parameter.owner.create_error(ops.describe_out_of_memory()) from None
            weights = parameter.blob.values.get_weight_cache()
            params = self._get_update_params(parameter.lr_mult, parameter.decay_mult)
            learning_rate = self._learning_rate.read()
            ops.update_weights(params, learning_rate, scale, weights, gradient, history, losses)
