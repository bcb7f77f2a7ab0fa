"""The losses of the difference between two bottoms, both of which receive gradients."""

import math
from collections.abc import Sequence

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import PY_FASTER_RCNN, register

from ..common.rows import count_valid_items
from ..common.shapes import strip_trailing_ones
from ._base import Loss, RowLoss, iter_signed_bottoms

_DISTANCE_EPS = 1e-4
"""Caffe's guard against division by a distance of 0."""


@register("SmoothL1Loss", "smooth_l1_loss_param", origin=PY_FASTER_RCNN)
class SmoothL1Loss(Loss):
    """The box regression loss of Fast R-CNN: outside * f(inside * (prediction - target)).

    f(x) is (sigma * x) ** 2 / 2 if |x| < 1 / sigma ** 2, and |x| - 0.5 / sigma ** 2 otherwise. The
    sum is divided by N. With three bottoms it is the MATLAB release's, and divided by N * H * W.

    Bottoms: predictions (N, ...), targets and, optionally, inside and outside weights. All have the
        same shape, apart from trailing ones.
    Top: the loss.
    """

    bottom_counts: Sequence[int] = (2, 3, 4)

    def setup(self) -> None:
        self.sigma_squared: float = self.spec.smooth_l1_loss_param.sigma**2
        if not self.sigma_squared > 0:
            raise LayerError("sigma must be above 0", "sigma")

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        if len(set(map(strip_trailing_ones, shapes))) > 1 or not shapes[0]:
            raise LayerError(
                "the bottoms must all have the same shape. A box regressor has 4 outputs for "
                "each class, background included, or for each anchor",
                "bottom",
            )
        if len(shapes) == 3 and self.sigma_squared != 1 and math.prod(shapes[0][2:]) > 1:
            raise LayerError(
                "a SmoothL1Loss with 3 bottoms is the MATLAB release's, which has no sigma and "
                "divides by N * H * W. For py-faster-rcnn's, provide inside and outside weights",
                "sigma",
            )
        return [()]

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index < 2

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        predictions = bottom[0].values
        losses = self._compute_losses(bottom, nchw=not _have_same_layout(bottom))
        pixel_count = math.prod(predictions.shape[2:]) if len(bottom) == 3 else 1
        normalizer = count_valid_items(predictions, predictions.shape[0] * pixel_count)
        self._reduce_losses(losses, normalizer, top[0])

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        if not _have_same_layout(bottom):
            super().backward(top, propagate_down, bottom)
            return
        for sign, blob in iter_signed_bottoms(bottom, propagate_down):
            self._write_gradient(top[0], sign, blob.gradients.write())

    def _compute_losses(self, bottom: list[Blob], *, nchw: bool) -> Array:
        """Return the flat losses and save their gradients, in Caffe's or the device's order."""
        predictions = bottom[0].values
        size = math.prod(predictions.shape)
        inputs = [
            (blob.values.read_nchw() if nchw else blob.values.read()).reshape(size)
            for blob in bottom
        ]
        losses = self.ops.empty((size,))
        gradients = self.allocate_saved("gradients", (size,))
        valid_count = count_valid_items(predictions, size)
        self.ops.compute_smooth_l1_loss(inputs, self.sigma_squared, valid_count, losses, gradients)
        return losses


@register("EuclideanLoss")
class EuclideanLoss(RowLoss):
    """The squared error: sum((a - b) ** 2) / (2 * N).

    Bottoms: a (N, ...), and b with as many rows of the same size.
    Top: the loss.
    """

    bottom_counts = (2,)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        _validate_matching_rows(shapes[0], shapes[1])
        return [()]

    def compute_losses_and_gradients(self, bottoms: list[Array]) -> tuple[Array, Array]:
        difference = bottoms[0] - bottoms[1]
        return 0.5 * difference * difference, difference


@register("ContrastiveLoss", "contrastive_loss_param")
class ContrastiveLoss(RowLoss):
    """The loss of siamese nets (Hadsell et al., 2006), in the distance d between paired rows.

    A similar pair costs d ** 2. A dissimilar one costs max(margin - d, 0) ** 2 or, with
    `legacy_version`, max(margin - d ** 2, 0). The sum is divided by 2 * N.

    Bottoms: features a (N, C), features b (N, C), and labels (N,) that are 1 for similar pairs.
    Top: the loss.
    """

    bottom_counts = (3,)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        _validate_matching_rows(shapes[0], shapes[1])
        self._validate_label_shape(shapes[0], shapes[2])
        return [()]

    def compute_losses_and_gradients(self, bottoms: list[Array]) -> tuple[Array, Array]:
        xp = self.ops.xp
        settings = self.spec.contrastive_loss_param
        difference = bottoms[0] - bottoms[1]
        squared_distance = (difference * difference).sum(1, keepdims=True)
        if settings.legacy_version:
            dissimilar_loss = xp.maximum(settings.margin - squared_distance, 0)
            dissimilar_factor = -xp.sign(dissimilar_loss)
        else:
            distance = xp.sqrt(squared_distance)
            violation = xp.maximum(settings.margin - distance, 0)
            dissimilar_loss = violation * violation
            dissimilar_factor = -(violation / (distance + _DISTANCE_EPS))
        is_similar = xp.trunc(bottoms[2]) != 0
        losses = 0.5 * xp.where(is_similar, squared_distance, dissimilar_loss)
        return losses, xp.where(is_similar, 1, dissimilar_factor) * difference


def _have_same_layout(blobs: list[Blob]) -> bool:
    """Return whether the device arrays match: (N, C, H, 1) is NHWC, but (N, C, H) is not."""
    return len({blob.values.shape for blob in blobs}) == 1


def _validate_matching_rows(shape: Shape, other_shape: Shape) -> None:
    has_same_row_size = math.prod(shape[1:]) == math.prod(other_shape[1:])
    if not shape or shape[:1] != other_shape[:1] or not has_same_row_size:
        raise LayerError(
            "the first two bottoms must have the same number of rows, of the same size", "bottom"
        )
