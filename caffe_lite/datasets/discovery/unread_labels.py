"""Reporting of files that may hold labels in a format for which there is no reader."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from caffe_lite.datasets.discovery.image_index import ImageIndex
from caffe_lite.datasets.discovery.scan import PathKey, make_path_key
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.datasets.readers.registry import is_for_other_task
from caffe_lite.errors import CaffeError

_TABLE_SUFFIXES = frozenset(
    {".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".mat", ".record", ".tfrecord"}
    | {".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".odgt", ".xml"}
)
_GENERIC_SUFFIXES = frozenset({".txt", ".yaml", ".yml", ".pkl", ".npy", ".npz", ".h5"})
"""These have so many uses that they count only if named after an image, or if nothing was read."""
_NON_LABEL_NAME = re.compile(
    r"(readme|licen[cs]e|label_options|comp4_det_|detections|metrics|alt_opt\.json).*"
)
_UNSUPPORTED_PER_IMAGE_FORMATS = {".txt": "YOLO's format", ".json": "a format like LabelMe's"}


def reject_unsupported_format(files: Iterable[Path], images: ImageIndex) -> None:
    """Raise CaffeError if one of the unread `files` is in a well-known per-image format."""
    for file in files:
        suffix = file.suffix.lower()
        if suffix in _UNSUPPORTED_PER_IMAGE_FORMATS and images.has_stem(file.stem):
            raise CaffeError(
                f"{file}: these labels are in {_UNSUPPORTED_PER_IMAGE_FORMATS[suffix]}, with one "
                f"{suffix} file per image, which is not supported. Export the data as Pascal VOC "
                "XML or as COCO JSON"
            )


def find_unread_labels(
    file_keys: Mapping[Path, PathKey], unlabeled_stems: Collection[str], *, has_labels: bool
) -> list[Issue]:
    """Return an issue for each unread file that may hold labels.

    Args:
        file_keys: The files that gave no annotation, with their keys.
        unlabeled_stems: The case-folded stems of the images that have no annotation.
        has_labels: Whether any annotation was read from the dataset.
    """
    issues = []
    for file, key in file_keys.items():
        suffix = file.suffix.lower()
        may_hold_labels = suffix in _TABLE_SUFFIXES
        if suffix in _GENERIC_SUFFIXES:
            may_hold_labels = not has_labels or make_path_key(file.stem)[-1] in unlabeled_stems
        if may_hold_labels and not _has_other_purpose(file, key):
            issues.append(Issue(file, IssueType.UNREAD_LABELS))
    return issues


def _has_other_purpose(file: Path, key: PathKey) -> bool:
    return bool(_NON_LABEL_NAME.fullmatch(key[-1])) or "imagesets" in key or is_for_other_task(file)
