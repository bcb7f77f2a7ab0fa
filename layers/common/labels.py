"""The base of the layers that compare class scores with labels."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer, normalize_axis

from .shapes import collapse_around_axis

NO_IGNORE_LABEL = math.nan
"""An ignore_label that no label equals."""


def read_ignore_label(settings: Any) -> float:
    """Return the `ignore_label` of a LossParameter or an AccuracyParameter, or NO_IGNORE_LABEL."""
    return settings.ignore_label if settings.HasField("ignore_label") else NO_IGNORE_LABEL


def validate_labels(
    labels: np.ndarray, class_count: int, ignore_label: float = NO_IGNORE_LABEL
) -> None:
    """Raise a LayerError unless each label is a class index or `ignore_label`."""
    invalid_labels = labels[~((labels >= 0) & (labels < class_count)) & (labels != ignore_label)]
    if invalid_labels.size:
        raise LayerError(
            f"label {invalid_labels[0]:g} is neither one of the {class_count} classes (0 to "
            f"{class_count - 1}) nor the ignore_label"
        )


class ClassScoreLayer(Layer):
    """A layer whose first bottom has K scores along `class_axis` for each label in its second."""

    class_axis: int
    ignore_label: float

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return (0, 1) if normalize_axis(self.class_axis, shapes[0]) else ()

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        labels = self._read_host_labels(bottom)
        if labels is not None:
            _, class_count, _ = self._get_score_shape([blob.values.shape for blob in bottom])
            validate_labels(labels, class_count, self.ignore_label)

    def _read_host_labels(self, bottom: list[Blob]) -> np.ndarray | None:
        """Return the labels to validate, or None if reading them would wait for a GPU."""
        return bottom[1].values.read_host_if_available()

    def _get_score_shape(self, shapes: list[Shape]) -> Shape:
        """Return the scores' shape as (outer, K, inner), checking the number of labels."""
        class_axis = normalize_axis(self.class_axis, shapes[0])
        outer, class_count, inner = collapse_around_axis(shapes[0], class_axis)
        if outer * inner != math.prod(shapes[1]) or not class_count:
            raise LayerError(
                f"the bottoms hold {outer * inner} predictions over {class_count} classes, but "
                f"{math.prod(shapes[1])} labels",
                "bottom",
            )
        return outer, class_count, inner
