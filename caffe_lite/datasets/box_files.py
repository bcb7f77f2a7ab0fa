"""Files with boxes for each image: storage, matching to images, and validation."""

import io
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caffe_lite.datasets.dataset import Example
from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.fileio.writing import write_atomically
from caffe_lite.imaging.prefetch import map_in_threads

_FORMAT_VERSION = 1

_ImageKey = tuple[str, int]
"""An image's file name and CRC-32, which survive moving, joining and dividing its dataset."""


def write_box_archive(
    path: PathLike,
    content_type: str,
    examples: Sequence[Example],
    row_counts: Sequence[int],
    arrays: Mapping[str, Any],
    training_images: Sequence[str] = (),
) -> None:
    """Write an .npz archive whose rows are keyed by image, as docs/formats.md describes.

    Args:
        path: The file to write.
        content_type: What the rows are, such as "proposals" or "detections".
        examples: The images.
        row_counts: The number of consecutive rows that belong to each example.
        arrays: The arrays to store, by name.
        training_images: The record of the images that the model was trained on.
    """
    keys = _compute_image_keys(examples)
    training_record = [entry.encode(errors="replace") for entry in training_images]
    header: dict[str, Any] = {
        "kind": content_type,
        "version": _FORMAT_VERSION,
        "images": np.array([name for name, _ in keys], str),
        "checksums": np.array([checksum for _, checksum in keys], np.uint32),
        "counts": np.array(row_counts, np.int64),
        "training_images": np.array(training_record, bytes),
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **header, **arrays)


def read_box_archive(
    path: PathLike,
    content_type: str,
    examples: Sequence[Example],
    row_array_names: Sequence[str],
    global_array_names: Sequence[str] = (),
    optional_names: Sequence[str] = (),
) -> tuple[list[list[np.ndarray]], list[np.ndarray]]:
    """Read an archive that `write_box_archive` wrote.

    Args:
        path: The file to read.
        content_type: The type that the archive must have.
        examples: The images whose rows to return. The archive may hold others too.
        row_array_names: The arrays whose rows are divided among the images.
        global_array_names: The arrays to return undivided.
        optional_names: Those of `global_array_names` that are returned empty if they are absent.

    Returns:
        rows: For each example, its rows of each of `row_array_names`.
        global_arrays: One array for each of `global_array_names`.

    Raises:
        CaffeError: If the archive is corrupt, has another type or version, or lacks an example.
    """
    content = io.BytesIO(read_bytes(path))
    try:
        with content, np.load(content, allow_pickle=False) as archive:
            _check_header(path, archive, content_type)
            rows_by_key = _split_rows(archive, row_array_names)
            absent_names = set(optional_names).difference(archive)
            global_arrays = [
                np.empty(0, bytes) if name in absent_names else archive[name]
                for name in global_array_names
            ]
    except CaffeError:
        raise
    except Exception as error:  # NumPy and zipfile raise many types for a corrupt file.
        raise CaffeError(f"{path}: not a valid caffe_lite {content_type} file: {error}") from None

    rows = []
    for example, key in zip(examples, _compute_image_keys(examples)):
        if key not in rows_by_key:
            has_same_name = any(name == key[0] for name, _ in rows_by_key)
            note = ", only for another image of that name" if has_same_name else ""
            raise CaffeError(
                f"{path}: there are no {content_type} for {example.image_path}{note}. Give the "
                "file that was made for this dataset, or generate it again"
            )
        rows.append(list(rows_by_key[key]))
    return rows, global_arrays


def read_training_record(path: PathLike, content_type: str) -> list[str]:
    """Return the model's record of its training images, which is empty if the archive has none."""
    names = ["training_images"]
    _, (record,) = read_box_archive(
        path, content_type, [], [], global_array_names=names, optional_names=names
    )
    if record.ndim != 1 or record.dtype.kind != "S":
        raise CaffeError(f"{path}: damaged: training_images must be a list of byte strings")
    return [entry.decode(errors="replace") for entry in record.tolist()]


def _check_header(path: PathLike, archive: Any, content_type: str) -> None:
    if sum(member.file_size for member in archive.zip.infolist()) > limits.MAX_FILE_BYTES:
        limit = limits.format_byte_limit(limits.MAX_FILE_BYTES)
        raise ValueError(f"the archive unpacks to more than {limit}")
    if archive["version"] > _FORMAT_VERSION:
        raise CaffeError(f"{path}: a later caffe_lite wrote this file; upgrade to read it")
    if archive["kind"] != content_type:
        raise CaffeError(f"{path}: this file holds {archive['kind']}, not {content_type}")


