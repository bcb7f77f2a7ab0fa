"""The decision whether to mirror training images, from the evidence of a sample of objects."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.mirroring.samples import ObjectSample, sample_objects
from caffe_lite.datasets.mirroring.separation import compare_classes
from caffe_lite.datasets.mirroring.unlabeled import find_class_with_unlabeled_mirror_images

log = logging.getLogger("caffe_lite")

_MIN_APPEARANCE_EFFECT = 0.8
_MIN_LOCATION_EFFECT = 2.5
"""A class that only tends to one side, as a fork does beside a plate, is not defined by it."""
_DECISIVE_EFFECT = 3.0
_OPPOSITE_WORDS = {
    "left": "right",
    "l": "r",
    "west": "east",
    "ccw": "cw",
    "counterclockwise": "clockwise",
    "anticlockwise": "clockwise",
}


class MirrorConflict(NamedTuple):
    """The classes whose labels mirroring would falsify, and a clause that says why."""

    classes: tuple[str, ...]
    reason: str


def log_mirroring_decision(conflict: MirrorConflict | None) -> None:
    """Log whether images are mirrored, given the result of `find_mirror_conflict`."""
    if conflict:
        log.info(
            "Training images are not mirrored, because %s. To override, --set "
            "TRAIN.USE_FLIPPED True",
            conflict.reason,
        )
    else:
        log.info(
            "Training images are mirrored: no class was found that mirroring changes. To "
            "override, --set TRAIN.USE_FLIPPED False"
        )


def find_mirror_conflict(dataset: Dataset) -> MirrorConflict | None:
    """Return evidence that mirroring changes a label, or None. The result is deterministic."""
    samples, thumbnails = sample_objects(dataset)
    if not samples:
        return None
    with threadpool_limits(1, "blas"):  # Threads are slower for matrices this small.
        conflict = _find_swapped_classes(samples, dataset.classes)
    if conflict:
        return conflict
    class_index = find_class_with_unlabeled_mirror_images(samples, thumbnails)
    if class_index is None:
        return None
    name = dataset.classes[class_index]
    return MirrorConflict((name,), f"mirror images of '{name}' occur in the data without a label")


def _find_swapped_classes(
    samples: Sequence[ObjectSample], classes: Sequence[str]
) -> MirrorConflict | None:
    class_indices, labels = np.unique(
        [sample.class_index for sample in samples], return_inverse=True
    )
    names = [classes[index] for index in class_indices]
    if len(names) < 2:
        return None
    appearance = compare_classes(np.array([sample.appearance for sample in samples]), labels)
    context = compare_classes(np.array([sample.context for sample in samples]), labels)
    location = compare_classes(np.array([sample.location for sample in samples]), labels)
    # Other cues do not matter for a pair whose mirrored objects are still clearly separable.
    is_ambiguous = ~(appearance.mirrored.effect >= _DECISIVE_EFFECT)
    swapped_by_appearance = appearance.find_swaps(_MIN_APPEARANCE_EFFECT)
    swapped_by_location = is_ambiguous & location.find_swaps(_MIN_LOCATION_EFFECT)
    swapped_by_context = is_ambiguous & context.find_swaps(_MIN_LOCATION_EFFECT)
    swapped_by_name = is_ambiguous & _match_opposite_names(names)
    evidence = {
        "a mirrored '{}' looks like '{}'": swapped_by_appearance,
        "'{}' and '{}' differ by which side they are on": swapped_by_location,
        "a mirrored '{}' and its surroundings look like '{}'": swapped_by_context,
        "the names '{}' and '{}' denote opposite directions": swapped_by_name,
    }
    for template, is_swapped in evidence.items():
        if is_swapped.any():
            pairs = np.argwhere(is_swapped)
            clearest_index = np.nan_to_num(appearance.mirrored.effect[is_swapped]).argmin()
            pair = tuple(names[index] for index in pairs[clearest_index])
            return MirrorConflict(pair, template.format(*pair))
    return None


def _match_opposite_names(names: Sequence[str]) -> np.ndarray:
    """Return a (class count, class count) mask of the names that differ only in direction."""
    name_words = list(map(_split_words, names))
    mask = np.zeros((len(names), len(names)), bool)
    for row, words in enumerate(name_words):
        opposite_words = [_OPPOSITE_WORDS.get(word, word) for word in words]
        if opposite_words != words:
            mask[row] = [other_words == opposite_words for other_words in name_words]
    return mask


def _split_words(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name, which may be in camelCase."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced_name.lower())
