"""The losses that compare class scores with labels. The labels receive no gradient."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from caffe_lite.backends.device import FLOAT32, Array, Shape
from caffe_lite.backends.ops.loss import DeviceCount
from caffe_lite.errors import CaffeError, LayerError
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.proto.schema import BlobProto, get_enum_name
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.registry import register

from ..common.labels import ClassScoreLayer, validate_labels
from ..common.rows import count_valid_items, get_valid_row_mask
from ._base import LabelLoss, RowLoss

_MIN_PROBABILITY = 1e-20
"""Caffe clamps a probability to this before it takes the logarithm."""


@register("SoftmaxWithLoss", "loss_param", "softmax_param")
class SoftmaxWithLoss(ClassScoreLayer, LabelLoss):
    """The cross-entropy of a softmax: -log(softmax(logits)[label]), by default averaged.

    Bottoms: logits (N, K, ...) with the classes along `axis`, a label for each prediction and,
        optionally, a weight for each label. With weights, as in the MATLAB release, normalization
        VALID divides by their sum.
    Tops: the loss and, optionally, the probabilities in the shape of the logits.
    """

    bottom_counts: Sequence[int] = (2, 3)
    top_counts: Sequence[int] = (1, 2)

    def setup(self) -> None:
        super().setup()
        self.class_axis = self.spec.softmax_param.axis

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._get_score_shape(shapes)
        label_count = math.prod(shapes[1])
        if len(shapes) == 3 and math.prod(shapes[2]) != label_count:
            raise LayerError(
                f"there are {label_count} labels, but {math.prod(shapes[2])} label weights",
                "bottom",
            )
        return [(), shapes[0]]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return range(len(shapes)) if super().row_bottoms(shapes) else ()

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        ops = self.ops
        logits = bottom[0].values
        shape = self._get_score_shape([blob.values.shape for blob in bottom])
        outer, _, inner = shape
        labels = bottom[1].values.read_nchw().reshape(outer, inner)
        probabilities = ops.empty(shape)
        losses = ops.empty(labels.shape)
        gradients = self.allocate_saved("gradients", shape)
        ops.softmax_forward(logits.read_nchw().reshape(shape), probabilities)
        label_count = count_valid_items(logits, labels.size)
        is_counted = ops.compute_softmax_loss(
            probabilities, labels, self.ignore_label, label_count, losses, gradients
        )

        has_weights = len(bottom) == 3
        if has_weights:
            weights = bottom[2].values.read_nchw().reshape(outer, inner)
            weights = ops.xp.where(is_counted, weights, 0)
            # A label of weight 0 need not be a class index, in which case its loss is NaN.
            losses = ops.xp.where(weights != 0, losses * weights, 0)
            gradients *= weights.reshape(outer, 1, inner)
        if has_weights and self.normalization == "VALID":
            self._reduce_weighted_losses(losses, weights, top[0])
        else:
            normalizer = self._get_normalizer(
                logits, DeviceCount(1, is_counted), full_count=labels.size, batch_size=outer
            )
            self._reduce_losses(losses, normalizer, top[0])

        if len(top) > 1:
            top[1].values.copy_from_nchw(probabilities)
        if len(top) > 2:  # Only SoftmaxWithLossOHEM has a third top.
            top[2].values.copy_from_nchw(losses)

    def _read_host_labels(self, bottom: list[Blob]) -> np.ndarray | None:
        labels = super()._read_host_labels(bottom)
        if labels is None or len(bottom) == 2:
            return labels
        weights = bottom[2].values.read_host_if_available()
        return None if weights is None else labels.ravel()[weights.ravel() != 0]

    def _reduce_weighted_losses(self, losses: Array, weights: Array, loss: Blob) -> None:
        """Divide by the sum of the weights, which unlike a count may lie between 0 and 1."""
        divisor = self.allocate_saved("divisor", ())
        output = loss.values.write()
        self.ops.reduce_sum(weights, 1, divisor)
        divisor += divisor == 0  # This turns 0 into 1 without reading the sum back from a GPU.
        self.ops.reduce_sum(losses, 1, output)
        output /= divisor


@register("SigmoidCrossEntropyLoss", "loss_param")
class SigmoidCrossEntropyLoss(LabelLoss):
    """The logistic loss: log(1 + exp(logit)) - label * logit, by default divided by N.

    Bottoms: logits (N, ...), and as many labels from 0 to 1. They are paired in Caffe's flat
        order, whatever their shapes.
    Top: the loss.
    """

    bottom_counts = (2,)
    default_normalization = "BATCH_SIZE"

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        logit_count, label_count = map(math.prod, shapes)
        if logit_count != label_count:
            raise LayerError(
                f"each of the {logit_count} scores needs a label, but there are {label_count}. An "
                "RPN with this loss has one score for each anchor, not two",
                "bottom",
            )
        return [()]

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        labels = bottom[1].values.read_host_if_available()
        if labels is None:
            return
        is_valid = ((labels >= 0) & (labels <= 1)) | (np.trunc(labels) == self.ignore_label)
        if not is_valid.all():
            raise LayerError(
                f"label {labels[~is_valid][0]:g} is neither from 0 to 1 nor the ignore_label"
            )

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        scores = bottom[0].values
        size = math.prod(scores.shape)
        logits, labels = (blob.values.read_nchw().reshape(size) for blob in bottom)
        losses = self.ops.empty((size,))
        gradients = self.allocate_saved("gradients", (size,))
        is_counted = self.ops.compute_sigmoid_loss(
            logits, labels, self.ignore_label, count_valid_items(scores, size), losses, gradients
        )
        batch_size = math.prod(scores.shape[:1])
        normalizer = self._get_normalizer(
            scores, DeviceCount(1, is_counted), full_count=size, batch_size=batch_size
        )
        self._reduce_losses(losses, normalizer, top[0])


class _OneHotLoss(RowLoss):
    """A loss of (N, K) scores and (N,) labels, divided by N."""

    bottom_counts = (2,)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        self._validate_label_shape(shapes[0], shapes[1])
        return [()]

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index == 0

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        labels = bottom[1].values.read_host_if_available()
        if labels is not None:
            validate_labels(labels, class_count=math.prod(bottom[0].values.shape[1:]))

    def compute_losses_and_gradients(self, bottoms: list[Array]) -> tuple[Array, Array]:
        xp = self.ops.xp
        scores, labels = bottoms
        class_count = scores.shape[1]
        one_hot = xp.trunc(labels) == xp.arange(class_count)
        losses, gradients = self._compare_with_one_hot(scores, one_hot)
        return xp.where((labels >= 0) & (labels < class_count), losses, math.nan), gradients

    def _compare_with_one_hot(self, scores: Array, one_hot: Array) -> tuple[Array, Array]:
        """Return the (N, K) losses and gradients, for a bool mask of the labels."""
        raise NotImplementedError


@register("HingeLoss", "hinge_loss_param")
class HingeLoss(_OneHotLoss):
    """The one-versus-all hinge loss: max(0, 1 - t * score), squared for norm L2.

    t is 1 for the label's class and -1 for the others. The sum is divided by N.

    Bottoms: scores (N, K), and labels (N,).
    Top: the loss.
    """

    def _compare_with_one_hot(self, scores: Array, one_hot: Array) -> tuple[Array, Array]:
        xp = self.ops.xp
        signs = 1 - 2 * one_hot.astype(FLOAT32)
        margins = xp.maximum(1 + signs * scores, 0)
        if get_enum_name(self.spec.hinge_loss_param, "norm") == "L1":
            return margins, signs * xp.sign(margins)
        return margins * margins, 2 * signs * margins


@register("MultinomialLogisticLoss")
class MultinomialLogisticLoss(_OneHotLoss):
    """The mean of -log(probabilities[label]).

    Bottoms: probabilities (N, K), and labels (N,).
    Top: the loss.
    """

    def _compare_with_one_hot(self, scores: Array, one_hot: Array) -> tuple[Array, Array]:
        xp = self.ops.xp
        probabilities = xp.maximum(scores, _MIN_PROBABILITY)
        losses = xp.where(one_hot, -xp.log(probabilities), 0)
        return losses, xp.where(one_hot, -1 / probabilities, 0)


@register("InfogainLoss", "infogain_loss_param", "loss_param")
class InfogainLoss(ClassScoreLayer, LabelLoss):
    """The information gain loss: -sum(H[label] * log(softmax(logits))), by default averaged.

    It takes logits, as in Caffe 1.0. Older versions of Caffe took probabilities.

    Bottoms: logits (N, K, ...) with the classes along `axis`, a label for each prediction, and the
        (K, K) matrix H unless `source` names a .binaryproto file that holds it.
    Tops: the loss and, optionally, the probabilities in the shape of the logits.
    """

    bottom_counts = (2, 3)
    top_counts = (1, 2)

    def setup(self) -> None:
        super().setup()
        self.class_axis = self.spec.infogain_loss_param.axis
        self._matrix = self._read_matrix_file() if len(self.spec.bottom) == 2 else None

    def describe_conflict_with(self, source: Layer) -> str | None:
        if source.type != "Softmax":
            return None
        return (
            "InfogainLoss applies a softmax itself, as in Caffe 1.0, whereas py-faster-rcnn's "
            f"Caffe took probabilities. Connect it to the bottom of '{source.name}'"
        )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        _, class_count, _ = self._get_score_shape(shapes)
        for matrix_shape in shapes[2:] if self._matrix is None else [self._matrix.shape]:
            if math.prod(matrix_shape) != class_count**2:
                raise LayerError(
                    f"the infogain matrix must be {class_count} by {class_count}, but has "
                    f"{math.prod(matrix_shape)} elements"
                )
        return [(), shapes[0]]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        xp = self.ops.xp
        logits = bottom[0].values
        shape = self._get_score_shape([blob.values.shape for blob in bottom])
        outer, class_count, inner = shape
        labels = bottom[1].values.read_nchw().reshape(outer, 1, inner)
        probabilities = self.ops.empty(shape)
        self.ops.softmax_forward(logits.read_nchw().reshape(shape), probabilities)
        is_counted = (labels != self.ignore_label) & get_valid_row_mask(logits, shape)
        gains = self._gather_gains(bottom, labels, class_count)

        gradients = probabilities * gains.sum(1, keepdims=True) - gains
        self.allocate_saved("gradients", shape)[...] = xp.where(is_counted, gradients, 0)
        losses = -gains * xp.log(xp.maximum(probabilities, _MIN_PROBABILITY))
        valid_count = DeviceCount(1, is_counted.astype("int32"))
        normalizer = self._get_normalizer(
            logits, valid_count, full_count=labels.size, batch_size=outer
        )
        self._reduce_losses(xp.where(is_counted, losses, 0), normalizer, top[0])
        if len(top) > 1:
            top[1].values.copy_from_nchw(probabilities)

    def _gather_gains(self, bottom: list[Blob], labels: Array, class_count: int) -> Array:
        """Return each label's row of H as (outer, K, inner), or NaN if the label is no class."""
        xp = self.ops.xp
        if len(bottom) == 3:
            matrix = bottom[2].values.read_nchw()
        else:
            matrix = self.get_constant("matrix", self._matrix)
        is_class = (labels >= 0) & (labels < class_count)
        rows = xp.where(is_class, labels, 0).astype("int32")
        flat_indices = rows * class_count + xp.arange(class_count).reshape(class_count, 1)
        return xp.where(is_class, xp.take(matrix, flat_indices), math.nan)

    def _read_matrix_file(self) -> np.ndarray | None:
        """Return the flat matrix from `source`, or report an error and return None."""
        path = self.spec.infogain_loss_param.source
        if not path:
            self.report_unsupported(
                "provide the infogain matrix as a third bottom, or as infogain_loss_param's source"
            )
            return None
        try:
            blob_proto = BlobProto.FromString(read_bytes(path))
            return np.array(blob_proto.double_data or blob_proto.data, FLOAT32)
        except CaffeError as error:
            self.report_unsupported(str(error), "source")
        except DecodeError:
            self.report_unsupported(f"{path}: cannot be read as a .binaryproto", "source")
        return None
