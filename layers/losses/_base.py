"""The base classes of the loss layers."""

import math
from collections.abc import Iterator

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.loss import DeviceCount
from caffe_lite.errors import LayerError
from caffe_lite.proto.schema import get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.tensor import Tensor

from ..common.labels import read_ignore_label
from ..common.rows import count_valid_items, get_valid_row_mask, read_as_matrix


class Loss(Layer):
    """A layer whose first top is a scalar: a sum of losses, divided by a normalizer.

    Forward saves the sum's gradient with respect to the first bottom as "gradients", so backward
    only has to scale it. If the second bottom is differentiable, its gradient is the negation.
    """

    replayable = True
    is_loss = True
    default_normalization = "VALID"
    normalizer_multiplier = 1
    """The trainer sets this to the batch size if pre_fixed_normalizer is meant for one image."""

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        return math.prod(shapes[0])

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        for sign, blob in iter_signed_bottoms(bottom, propagate_down):
            with blob.gradients.write_nchw() as dx:
                self._write_gradient(top[0], sign, dx)

    def _read_normalization(self) -> None:
        settings = self.spec.loss_param
        self.normalization = self.default_normalization
        if settings.HasField("normalization"):
            self.normalization = get_enum_name(settings, "normalization")
        elif settings.HasField("normalize"):
            self.normalization = "VALID" if settings.normalize else "BATCH_SIZE"
        # R-FCN's number for PRE_FIXED is Caffe's number for NONE, so only the name is unambiguous.
        if settings.HasField("pre_fixed_normalizer") and self.normalization != "PRE_FIXED":
            self.report_unsupported(
                "pre_fixed_normalizer needs normalization: PRE_FIXED, written by name",
                "pre_fixed_normalizer",
            )
        if not math.isfinite(settings.pre_fixed_normalizer):
            self.report_unsupported("pre_fixed_normalizer must be finite", "pre_fixed_normalizer")

    def _get_normalizer(
        self, scores: Tensor, valid_count: DeviceCount, *, full_count: int, batch_size: int
    ) -> DeviceCount | float:
        """Return the divisor that `normalization` selects.

        Args:
            scores: The first bottom, whose padding rows are subtracted from the last two counts.
            valid_count: The number of predictions whose label is not ignored.
            full_count: The number of all predictions.
            batch_size: The number of rows.
        """
        if self.normalization == "VALID":
            return valid_count
        if self.normalization == "FULL":
            return count_valid_items(scores, full_count)
        if self.normalization == "BATCH_SIZE":
            return count_valid_items(scores, batch_size)
        if self.normalization == "PRE_FIXED":
            normalizer: float = max(self.spec.loss_param.pre_fixed_normalizer, 1)
            return normalizer * self.normalizer_multiplier
        return DeviceCount(1)

    def _reduce_losses(self, losses: Array, normalizer: DeviceCount | float, loss: Blob) -> None:
        """Write sum(losses) / normalizer to `loss`, and save the divisor for backward."""
        divisor = self.allocate_saved("divisor", ())
        output = loss.values.write()
        if isinstance(normalizer, DeviceCount):
            self.ops.reduce_mean(losses, normalizer, divisor, output)
        else:
            divisor.fill(normalizer)
            self.ops.reduce_sum(losses, 1 / normalizer, output)

    def _write_gradient(self, loss: Blob, sign: int, dx: Array) -> None:
        """Write the saved gradients, times `sign` and the loss weight, over the divisor."""
        gradients = self.read_saved("gradients", dx.shape)
        divisor = self.read_saved("divisor", ())
        self.ops.scale_loss_gradient(gradients, sign, loss.gradients.read(), divisor, dx)


class LabelLoss(Loss):
    """A loss of scores and labels, with the ignore_label and normalization of loss_param."""

    def setup(self) -> None:
        self.ignore_label = read_ignore_label(self.spec.loss_param)
        self._read_normalization()

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index == 0


class RowLoss(Loss):
    """A loss that is divided by the number of rows, written with the device's array module."""

    def compute_losses_and_gradients(self, bottoms: list[Array]) -> tuple[Array, Array]:
        """Return the terms of the loss, and their sum's gradient with respect to the first bottom.

        Each bottom and each result is a matrix with N rows.
        """
        raise NotImplementedError

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index < 2

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        xp = self.ops.xp
        scores = bottom[0].values
        matrices = [read_as_matrix(blob.values) for blob in bottom]
        losses, gradients = self.compute_losses_and_gradients(matrices)
        valid_mask = get_valid_row_mask(scores, gradients.shape)
        self.allocate_saved("gradients", gradients.shape)[...] = xp.where(valid_mask, gradients, 0)
        row_count = count_valid_items(scores, len(gradients))
        self._reduce_losses(xp.where(valid_mask, losses, 0), row_count, top[0])

    def _validate_label_shape(self, score_shape: Shape, label_shape: Shape) -> None:
        if not score_shape or label_shape[:1] != score_shape[:1] or math.prod(label_shape[1:]) != 1:
            raise LayerError("there must be one label for each row of the first bottom", "bottom")


def iter_signed_bottoms(
    bottom: list[Blob], propagate_down: list[bool]
) -> Iterator[tuple[int, Blob]]:
    """Yield (1, the first bottom) and (-1, the second bottom), each if it needs a gradient."""
    for sign, blob, needs_gradient in zip((1, -1), bottom, propagate_down):
        if needs_gradient:
            yield sign, blob
