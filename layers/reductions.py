"""The layers that reduce axes: Reduction and ArgMax."""

import math
from collections.abc import Collection

import numpy as np

from caffe_lite.backends.device import FLOAT32, Array, Shape
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer, normalize_axis
from caffe_lite.runtime.registry import register

from .common.rows import read_as_matrix
from .common.shapes import collapse_around_axis, replace_axis_length, view_as_nchw


@register("Reduction", "reduction_param")
class Reduction(Layer):
    """The sum of x (SUM), |x| (ASUM) or x ** 2 (SUMSQ), or the mean (MEAN), times `coeff`.

    Bottom: any shape. All axes from `axis` on are reduced.
    Top: the bottom's axes before `axis`.
    """

    replayable = True

    def setup(self) -> None:
        self.settings = self.spec.reduction_param
        self.operation = get_enum_name(self.settings, "operation")
        self.backward_reads_bottom = self.operation in ("ASUM", "SUMSQ")

    def get_axis(self, shape: Shape) -> int:
        """Return the first reduced axis of a bottom of `shape`."""
        return normalize_axis(self.settings.axis, shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        return [shapes[0][: self.get_axis(shapes[0])]]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0,) if self.get_axis(shapes[0]) else ()

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return math.prod(shapes[0])

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        shape = bottom[0].values.shape
        terms = read_as_matrix(bottom[0].values, self.get_axis(shape))
        if self.operation == "ASUM":
            terms = self.ops.xp.abs(terms)
        elif self.operation == "SUMSQ":
            terms = self.ops.xp.square(terms)
        top[0].values.copy_from_nchw(terms.sum(1) * self._compute_factor(shape))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        shape = bottom[0].values.shape
        dy = top[0].gradients.read_nchw()
        broadcast_shape = (*dy.shape, *[1] * (len(shape) - dy.ndim))
        dx = dy.reshape(broadcast_shape) * self._compute_factor(shape)
        if self.backward_reads_bottom:
            x = view_as_nchw(bottom[0].values.read())
            dx = dx * (self.ops.xp.sign(x) if self.operation == "ASUM" else 2 * x)
        view_as_nchw(bottom[0].gradients.write())[...] = dx

    def _compute_factor(self, shape: Shape) -> float:
        divisor = math.prod(shape[self.get_axis(shape) :]) if self.operation == "MEAN" else 1
        return float(self.settings.coeff / max(divisor, 1))


@register("ArgMax", "argmax_param")
class ArgMax(Layer):
    """The `top_k` largest elements. The later index wins a tie, and there is no gradient.

    Bottom: any shape with at least one axis.
    Top with `axis`: the bottom's shape with top_k in that axis. It holds the indices or, with
        `out_max_val`, the values.
    Top without `axis`: (N, 1, top_k) indices into each flattened row or, with `out_max_val`,
        (N, 2, top_k) indices and values. Trailing ones pad it to the bottom's rank.
    """

    replayable = True

    def setup(self) -> None:
        self.settings = self.spec.argmax_param

    def get_axis(self, shape: Shape) -> int | None:
        """Return the searched axis of a bottom of `shape`, or None if entire rows are searched."""
        if not self.settings.HasField("axis"):
            return None
        return normalize_axis(self.settings.axis, shape)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        shape = shapes[0]
        axis = self.get_axis(shape)
        top_k = self.settings.top_k
        if not shape:
            raise LayerError("the bottom must have at least 1 axis")
        candidate_count = math.prod(shape[1:]) if axis is None else shape[axis]
        if not 1 <= top_k <= candidate_count:
            raise LayerError(f"top_k must be from 1 to {candidate_count}, not {top_k}", "top_k")
        if axis is None:
            output_count = 2 if self.settings.out_max_val else 1
            return [(shape[0], output_count, top_k, *[1] * len(shape[3:]))]
        return [replace_axis_length(shape, axis, top_k)]

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return () if self.get_axis(shapes[0]) == 0 else (0,)

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return int(self.settings.top_k * math.prod(shapes[0]))

    def get_window(self, shapes: list[Shape]) -> Window | None:
        return Window(1, 1) if self.get_axis(shapes[0]) in (0, 1) else None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        tensor = bottom[0].values
        axis = self.get_axis(tensor.shape)
        if axis is None:
            x = read_as_matrix(tensor)[..., None]
        else:
            x = tensor.read_nchw().reshape(collapse_around_axis(tensor.shape, axis))
        indices = self._find_top_indices(x)
        outputs = [indices] if axis is None or not self.settings.out_max_val else []
        if self.settings.out_max_val:
            outputs.append(self.ops.xp.take_along_axis(x, indices, axis=1))
        with top[0].values.write_nchw() as y:
            for index, output in enumerate(outputs):
                y.reshape(len(x), len(outputs), *output.shape[1:])[:, index] = output

    def _find_top_indices(self, x: Array) -> Array:
        """Return (outer, top_k, inner) int32 indices into axis 1 of (outer, length, inner) `x`.

        It repeats argmax, because a GPU's sort cannot be captured in a graph.
        """
        xp = self.ops.xp
        last_index = x.shape[1] - 1
        indices = self.ops.empty(replace_axis_length(x.shape, 1, self.settings.top_k), np.int32)
        # Reversing gives ties to the later index. Clamping reserves -inf for selected elements.
        remaining = xp.maximum(x[:, ::-1], float(np.finfo(FLOAT32).min))
        for rank in range(self.settings.top_k):
            if rank:
                original_indices = last_index - xp.arange(last_index + 1).reshape(-1, 1)
                is_selected = original_indices == indices[:, rank - 1 : rank]
                remaining = xp.where(is_selected, -math.inf, remaining)
            indices[:, rank] = last_index - xp.argmax(remaining, axis=1)
        return indices
