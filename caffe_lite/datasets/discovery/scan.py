"""Traversal of a dataset's directory, without system files and caffe_lite's outputs."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.imaging.directories import (
    DETECTION_IMAGE_NAME,
    DETECTIONS_FILE,
    has_annotation_suffix,
    is_backup,
)
from caffe_lite.imaging.formats import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_FORMATS,
    describe_unsupported_format,
    has_image_suffix,
    identify_file,
)
from caffe_lite.structures.class_matching import fold_name

log = logging.getLogger("caffe_lite")

CONTACT_SHEET = "contact_sheet.jpg"

PathKey = tuple[str, ...]
"""The case-folded components of a path relative to the dataset's root, without an image suffix."""

_RESULT_FILE = re.compile(r".*\.(caffemodel|prototxt)|comp4_det_.*|detections\.npz")
_IGNORED_DIRECTORY = re.compile(r"\..*|__MACOSX|Segmentation(Class|Object).*")


def make_path_key(name: str) -> PathKey:
    """Return the key of a relative path that has slashes or backslashes."""
    name = fold_name(name)
    stem, suffix = os.path.splitext(name)
    if suffix in IMAGE_SUFFIXES:
        name = stem
    *directories, file_name = name.replace("\\", "/").split("/")
    return (*[part for part in directories if part not in ("", ".", "..")], file_name)


def scan_directory(root: Path) -> Iterator[tuple[Path, PathKey]]:
    """Yield each file below `root` with its key, in an order independent of the file system."""
    ancestors_by_directory: dict[str, set[str]] = {str(root): set()}
    for directory, subdirectories, names in os.walk(root, onerror=_log_skip, followlinks=True):
        real_path = os.path.realpath(directory)
        ancestors = ancestors_by_directory.pop(directory)
        if real_path in ancestors:  # A symbolic link has formed a cycle.
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(
            name for name in subdirectories if not _IGNORED_DIRECTORY.fullmatch(name)
        )
        if "vis" in subdirectories and _has_visualization_output(directory, names):
            subdirectories.remove("vis")
        for name in subdirectories:
            ancestors_by_directory[os.path.join(directory, name)] = ancestors | {real_path}

        if DETECTIONS_FILE in names:
            names = [name for name in names if not DETECTION_IMAGE_NAME.fullmatch(name)]
        directory_path = Path(directory)
        directory_key = make_path_key(f"{os.path.relpath(directory, root)}/")[:-1]
        for name in sorted(names):
            if name[0] != "." and name != CONTACT_SHEET:
                yield directory_path / name, directory_key + make_path_key(name)


def find_unreadable_images(files: Iterable[Path]) -> list[Issue]:
    """Return an issue for each image that is excluded because of its format or its suffix."""
    issues = []
    for path in files:
        if has_image_suffix(path) or has_annotation_suffix(path) or is_backup(path):
            continue
        format_name = identify_file(path)
        if format_name is None:
            continue
        if format_name in UNSUPPORTED_FORMATS:
            reason = describe_unsupported_format(format_name)
        else:
            reason = f"this is a {format_name} image; rename it to have that format's suffix"
        issues.append(Issue(path, IssueType.BAD_IMAGE, f": {reason}"))
    return issues


def _log_skip(error: OSError) -> None:
    log.warning("%s: skipped, since it cannot be listed: %s", error.filename, error.strerror)


def _has_visualization_output(directory: str, file_names: list[str]) -> bool:
    """Return whether vis/ is the output of `test --vis`, and not photos in visible light."""
    has_results = any(map(_RESULT_FILE.fullmatch, file_names))
    contents = Path(directory, "vis").glob("[!.]*")
    return has_results and all(".jpg" in path.suffixes for path in contents)
