"""The Accuracy layer."""

from collections.abc import Collection

from caffe_lite.backends.device import FLOAT32, Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import register

from ..common.labels import ClassScoreLayer, read_ignore_label
from ..common.rows import get_valid_row_mask


@register("Accuracy", "accuracy_param")
class Accuracy(ClassScoreLayer):
    """The fraction of labels whose score is among the `top_k` highest. It has no gradient.

    As in BVLC Caffe 1.0, the later class wins a tie.

    Bottoms: scores (N, K, ...) with the classes along `axis`, and a label for each prediction.
    Tops: the scalar accuracy and, optionally, the (K,) accuracy of each class.
    """

    replayable = True
    bottom_counts = (2,)
    top_counts = (1, 2)

    def setup(self) -> None:
        settings = self.spec.accuracy_param
        self.top_k: int = settings.top_k
        self.class_axis = settings.axis
        self.ignore_label = read_ignore_label(settings)

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        _, class_count, _ = self._get_score_shape(shapes)
        if not 1 <= self.top_k <= class_count:
            raise LayerError(
                f"top_k must be from 1 to the {class_count} classes, not {self.top_k}", "top_k"
            )
        return [(), (class_count,)]

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def summary_tops(self) -> Collection[int]:
        return (0, 1)

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        xp = self.ops.xp
        shape = self._get_score_shape([blob.values.shape for blob in bottom])
        outer, class_count, inner = shape
        scores = bottom[0].values.read_nchw().reshape(shape)
        labels = bottom[1].values.read_nchw().reshape(outer, 1, inner)
        is_counted = (labels != self.ignore_label) & get_valid_row_mask(bottom[0].values, shape)

        labels = xp.trunc(labels)
        class_indices = xp.arange(class_count).reshape(class_count, 1)
        one_hot = (labels == class_indices) & is_counted
        label_scores = xp.where(one_hot, scores, 0).sum(1, keepdims=True)
        # Counting the lower scores, rather than the higher ones, makes a NaN score incorrect.
        is_lower = xp.where(class_indices < labels, scores <= label_scores, scores < label_scores)
        is_correct = one_hot & (is_lower.sum(1, keepdims=True) >= class_count - self.top_k)
        self._write_ratio(is_correct.sum(), is_counted.sum(), top[0])
        if len(top) > 1:
            self._write_ratio(is_correct.sum((0, 2)), one_hot.sum((0, 2)), top[1])

    def _write_ratio(self, correct_count: Array, label_count: Array, top: Blob) -> None:
        ratio = correct_count / self.ops.xp.maximum(label_count, 1)
        top.values.write()[...] = ratio.astype(FLOAT32)
