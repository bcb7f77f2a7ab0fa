"""Proposal files, which give a net without an RPN its regions: lookup, reading and writing."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from caffe_lite.datasets.box_files import (
    check_boxes_fit_image,
    get_list_indices,
    read_box_archive,
    read_training_record,
    validate_box_rows,
    write_box_archive,
)
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.discovery.coco_names import CocoName
from caffe_lite.datasets.discovery.scan import make_path_key
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.array_pickles import read_array_lists
from caffe_lite.fileio.mat_files import read_mat
from caffe_lite.fileio.paths import PathLike
from caffe_lite.structures.boxes import clip_boxes

log = logging.getLogger("caffe_lite")

_CONTENT_TYPE = "proposals"
_MISSING_FILE_ADVICE = "Give --proposals FILE; `caffe-lite rpn-generate` makes one"
_HOLDOUT_NAME_SUFFIX = re.compile(r"(?<=_)(train|test|[^_]+-[28]0)$")
"""The end of a dataset name that may denote one side of a holdout split."""
_SWAPPED_AXES = [1, 0, 3, 2]
_COCO_METHOD_DIRECTORIES = {
    "selective_search": "selective_search",
    "edge_boxes": "edge_boxes_AR",
    "mcg": "MCG",
}
_MAX_COCO_PROPOSALS = 2000


def with_proposals(
    dataset: Dataset, files: Sequence[PathLike], method: str, data_dir: PathLike
) -> Dataset:
    """Return a copy of `dataset` whose examples have (R, 4) float32 proposals.

    Args:
        dataset: The images.
        files: One file for each part of a joined dataset, or one .npz archive for all parts.
        method: If `files` is empty, the PROPOSAL_METHOD whose py-faster-rcnn files are read.
        data_dir: The directory that holds those files.

    Raises:
        CaffeError: If a file is missing or malformed, or does not match the images.
    """
    parts = dataset.group_examples_by_part()
    if not files:
        directory = Path(data_dir).expanduser()
        part_proposals = [
            _read_by_method(name, part, method, directory)
            for name, part in zip(dataset.part_names, parts)
        ]
    elif len(files) == len(parts):
        part_proposals = [_read_file(Path(file), part) for file, part in zip(files, parts)]
    elif len(files) == 1 and _is_archive(Path(files[0])):
        parts = [dataset.examples]
        part_proposals = [_read_file(Path(files[0]), dataset.examples)]
    else:
        raise CaffeError(
            f"{format_list(map(str, files))}: give one proposal file for each part of the data, in "
            f"order ({format_list(dataset.part_names)}), or one .npz for all of it"
        )
    boxes_by_identity = {
        id(example): boxes
        for part, proposals in zip(parts, part_proposals)
        for example, boxes in zip(part, proposals)
    }
    examples = []
    empty_names = []
    for example in dataset.examples:
        boxes = boxes_by_identity[id(example)]
        examples.append(replace(example, proposals=boxes))
        if not len(boxes):
            empty_names.append(example.image_path.name)
    log.info("Proposals for %s: %s", dataset.name, format_list(map(str, files)) or f"by '{method}'")
    if empty_names:
        log.warning("%d images have no proposals: %s", len(empty_names), format_list(empty_names))
    return replace(dataset, examples=examples)


def write_proposals(
    path: PathLike,
    examples: Sequence[Example],
    boxes: Sequence[np.ndarray],
    scores: Sequence[np.ndarray],
    training_images: Sequence[str] = (),
) -> None:
    """Write proposals to an .npz archive.

    Args:
        path: The file to write, whose name must end in .npz.
        examples: The images.
        boxes: For each example, (R, 4) boxes in the pixels of the original image.
        scores: For each example, R scores in an array of any shape.
        training_images: The record of the images that the RPN was trained on.
    """
    if not _is_archive(Path(path)):
        raise CaffeError(f"{path}: the name of a proposal file to write must end in .npz")
    row_counts = list(map(len, boxes))
    if len(row_counts) != len(examples) or row_counts != list(map(np.size, scores)):
        raise CaffeError(f"{path}: each image needs an array of boxes, and each box a score")
    arrays = {
        "boxes": np.concatenate([np.empty((0, 4)), *boxes], dtype=np.float32),
        "scores": np.concatenate([[], *map(np.ravel, scores)], dtype=np.float32),
    }
    write_box_archive(path, _CONTENT_TYPE, examples, row_counts, arrays, training_images)


def read_proposer_training_images(files: Sequence[PathLike]) -> list[str]:
    """Return the records of the training images of the RPNs that wrote `files`, concatenated."""
    archives = [file for file in files if _is_archive(Path(file))]
    return [entry for file in archives for entry in read_training_record(file, _CONTENT_TYPE)]


def _is_archive(path: Path) -> bool:
    return ".npz" in map(str.lower, path.suffixes[-2:])  # The name of a backup ends in .npz.1.


def _read_by_method(
    dataset_name: str, examples: Sequence[Example], method: str, data_dir: Path
) -> Iterator[np.ndarray]:
    if method == "gt":
        return map(_get_gt_boxes, examples)
    if method in _COCO_METHOD_DIRECTORIES and CocoName.parse(dataset_name):
        directory = data_dir / "coco_proposals" / _COCO_METHOD_DIRECTORIES[method] / "mat"
        is_y_first = method == "mcg"
        return (_read_coco_mat(directory, example, is_y_first) for example in examples)
    if method == "selective_search":
        position = examples[0].list_position if examples else None
        if position:  # A side of a holdout split uses the file of the entire list.
            dataset_name = _HOLDOUT_NAME_SUFFIX.sub(lambda _: position.list_file.stem, dataset_name)
        path = data_dir / "selective_search_data" / f"{dataset_name}.mat"
        _check_exists(path)
        return _read_file(path, examples)
    raise CaffeError(
        f"{dataset_name} has no proposals by the method '{method}'. {_MISSING_FILE_ADVICE}"
    )


def _check_exists(path: Path) -> None:
    if not path.exists():
        raise CaffeError(
            f"{path}: proposals are expected in this file, which is missing. {_MISSING_FILE_ADVICE}"
        )


def _get_gt_boxes(example: Example) -> np.ndarray:
    if example.objects is None:
        raise CaffeError(
            f"{example.image_path} has no annotation to take proposals from. {_MISSING_FILE_ADVICE}"
        )
    return example.objects.boxes[~example.objects.difficult].astype(np.float32)


def _read_file(path: Path, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    if _is_archive(path):
        return _read_archive(path, examples)
    if path.suffix.lower() == ".mat":
        return _read_selective_search(path, examples)
    return _read_pickle(path, examples)


def _read_archive(path: Path, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    rows, _ = read_box_archive(path, _CONTENT_TYPE, examples, ("boxes", "scores"))
    for example, (boxes, scores) in zip(examples, rows):
        if scores.ndim != 1 or scores.dtype.kind != "f":
            raise CaffeError(f"{path}: the boxes of {example.image_path} need one score each")
        score_order = np.argsort(-scores, kind="stable")
        yield _clip_proposals(path, example, validate_box_rows(path, example, boxes)[score_order])


def _read_pickle(path: Path, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    arrays = read_array_lists(path)
    for example, index in zip(examples, get_list_indices(path, len(arrays), examples)):
        yield _clip_proposals(path, example, validate_box_rows(path, example, arrays[index]))


def _read_selective_search(path: Path, examples: Sequence[Example]) -> Iterator[np.ndarray]:
    for example, cell in zip(examples, _select_mat_cells(path, examples)):
        boxes = validate_box_rows(path, example, cell)[:, _SWAPPED_AXES] - 1
        yield _filter_proposals(_clip_proposals(path, example, boxes))


def _select_mat_cells(path: Path, examples: Sequence[Example]) -> list[np.ndarray]:
    """Return each example's element of 'boxes', by the names in 'images' or else by list order."""
    variables = read_mat(path)
    cells = np.ravel(variables.get("boxes", []))
    if cells.dtype != object:
        raise CaffeError(f"{path}: expected a cell array 'boxes', with a matrix for each image")
    if "images" not in variables:
        return [cells[index] for index in get_list_indices(path, len(cells), examples)]
    names = ["".join(map(str, np.ravel(cell))).strip() for cell in np.ravel(variables["images"])]
    if len(names) != len(cells):
        raise CaffeError(f"{path}: 'images' has {len(names)} entries, but 'boxes' has {len(cells)}")
    cells_by_key = dict(zip(map(make_path_key, names), cells))
    for example in examples:
        if make_path_key(example.id) not in cells_by_key:
            raise CaffeError(
                f"{path}: there are no proposals for {example.image_path}: '{example.id}' is not "
                f"in 'images' ({format_list(names, 3)}). Give the file that was made for this split"
            )
    return [cells_by_key[make_path_key(example.id)] for example in examples]


