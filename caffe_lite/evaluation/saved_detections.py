"""The file in which `test` keeps all of its detections, so that `reval` can score them again.

An image's detections are `rows`: a (D, 6) float64 array of x1, y1, x2, y2, the score, and a class
id counted from 1.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.box_files import (
    check_boxes_fit_image,
    get_list_indices,
    read_box_archive,
    read_training_record,
    validate_box_rows,
    write_box_archive,
)
from caffe_lite.datasets.dataset import Example
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.array_pickles import read_array_lists
from caffe_lite.fileio.paths import PathLike
from caffe_lite.structures.detections import Detection, DetectionArray, concatenate_rows

DETECTIONS_FILE = "detections.npz"
PICKLED_DETECTIONS_FILE = "detections.pkl"
"""The name of py-faster-rcnn's file."""

_ARCHIVE_TYPE = "detections"


def find_detections_file(location: Path) -> Path:
    """Return `location` if it is a file, or else the detections file in that directory."""
    archive_path = location / DETECTIONS_FILE
    pickle_path = location / PICKLED_DETECTIONS_FILE
    for path in location, archive_path, pickle_path:
        if path.is_file():
            return path
    raise CaffeError(
        f"neither {archive_path} nor {pickle_path} exists. `caffe-lite test` writes one"
    )


def is_detections_archive(path: Path) -> bool:
    """Return whether `path` names an .npz file or a numbered backup of one, and not a pickle."""
    return bool(re.search(r"\.npz(\.\d+)?$", path.name.lower()))


def write_detections(
    path: PathLike,
    examples: Sequence[Example],
    detections: Sequence[Sequence[Detection]],
    classes: Sequence[str],
    training_images: Sequence[str] = (),
) -> None:
    """Write each example's `detections`, the class names and the model's training image record."""
    row_counts = [len(per_image) for per_image in detections]
    arrays = {"rows": concatenate_rows(detections), "classes": np.array(classes, str)}
    write_box_archive(path, _ARCHIVE_TYPE, examples, row_counts, arrays, training_images)


def read_detections(path: Path, examples: Sequence[Example]) -> tuple[list[np.ndarray], list[str]]:
    """Read a file of `write_detections`, and return each example's rows and the class names."""
    entries, (classes,) = read_box_archive(path, _ARCHIVE_TYPE, examples, ["rows"], ["classes"])
    # `test` may have written any number of rows, so the limit on boxes does not apply.
    rows_by_image = [
        validate_box_rows(path, example, rows, column_count=6, max_rows=np.inf)
        for example, (rows,) in zip(examples, entries)
    ]
    has_names = classes.ndim == 1 and classes.dtype.kind == "U"
    if not has_names or any((rows[:, 5] < 1).any() for rows in rows_by_image):
        raise CaffeError(
            f"{path}: damaged: classes must be a list of strings, and class ids must be at least 1"
        )
    return rows_by_image, classes.tolist()


def read_training_images(path: Path) -> list[str]:
    """Return the model's record of its training images, which is empty if the file has none."""
    return read_training_record(path, _ARCHIVE_TYPE)


def read_pickled_detections(
    path: Path, examples: Sequence[Example]
) -> tuple[list[np.ndarray], int]:
    """Read py-faster-rcnn's `all_boxes[class][image]`, in the order of the dataset's image list.

    Returns:
        Each example's rows, and the number of classes without the background.
    """
    entries_by_class = read_array_lists(path, depth=2)[1:]
    if len({len(entries) for entries in entries_by_class}) != 1:
        raise CaffeError(f"{path}: expected a list for each class, with an entry for each image")
    list_indices = get_list_indices(path, len(entries_by_class[0]), examples)
    class_ids = np.arange(len(entries_by_class)) + 1
    rows_by_image = []
    for example, list_index in zip(examples, list_indices):
        rows_by_class = [
            validate_box_rows(path, example, entries[list_index], column_count=5)
            for entries in entries_by_class
        ]
        class_id_column = np.repeat(class_ids, [len(rows) for rows in rows_by_class])
        image_rows = np.column_stack([np.concatenate(rows_by_class), class_id_column])
        check_boxes_fit_image(path, example, image_rows[:, :4])
        rows_by_image.append(image_rows)
    return rows_by_image, len(entries_by_class)


def apply_class_nms(rows: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the `rows` that survive NMS within each class, by descending score."""
    rows = _sort_by_score(rows)
    is_kept = np.zeros(len(rows), bool)
    kept_counts = np.zeros(1, np.int32)
    for class_id in np.unique(rows[:, 5]):
        indices = np.flatnonzero(rows[:, 5] == class_id)
        boxes = rows[None, indices, :4].astype(np.float32, order="C")
        box_counts = np.array([len(indices)], np.int32)
        kept = get_cpu_ops().apply_nms(boxes, box_counts, iou_threshold, len(indices), kept_counts)
        is_kept[indices[kept[0, : kept_counts[0]]]] = True
    return rows[is_kept]


def convert_rows_to_detections(rows: np.ndarray, classes: Sequence[str]) -> DetectionArray:
    """Label `rows` and sort them by descending score.

    Class ids beyond `classes` are dropped, as `Detector` drops them.
    """
    rows = _sort_by_score(rows[rows[:, 5] <= len(classes)]).astype(float, copy=False)
    labels = [classes[class_id - 1] for class_id in rows[:, 5].astype(int).tolist()]
    return DetectionArray(labels, rows)


def _sort_by_score(rows: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-rows[:, 4], kind="stable")]
