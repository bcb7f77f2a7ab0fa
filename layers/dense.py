"""The layers whose weights are a matrix: InnerProduct and Embed."""

import math
from collections.abc import Collection

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Param, normalize_axis
from caffe_lite.runtime.registry import register

from .common.linear import LinearLayer
from .common.rows import get_valid_row_mask, read_as_matrix


@register("InnerProduct", "inner_product_param")
class InnerProduct(LinearLayer):
    """A fully connected layer: y = x @ weights.T + bias.

    A 4-D bottom is reordered to NCHW, which costs less than reordering the weights to NHWC.

    Bottom: any shape. The axes from `axis` on are flattened into the inputs.
    Top: the bottom's axes before `axis`, and then num_output.
    Params: weights (num_output, inputs), or their transpose with `transpose`, and a bias.
    """

    def setup(self) -> None:
        self._read_settings("inner_product_param")

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        _, input_count = self._get_matrix_shape(shapes[0])
        shape = (self.num_output, input_count)
        return self._declare_weights_and_bias(shape[::-1] if self.settings.transpose else shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        axis = normalize_axis(self.settings.axis, shapes[0])
        return [(*shapes[0][:axis], self.num_output)]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if normalize_axis(self.settings.axis, shapes[0]) else ()

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        x = self._read_input(bottom[0])
        with top[0].values.write_nchw() as output:
            y = output.reshape(len(x), self.num_output)
            self.ops.matmul(x, self._get_weights().T, y, epilogue=self._make_epilogue())

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        row_count, input_count = self._get_matrix_shape(bottom[0].values.shape)
        dy = top[0].gradients.read_nchw().reshape(row_count, self.num_output)
        self._accumulate_bias_gradient(dy)
        dy = self.ops.to_compute_dtype(dy)
        if self.needs_param_gradient(0):
            x = self._read_input(bottom[0])
            dw, accumulate = self.blobs[0].gradients.get_accumulator()
            if self.settings.transpose:
                self.ops.matmul(x.T, dy, dw, accumulate)
            else:
                self.ops.matmul(dy.T, x, dw, accumulate)
        if propagate_down[0]:
            with bottom[0].gradients.write_nchw() as dx:
                self.ops.matmul(dy, self._get_weights(), dx.reshape(row_count, input_count))

    def _get_matrix_shape(self, shape: Shape) -> tuple[int, int]:
        axis = normalize_axis(self.settings.axis, shape)
        return math.prod(shape[:axis]), math.prod(shape[axis:])

    def _read_input(self, blob: Blob) -> Array:
        return self.ops.to_compute_dtype(read_as_matrix(blob.values, self.settings.axis))

    def _get_weights(self) -> Array:
        """Return the weights as (num_output, inputs), in the compute dtype."""
        weights = self.blobs[0].values.get_weight_cache().get_as_dtype(self.ops.compute_dtype)
        return weights.T if self.settings.transpose else weights


@register("Embed", "embed_param")
class Embed(LinearLayer):
    """An embedding lookup: y = weights[index] + bias.

    Bottom: indices from 0 to input_dim - 1, of any shape. It receives no gradient.
    Top: the bottom's axes, and then num_output.
    Params: weights (input_dim, num_output), and a bias.
    """

    fusible_roles = ()

    def setup(self) -> None:
        self._read_settings("embed_param")
        self.input_dim: int = self.settings.input_dim
        if not self.input_dim:
            raise LayerError("embed_param needs an input_dim above 0", "embed_param")

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        return self._declare_weights_and_bias((self.input_dim, self.num_output))

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [(*shapes[0], self.num_output)]

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        return False

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return math.prod(top_shapes[0]) if self.settings.bias_term else 0

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        indices = bottom[0].values.read_host_if_available()
        if indices is None:
            return
        invalid_indices = indices[~self._is_in_range(indices)]
        if invalid_indices.size:
            raise LayerError(
                f"index {invalid_indices[0]:g} is not from 0 to {self.input_dim - 1}", "input_dim"
            )

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        xp = self.ops.xp
        indices = bottom[0].values
        # An invalid index that the host has not seen gives NaN, unless it is in a padding row.
        is_invalid = ~self._is_in_range(indices.read_nchw())
        is_invalid = is_invalid & get_valid_row_mask(indices, indices.shape)
        y = xp.take(self.blobs[0].values.read(), self._read_indices(bottom[0]), axis=0)
        self.ops.apply_epilogue_in_place(y, Epilogue(bias=self._get_bias()))
        top[0].values.copy_from_nchw(xp.where(is_invalid.reshape(len(y), 1), math.nan, y))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        indices = self._read_indices(bottom[0])
        dy = top[0].gradients.read_nchw().reshape(len(indices), self.num_output)
        self._accumulate_bias_gradient(dy)
        if self.needs_param_gradient(0):
            self.ops.xp.add.at(self.blobs[0].gradients.modify(), indices, dy)

    def _is_in_range(self, indices: Array) -> Array:
        return (indices >= 0) & (indices < self.input_dim)

    def _read_indices(self, blob: Blob) -> Array:
        """Return the indices as a flat int32 array, with 0 for any that is out of range."""
        indices = blob.values.read_nchw().reshape(math.prod(blob.values.shape))
        return self.ops.xp.where(self._is_in_range(indices), indices, 0).astype("int32")
