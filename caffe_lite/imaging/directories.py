"""Listing of the input images in a directory, without system files and earlier results."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from caffe_lite.errors import CaffeError, format_list
from caffe_lite.imaging.formats import UNSUPPORTED_FORMATS, has_image_suffix, identify_file

log = logging.getLogger("caffe_lite")

DETECTIONS_FILE = "detections.json"
DETECTION_IMAGE_NAME = re.compile(r".*_detections(_\d+)?\.jpg")
"""The names of the annotated images that `detect` writes beside DETECTIONS_FILE."""
_ANNOTATION_SUFFIXES = (".xml", ".json", ".txt")
_BACKUP_NAME = re.compile(r".*\.(jpg|json|npz)\.\d+")


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths`, with each directory replaced by the images directly in it.

    Raises:
        CaffeError: If a path does not exist, or a directory holds no images.
    """
    image_paths = []
    for path in paths:
        if path.is_dir():
            image_paths += _list_images(path)
        elif path.exists():
            image_paths.append(path)
        else:
            raise CaffeError(f"{path}: no such file or directory")
    return image_paths


def is_backup(path: Path) -> bool:
    """Return whether `path` is named like the backup of an earlier result, such as a.jpg.1."""
    return bool(_BACKUP_NAME.fullmatch(path.name))


def has_annotation_suffix(path: Path) -> bool:
    """Return whether `path` has a suffix that annotation files use, and so is not an image."""
    return path.suffix.lower() in _ANNOTATION_SUFFIXES


def _list_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, whatever their suffixes, and log the other entries."""
    entries = _list_entries(directory)
    supported_stems = {path.stem for path in entries if has_image_suffix(path)}
    image_paths = []
    subdirectories = []
    other_files = []
    for path in entries:
        if path.is_dir():
            subdirectories.append(path)
        elif _is_input_image(path, supported_stems):
            image_paths.append(path)
        else:
            other_files.append(path)

    notes = []
    if subdirectories:
        names = format_list(path.name for path in subdirectories)
        notes.append(f"Subdirectories are not searched; pass each as an argument: {names}")
    if other_files:
        other_files.sort(key=has_annotation_suffix)  # The list may be truncated.
        names = format_list(path.name for path in other_files)
        notes.append(f"Skipped files that are hidden or not supported images: {names}")
    if not image_paths:
        raise CaffeError(". ".join([f"{directory}: this directory holds no images", *notes]))
    is_expected = not subdirectories and all(map(has_annotation_suffix, other_files))
    for note in notes:
        log.log(logging.INFO if is_expected else logging.WARNING, "%s: %s", directory, note)
    return image_paths


def _list_entries(directory: Path) -> list[Path]:
    try:
        entries = sorted(path for path in directory.iterdir() if not _is_system_file(path))
    except OSError as error:
        raise CaffeError(f"{directory}: cannot list this directory: {error.strerror}") from None
    if directory / DETECTIONS_FILE in entries:
        return [path for path in entries if not _is_detect_output(path)]
    return entries


def _is_input_image(path: Path, supported_stems: set[str]) -> bool:
    if path.name.startswith(".") or has_annotation_suffix(path):
        return False
    if has_image_suffix(path):
        return True
    format_name = identify_file(path)
    if format_name in UNSUPPORTED_FORMATS:
        # The file is listed so that reading it reports an error, unless it has a converted copy.
        return path.stem not in supported_stems
    return format_name is not None


def _is_detect_output(path: Path) -> bool:
    name = path.stem if is_backup(path) else path.name
    return bool(DETECTION_IMAGE_NAME.fullmatch(name))


def _is_system_file(path: Path) -> bool:
    """Return whether an operating system or a tool made `path`, as with .DS_Store and ._a.jpg."""
    is_hidden = path.name.startswith(".") and not has_image_suffix(path)
    return is_hidden or path.name.startswith("._") or path.name in ("Thumbs.db", "desktop.ini")
