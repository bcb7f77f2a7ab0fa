"""Detected objects, individually and as arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

_COLUMN_COUNT = 6


class _DetectionFields(NamedTuple):
    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]
    """(x1, y1, x2, y2) in the original image's pixels, counted from 0."""


class Detection(_DetectionFields):
    """One detected object. It unpacks and compares as (label, class_id, score, box)."""

    roi: int | None = None
    """The object's row in the results of `score_rois`, and in the caller's proposals if any."""
    features: Mapping[str, np.ndarray] = MappingProxyType({})
    """That RoI's row of each blob among the detector's `features`."""

    def _replace(self, **changes: Any) -> "Detection":
        """Return a copy with the `changes`, which keeps `roi` and `features`."""
        detection = super()._replace(**changes)
        detection.__dict__.update(self.__dict__)
        return detection

    __replace__ = _replace


class DetectionArray(Sequence[Detection]):
    """One image's detections in compact form, since a dataset's may number in the millions.

    Attributes:
        labels: The D class names.
        rows: (D, 6) x1, y1, x2, y2, the score and the class id.
    """

    __slots__ = ("labels", "rows")

    def __init__(self, labels: list[str], rows: np.ndarray) -> None:
        self.labels = labels
        self.rows = rows

    @classmethod
    def from_detections(cls, detections: Sequence[Detection]) -> "DetectionArray":
        """Return `detections` with float64 rows and without features, unless already an array."""
        if isinstance(detections, DetectionArray):
            return detections
        labels = [detection.label for detection in detections]
        rows = [(*box, score, class_id) for _, class_id, score, box in detections]
        return cls(labels, np.array(rows, float).reshape(-1, _COLUMN_COUNT))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return DetectionArray(self.labels[index], self.rows[index])
        x1, y1, x2, y2, score, class_id = self.rows[index].tolist()
        return Detection(self.labels[index], int(class_id), score, (x1, y1, x2, y2))

    def __iter__(self) -> Iterator[Detection]:
        return map(self.__getitem__, range(len(self)))


def concatenate_rows(detections_by_image: Iterable[Sequence[Detection]]) -> np.ndarray:
    """Return the (D, 6) `DetectionArray.rows` of all images, in order."""
    arrays = map(DetectionArray.from_detections, detections_by_image)
    return np.concatenate([np.empty((0, _COLUMN_COUNT)), *(array.rows for array in arrays)])
