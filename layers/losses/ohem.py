"""The losses of R-FCN, which also output each RoI's loss for online hard example mining."""

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import register

from ..common.rows import count_valid_items
from ..common.shapes import collapse_around_axis
from ._base import iter_signed_bottoms
from .classification import SoftmaxWithLoss
from .regression import SmoothL1Loss


@register("SoftmaxWithLossOHEM", "loss_param", "softmax_param", origin="R-FCN")
class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """A SoftmaxWithLoss that can output the loss of each label.

    Bottoms: logits (R, K, ...), and a label for each prediction.
    Tops: the loss and, optionally, the probabilities and the loss of each label. The latter has
        the labels' shape, or (R, 1, 1, 1) for (R,) labels.
    """

    bottom_counts = (2,)
    top_counts = (1, 2, 3)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        # R-FCN's labels are (R, 1, 1, 1), and its nets add this top to that of SmoothL1LossOHEM.
        label_shape = (*shapes[1], 1, 1, 1) if len(shapes[1]) == 1 else shapes[1]
        return [*super().reshape(shapes), label_shape]

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        shape = self._get_score_shape([blob.values.shape for blob in bottom])
        with bottom[0].gradients.write_nchw() as dx:
            self._write_gradient(top[0], 1, dx)
            if len(top) > 2:
                _add_position_gradient(self.read_saved("gradients", shape), 1, top[2], dx)


@register("SmoothL1LossOHEM", "loss_param", origin="R-FCN")
class SmoothL1LossOHEM(SmoothL1Loss):
    """A SmoothL1Loss with sigma 1 and loss_param's normalization, by default over R * H * W.

    Bottoms: predictions (R, C) or (R, C, H, W), targets and, optionally, inside weights.
    Tops: the loss and, optionally, the losses summed over the channels, as (R, 1, H, W).
    """

    bottom_counts = (2, 3)
    top_counts = (1, 2)

    def setup(self) -> None:
        self.sigma_squared = 1
        self._read_normalization()
        if self.spec.loss_param.HasField("ignore_label"):
            self.report_unsupported(
                "SmoothL1LossOHEM has no labels; remove ignore_label", "ignore_label"
            )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        [loss_shape] = super().reshape(shapes)
        if not 2 <= len(shapes[0]) <= 4:
            raise LayerError("the predictions must be (N, C) or (N, C, H, W)", "bottom")
        height, width = (*shapes[0][2:], 1, 1)[:2]
        return [loss_shape, (shapes[0][0], 1, height, width)]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        predictions = bottom[0].values
        losses = self._compute_losses(bottom, nchw=True)
        shape = collapse_around_axis(predictions.shape, 1)
        row_count, _, pixel_count = shape
        position_count = row_count * pixel_count
        valid_count = count_valid_items(predictions, position_count)
        normalizer = self._get_normalizer(
            predictions, valid_count, full_count=position_count, batch_size=row_count
        )
        self._reduce_losses(losses, normalizer, top[0])
        if len(top) > 1:
            top[1].values.copy_from_nchw(losses.reshape(shape).sum(1))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        gradients = self.read_saved("gradients", collapse_around_axis(bottom[0].values.shape, 1))
        for sign, blob in iter_signed_bottoms(bottom, propagate_down):
            with blob.gradients.write_nchw() as dx:
                self._write_gradient(top[0], sign, dx)
                if len(top) > 1:
                    _add_position_gradient(gradients, sign, top[1], dx)


def _add_position_gradient(gradients: Array, sign: int, position_losses: Blob, dx: Array) -> None:
    """Add the gradient from the top `position_losses` to `dx`. `gradients` is (outer, C, inner)."""
    outer, _, inner = gradients.shape
    factors = sign * position_losses.gradients.read_nchw().reshape(outer, 1, inner)
    dx += (gradients * factors).reshape(dx.shape)
