"""A bounded sample of a dataset's objects, with features of each and of its mirror image."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.prefetch import prefetch

_MAX_SAMPLES = 1600
_MAX_CLASSES = 200
_MAX_PER_CLASS = 120
_MIN_PER_CLASS = 8
_MAX_PER_CLASS_AND_IMAGE = 8
_MAX_INDEXED_IMAGES = 20000
_MAX_DECODED_PIXELS = 200e6
"""Beyond this, an image is decoded only for a class with fewer than _MIN_PER_CLASS samples."""
_MIN_BOX_SIZE = 4
_CROP_SIZE = 32
_CELL_COUNT = 4
_ORIENTATION_COUNT = 8
_CONTEXT_FACTOR = 3
_THUMBNAIL_SIZE = 384


class Thumbnail(NamedTuple):
    """A small gray copy of an image, for template matching."""

    pixels: np.ndarray
    """(H, W) uint8."""
    boxes: np.ndarray
    """(G, 4): all of the image's labeled boxes, in the thumbnail's pixels."""


class ObjectSample(NamedTuple):
    """One object. Each feature array has two rows: the original, then the mirror image."""

    class_index: int
    thumbnail_index: int
    box_index: int
    appearance: np.ndarray
    context: np.ndarray
    location: np.ndarray


class _ImageSelection(NamedTuple):
    example: Example
    box_indices: list[int]
    class_indices: np.ndarray
    """(G,), counted from 0, and negative for an object that cannot be sampled."""


def sample_objects(dataset: Dataset) -> tuple[list[ObjectSample], list[Thumbnail]]:
    """Return about equally many objects of each class, and thumbnails of their images."""
    samples: list[ObjectSample] = []
    thumbnails: list[Thumbnail] = []
    for future in prefetch(_select_objects(dataset), _extract_samples):
        try:
            image_samples, thumbnail = future.result()
        except CaffeError:  # Training reports an unreadable image, with more context.
            continue
        samples += [sample._replace(thumbnail_index=len(thumbnails)) for sample in image_samples]
        thumbnails.append(thumbnail)
    return samples, thumbnails


def _select_objects(dataset: Dataset) -> Iterator[_ImageSelection]:
    """Choose images for each class in turn, so that rare classes get their share of the budget."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(dataset.examples))[:_MAX_INDEXED_IMAGES]
    examples = [dataset.examples[index] for index in order]
    class_indices = [_get_class_indices(example, dataset.classes) for example in examples]
    pending_images: dict[int, list[int]] = {}
    for image_index, indices in enumerate(class_indices):
        for class_index in set(indices[indices >= 0].tolist()):
            pending_images.setdefault(class_index, []).append(image_index)
    by_frequency = sorted(pending_images, key=lambda index: -len(pending_images[index]))
    sample_counts = dict.fromkeys(by_frequency[:_MAX_CLASSES], 0)
    quota = min(_MAX_SAMPLES // max(len(sample_counts), 1), _MAX_PER_CLASS)
    visited_images: set[int] = set()
    decoded_pixels = 0

    def needs_image(class_index: int) -> bool:
        target = quota if decoded_pixels < _MAX_DECODED_PIXELS else _MIN_PER_CLASS
        return bool(pending_images[class_index]) and sample_counts[class_index] < target

    while candidates := list(filter(needs_image, sample_counts)):
        image_index = pending_images[min(candidates, key=sample_counts.__getitem__)].pop()
        if image_index in visited_images:
            continue
        visited_images.add(image_index)
        example = examples[image_index]
        indices = class_indices[image_index]
        decoded_pixels += example.size[0] * example.size[1]
        box_indices = []
        for class_index in sorted(sample_counts.keys() & set(indices.tolist())):
            count = min(quota - sample_counts[class_index], _MAX_PER_CLASS_AND_IMAGE)
            sampled_indices = rng.permutation(np.flatnonzero(indices == class_index))[:count]
            sample_counts[class_index] += len(sampled_indices)
            box_indices += sampled_indices.tolist()
        yield _ImageSelection(example, box_indices, indices)
    # Images without objects may hold the counterexamples.
    negatives = [example for example in examples if example.objects and not example.objects.names]
    for example in negatives[:_MIN_PER_CLASS]:
        yield _ImageSelection(example, [], np.empty(0, int))


def _get_class_indices(example: Example, classes: list[str]) -> np.ndarray:
    objects = example.objects
    if not objects:
        return np.empty(0, int)
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2] + 1
    is_usable = ~objects.difficult & (sizes.min(axis=1) >= _MIN_BOX_SIZE)
    return np.where(is_usable, objects.get_class_ids(classes) - 1, -1)


