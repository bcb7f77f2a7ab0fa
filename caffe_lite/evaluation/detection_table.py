"""The detections of a dataset as flat arrays."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from caffe_lite.structures.class_matching import make_class_lookup
from caffe_lite.structures.detections import Detection, DetectionArray, concatenate_rows


class DetectionTable:
    """The D detections of all images, in image order and rounded as in VOC's result files.

    The rounding makes a score computed from the table equal to one computed from those files.

    Args:
        detections: The detections of each image.
        classes: The class names, without the background.

    Attributes:
        boxes: (D, 4) float64, rounded to 1 decimal.
        scores: (D,) float64, rounded to 3 decimals.
        class_indices: (D,) int32 indices into `classes`, or -1 for a label that is not in it.
        image_indices: (D,) int.
        image_slices: The rows of each image.
    """

    def __init__(self, detections: Sequence[Sequence[Detection]], classes: Sequence[str]) -> None:
        arrays = [DetectionArray.from_detections(per_image) for per_image in detections]
        detection_counts = [len(array) for array in arrays]
        labels = chain.from_iterable(array.labels for array in arrays)
        rows = concatenate_rows(arrays)
        self.classes = classes
        self.boxes = rows[:, :4]
        self.boxes.round(1, out=self.boxes)
        self.scores = rows[:, 4].round(3)
        self.class_indices = np.fromiter(map(make_class_lookup(classes), labels), np.int32)
        self.image_indices = np.repeat(np.arange(len(arrays)), detection_counts)
        self.image_slices = make_consecutive_slices(detection_counts)

    def __len__(self) -> int:
        return len(self.scores)

    def split_by_class(self, rows: np.ndarray, class_count: int) -> list[np.ndarray]:
        """Split the row indices `rows` into `class_count` arrays, keeping their order in each."""
        rows = rows[np.argsort(self.class_indices[rows], kind="stable")]
        class_starts = np.searchsorted(self.class_indices[rows], range(class_count))
        return np.split(rows, class_starts)[1:]  # the first part has class index -1


def make_consecutive_slices(lengths: Sequence[int]) -> list[slice]:
    """Return the slices that divide a concatenation into parts of the given `lengths`."""
    return [slice(start, stop) for start, stop in pairwise(np.cumsum([0, *lengths]).tolist())]
