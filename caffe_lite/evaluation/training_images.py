"""The record of the images that a model was trained on, which keeps them out of its scores.

A record has one string for each training set: its split's name, a colon, and the sorted
fingerprints of its image files. A fingerprint depends only on a file's bytes, so it survives
renaming and copying.
"""

import base64
import functools
import hashlib
import logging
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.opening import Splits
from caffe_lite.datasets.splits import is_held_out_split, is_training_split
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.imaging.prefetch import map_in_threads

log = logging.getLogger("caffe_lite")

RunOnce = Callable[[Callable[[], list[str]]], list[str]]
"""A function that calls its argument and returns the result. Under MPI, pass
`world.run_on_main_rank`, so that only one rank reads the images."""

_FINGERPRINT_LENGTH = 8
"""In base64 characters, which is 48 bits. With 100,000 training images and 10,000 test images,
the probability of any false match is 4e-6."""
_MAX_CACHED_FINGERPRINTS = 100_000
_VALIDATION_ADVICE = "Give --val other images, or start from weights that were not trained on these"
_TEST_ADVICE = "Add held-out images, or start from weights that were not trained on these"


class _TrainingSet(NamedTuple):
    split: str
    fingerprints: set[str]


def add_training_images(
    record: Sequence[str],
    examples: Sequence[Example],
    split: str = "",
    *,
    run_once: RunOnce = operator.call,
) -> list[str]:
    """Return `record` with `examples` as its last training set, without subsets of that set."""
    fingerprints = set(run_once(lambda: _map_image_paths(_compute_fingerprint, examples)))
    kept_entries = [
        entry for entry in record if not _parse_entry(entry).fingerprints <= fingerprints
    ]
    return [*kept_entries, f"{split}:{''.join(sorted(fingerprints))}"]


def exclude_training_images(
    dataset: Dataset,
    record: Sequence[str],
    advice: str = _VALIDATION_ADVICE,
    *,
    run_once: RunOnce = operator.call,
) -> Dataset:
    """Return the part of `dataset` that a model with this `record` may be scored on.

    `dataset` itself is returned if it has no training image or no labels, or if it is a training
    set: by its split's name, or because it is a complete recorded set with nothing else to score.

    Raises:
        CaffeError: Every image with objects was trained on. The message ends with `advice`.
    """
    examples = dataset.examples
    if not record or not _has_objects(examples):
        return dataset
    training_sets = [_parse_entry(entry) for entry in record]
    trained = set().union(*(training_set.fingerprints for training_set in training_sets))
    fingerprints = run_once(lambda: _map_image_paths(_get_held_out_fingerprint, examples))
    held_out_examples = [
        example
        for example, fingerprint in zip(examples, fingerprints)
        if fingerprint not in trained
    ]
    trained_count = len(examples) - len(held_out_examples)
    if not trained_count:
        return dataset

    summary = (
        f"{dataset.imdb or dataset.name}: the weights were trained on {trained_count} of its "
        f"{len(examples)} images"
    )
    can_score = _has_objects(held_out_examples)
    split_names = dataset.split.split("+")
    has_held_out_name = any(map(is_held_out_split, split_names))
    is_recorded_set = not can_score and any(
        training_set.fingerprints.issubset(fingerprints)
        and (training_set.split == dataset.split or not has_held_out_name)
        for training_set in training_sets
    )
    if is_recorded_set or all(map(is_training_split, split_names)):
        log.info("%s, so this is a score on training data", summary)
        return dataset
    if not can_score:
        raise CaffeError(
            f"{summary}, and no held-out object is left to score. Training on a directory without "
            f"splits uses all of it; training on DIRECTORY:train holds out DIRECTORY:test. {advice}"
        )
    log.warning("%s; only the other %d are scored", summary, len(held_out_examples))
    return replace(dataset, examples=held_out_examples)


def exclude_from_splits(
    splits: Splits, record: Sequence[str], *, run_once: RunOnce = operator.call
) -> None:
    """Remove the images of `record` from the validation and test parts of `splits`, in place."""
    splits.test = exclude_training_images(splits.test, record, _TEST_ADVICE, run_once=run_once)
    if splits.val:
        splits.val = exclude_training_images(splits.val, record, run_once=run_once)


def _has_objects(examples: Iterable[Example]) -> bool:
    return any(example.objects and not example.objects.difficult.all() for example in examples)


def _parse_entry(entry: str) -> _TrainingSet:
    split, _, fingerprints = entry.rpartition(":")
    return _TrainingSet(split, set(re.findall(f".{{{_FINGERPRINT_LENGTH}}}", fingerprints)))


def _map_image_paths(function: Callable[[Path], str], examples: Sequence[Example]) -> list[str]:
    return list(map_in_threads(function, [example.image_path for example in examples]))


def _get_held_out_fingerprint(path: Path) -> str:
    """Return a cached fingerprint, since `finetune` checks its held-out images against two records.

    The first is the record of its initial weights, and the second is that of its own training set.
    """
    try:
        status = os.stat(path)
    except OSError:
        return _compute_fingerprint(path)  # raises the error that names the file
    return _compute_cached_fingerprint(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=_MAX_CACHED_FINGERPRINTS)
def _compute_cached_fingerprint(path: Path, file_version: tuple[int, ...]) -> str:
    return _compute_fingerprint(path)


def _compute_fingerprint(path: Path) -> str:
    digest = hashlib.sha256(read_bytes(path)).digest()
    return base64.b64encode(digest)[:_FINGERPRINT_LENGTH].decode()