def _split_rows(archive: Any, names: Sequence[str]) -> dict[_ImageKey, tuple[np.ndarray, ...]]:
    row_counts = archive["counts"]
    arrays = [archive[name] for name in names]
    if row_counts.min(initial=0) < 0 or any(len(array) != row_counts.sum() for array in arrays):
        raise ValueError("'counts' does not match the number of rows")
    row_ends = row_counts.cumsum()
    keys = zip(archive["images"].tolist(), archive["checksums"].tolist())
    return dict(zip(keys, zip(*(np.split(array, row_ends) for array in arrays))))


def _compute_image_keys(examples: Sequence[Example]) -> list[_ImageKey]:
    def compute_key(image_path: Path) -> _ImageKey:
        return image_path.name, zlib.crc32(read_bytes(image_path))

    return list(map_in_threads(compute_key, [example.image_path for example in examples]))


def get_list_indices(path: PathLike, entry_count: int, examples: Sequence[Example]) -> list[int]:
    """Return each example's index among the unnamed entries of a py-faster-rcnn box file.

    Raises:
        CaffeError: Unless all examples come from one image list, which has `entry_count` entries.
    """
    indices = []
    first_position = None
    for example in examples:
        position = example.list_position
        if position is None:
            raise CaffeError(
                f"{path}: this file follows the order of a list of images, and "
                f"{example.image_path} is in none. Name a split that has a list in ImageSets/Main, "
                "or a coco_ dataset"
            )
        first_position = first_position or position
        if position.list_file != first_position.list_file:
            raise CaffeError(
                f"{path}: this file follows the order of one list, but {example.image_path} is in "
                f"{position.list_file} and earlier images are in {first_position.list_file}. Name "
                "one split"
            )
        indices.append(position.entry_index)
    if first_position and first_position.entry_count != entry_count:
        uncovered = [example for example, index in zip(examples, indices) if index >= entry_count]
        consequence = f", so it has nothing for {uncovered[0].image_path}" if uncovered else ""
        raise CaffeError(
            f"{path}: this file is for {entry_count} images, but {first_position.list_file} lists "
            f"{first_position.entry_count}{consequence}. Give the file that was made for this split"
        )
    return indices


def validate_box_rows(
    path: PathLike,
    example: Example,
    values: Any,
    column_count: int = 4,
    max_rows: float = limits.MAX_BOXES_PER_IMAGE,
) -> np.ndarray:
    """Return an image's entry in the file `path` as a (rows, column_count) float64 array.

    Raises:
        CaffeError: If `values` has another shape or type, too many rows, or a non-finite value.
    """
    array = np.asarray(values)
    if not array.size:
        return np.empty((0, column_count))
    if array.dtype.kind not in "fiu" or array.shape[1:] != (column_count,):
        raise CaffeError(
            f"{path}: the boxes of {example.image_path} must be rows of {column_count} numbers, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if len(array) > max_rows:
        raise CaffeError(
            f"{path}: {example.image_path} has {len(array):,} boxes, more than the limit of "
            f"{max_rows:,}"
        )
    if not np.isfinite(array).all():
        raise CaffeError(f"{path}: the boxes of {example.image_path} hold NaN or infinity")
    return array.astype(np.float64)


def check_boxes_fit_image(path: PathLike, example: Example, boxes: np.ndarray) -> None:
    """Raise CaffeError if one of the (R, 4) `boxes` from `path` is inverted or outside the image.

    The tolerance allows for the rounding of a resized image, and for corners counted from 1.
    """
    height, width = example.size
    # These are (2, R) copies, since NumPy is slow along short rows.
    starts = boxes.T[:2].copy()
    ends = boxes.T[2:].copy()
    if (
        starts.min(initial=0) >= 0
        and (starts <= ends).all()
        and (ends <= [[width], [height]]).all()
    ):
        return

    is_inverted = (boxes[:, 2:] < boxes[:, :2] - 1).any(axis=1)
    is_outside = _find_outside_boxes(boxes, width, height)
    if is_inverted.any():
        invalid_box = boxes[is_inverted][0]
        reason = "ends before it begins. Boxes must be corners, not widths and heights"
    elif is_outside.any():
        invalid_box = boxes[is_outside][0]
        reason = (
            f"lies outside the image, which is {width}x{height}. The file may be for other images "
            "or another order"
        )
        if not _find_outside_boxes(boxes, height, width).any():
            reason += ", or have x and y swapped"
    else:
        return
    corners = ", ".join(f"{value:g}" for value in invalid_box)
    raise CaffeError(f"{path}: the box ({corners}) of {example.image_path} {reason}")


def _find_outside_boxes(boxes: np.ndarray, max_x: int, max_y: int) -> np.ndarray:
    """Return an (R,) mask of the boxes that exceed the bounds by over 2 pixels plus 1%."""
    bounds = np.array([max_x, max_y] * 2)
    tolerance = 2 + bounds / 100
    return ((boxes < -tolerance) | (boxes > bounds + tolerance)).any(axis=1)