def _read_coco_mat(directory: Path, example: Example, is_y_first: bool) -> np.ndarray:
    name = f"{example.image_path.stem}.mat"
    path = directory / name[:14] / name[:22] / name
    _check_exists(path)
    boxes = np.floor(validate_box_rows(path, example, read_mat(path).get("boxes")) - 1)
    if is_y_first:
        boxes = boxes[:, _SWAPPED_AXES]
    return _filter_proposals(_clip_proposals(path, example, boxes))[:_MAX_COCO_PROPOSALS]


def _clip_proposals(path: Path, example: Example, boxes: np.ndarray) -> np.ndarray:
    check_boxes_fit_image(path, example, boxes)
    boxes = clip_boxes(boxes, *example.size).astype(np.float32)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
    return boxes


def _filter_proposals(boxes: np.ndarray) -> np.ndarray:
    """Remove duplicate and tiny boxes. As in py-faster-rcnn, the minimum differs between axes."""
    # Viewing each row as one value makes np.unique three times as fast as axis=0 does.
    packed_rows = boxes.round().astype(np.int32, order="C").view("V16")
    boxes = boxes[np.sort(np.unique(packed_rows, return_index=True)[1])]
    x_spans, y_spans = (boxes[:, 2:] - boxes[:, :2]).T
    return boxes[(x_spans >= 2) & (y_spans > 2)]
