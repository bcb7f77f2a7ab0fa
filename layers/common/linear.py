"""The base of the convolutions, InnerProduct and Embed."""

import math
from collections.abc import Sequence
from typing import Any

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.backends.weight_cache import WeightCache
from caffe_lite.errors import LayerError
from caffe_lite.runtime.layer import FusionRole, Layer, Param


class LinearLayer(Layer):
    """A layer with weights for `num_output` outputs and, if `bias_term`, a (num_output,) bias."""

    replayable = True
    fusible_roles: Sequence[FusionRole] = (FusionRole.RELU,)
    backward_reads_bottom = True
    settings: Any
    num_output: int

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        weights_per_output = math.prod(self.declare_params(shapes)[0].shape) // self.num_output
        return 2 * weights_per_output * sum(map(math.prod, top_shapes))

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return True

    def _read_settings(self, field: str) -> None:
        self.settings = getattr(self.spec, field)
        self.num_output = self.settings.num_output
        if not self.num_output:
            raise LayerError(f"{field} needs a num_output above 0", field)

    def _declare_weights_and_bias(self, weight_shape: Shape) -> list[Param]:
        weights = Param(weight_shape, self.settings.weight_filler, "weight_filler")
        bias = Param((self.num_output,), self.settings.bias_filler, "bias_filler")
        return [weights, bias] if self.settings.bias_term else [weights]

    def _get_bias(self) -> WeightCache | None:
        return self.blobs[1].values.get_weight_cache() if self.settings.bias_term else None

    def _make_epilogue(self) -> Epilogue:
        return Epilogue(None, self._get_bias(), self.fused_activation)

    def _accumulate_bias_gradient(self, dy: Array) -> None:
        """Add `dy`, summed over all axes but its last, to the bias's gradient if that is needed."""
        if self.settings.bias_term and self.needs_param_gradient(1):
            rows = dy.reshape(dy.size // self.num_output, self.num_output)
            bias_gradient, accumulate = self.blobs[1].gradients.get_accumulator()
            self.ops.sum_columns(rows, bias_gradient, accumulate)