def _extract_samples(selection: _ImageSelection) -> tuple[list[ObjectSample], Thumbnail]:
    example, box_indices, class_indices = selection
    assert example.objects
    image = read_image(example.image_path)
    boxes = example.objects.boxes
    height, width = image.shape[:2]
    centers = (boxes[:, :2] + boxes[:, 2:] + 1) / 2 / (width, height)
    samples = [
        ObjectSample(
            class_index=int(class_indices[index]),
            thumbnail_index=0,
            box_index=index,
            appearance=_compute_crop_features(_crop_box(image, boxes[index], 1)),
            context=_compute_crop_features(_crop_box(image, boxes[index], _CONTEXT_FACTOR)),
            location=_compute_location_features(centers, index),
        )
        for index in box_indices
    ]
    scale = min(_THUMBNAIL_SIZE / max(height, width), 1)
    gray = downscale_pixels(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), scale)
    return samples, Thumbnail(gray, boxes * scale)


def downscale_pixels(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resize (H, W) `pixels` by a `scale` of at most 1, averaging over areas."""
    size = [max(round(length * scale), 1) for length in pixels.shape[::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _crop_box(image: np.ndarray, box: np.ndarray, factor: float) -> np.ndarray:
    """Return the box, enlarged `factor` times about its center, as (32, 32, 3) from 0 to 1."""
    center = (box[:2] + box[2:]) / 2
    size = (box[2:] - box[:2] + 1) * factor
    # Sampling at up to four times the crop's size, then averaging, bounds the cost for large boxes.
    fine_size = _CROP_SIZE * min(math.ceil(size.max() / _CROP_SIZE), 4)
    step = size / fine_size
    transform = np.column_stack([np.diag(step), center - step * (fine_size - 1) / 2])
    fine = cv2.warpAffine(
        image,
        transform,
        (fine_size, fine_size),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    crop = cv2.resize(fine, (_CROP_SIZE, _CROP_SIZE), interpolation=cv2.INTER_AREA)
    return crop.astype(np.float32) / 255


def _compute_crop_features(crop: np.ndarray) -> np.ndarray:
    return np.stack([_compute_descriptor(crop), _compute_descriptor(cv2.flip(crop, 1))])


def _compute_descriptor(crop: np.ndarray) -> np.ndarray:
    """Concatenate coarse colors and histograms of gradient orientations over a grid of cells."""
    coarse = cv2.resize(crop, (8, 8), interpolation=cv2.INTER_AREA)
    mean_color = coarse.mean(axis=(0, 1))
    gray = cv2.GaussianBlur(cv2.cvtColor(crop, cv2.COLOR_BGR2GRAY), (3, 3), 0)
    magnitude, angle = cv2.cartToPolar(cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1))
    # Angles count modulo pi, so that an edge is the same on dark and on light backgrounds.
    bin_angles = np.linspace(0, 2 * np.pi, _ORIENTATION_COUNT, endpoint=False, dtype=np.float32)
    votes = magnitude[..., None] * np.maximum(np.cos(2 * angle[..., None] - bin_angles), 0) ** 2
    cell_size = _CROP_SIZE // _CELL_COUNT
    histograms = votes.reshape(_CELL_COUNT, cell_size, _CELL_COUNT, cell_size, -1).sum(axis=(1, 3))
    return np.concatenate(
        [mean_color, _normalize_vector(coarse - mean_color) / 2, _normalize_vector(histograms)]
    )


def _normalize_vector(values: np.ndarray) -> np.ndarray:
    return values.ravel() / np.float32(np.linalg.norm(values) + 0.1)


def _compute_location_features(centers: np.ndarray, index: int) -> np.ndarray:
    """Return x relative to the image, and the side that the nearest other object is on.

    `centers` has shape (G, 2), as fractions of the image's width and height.
    """
    offsets = np.delete(centers, index, axis=0) - centers[index]
    neighbor_side = 0
    if len(offsets):
        neighbor_side = np.sign(offsets[np.linalg.norm(offsets, axis=1).argmin(), 0])
    x = 2 * centers[index, 0] - 1
    features = np.array([np.tanh(4 * x), neighbor_side], np.float32)
    return np.stack([features, -features])
