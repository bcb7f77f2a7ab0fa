"""The stream of training images. Sample n depends only on the seed and on n."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffe_lite.backends.ops.image import InputImage
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.detection.training.checks.net_checks import get_data_layer
from caffe_lite.detection.training.checks.rpn_batches import scale_loss_normalizers
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.prefetch import PREFETCH_DEPTH, KeyedPrefetcher
from caffe_lite.imaging.transforms import (
    ImageScaling,
    PreprocessOptions,
    compute_scaling,
    downsample_image,
    jitter_colors,
    preprocess_image,
)
from caffe_lite.runtime.context import derive_rng_key
from caffe_lite.runtime.graph import Graph
from caffe_lite.structures.boxes import clip_boxes, compute_areas, compute_intersections, flip_boxes

log = logging.getLogger("caffe_lite")

_MAX_CACHE_BYTES = 1 << 30
_MAX_CROWD_COVERAGE = 0.7
"""py-faster-rcnn's limit on the fraction of a proposal that lies inside a crowd region."""


class Sample(NamedTuple):
    """An example, and the random choices with which it is shown once."""

    example: Example
    flipped: bool
    short_side: int
    color_key: int = 0
    """The random key of the color jitter."""


class SampleLabels(NamedTuple):
    """The inputs of one image other than its pixels."""

    im_info: np.ndarray
    """(1, 3) float32."""
    gt_boxes: np.ndarray
    """(G, 5) float32, in the pixels of the net's input, or with proposals, of the decoded image."""
    proposals: np.ndarray
    """(R, 4) float32, in the pixels of the decoded image. R is 0 for a net with an RPN."""
    scale: np.ndarray
    """(4,) factors from the coordinates of `proposals` to those of the net's input."""


class LoadedSample(NamedTuple):
    """A decoded image, followed by the fields of its `SampleLabels`."""

    data: InputImage
    im_info: np.ndarray
    gt_boxes: np.ndarray
    proposals: np.ndarray
    scale: np.ndarray


class DataLoader:
    """A function from a sample's index in the run to that `LoadedSample`, with prefetching.

    Each epoch shows every image in a new random order, and with TRAIN.USE_FLIPPED also mirrored.

    Args:
        dataset: The training set. Examples without a usable object are left out.
        classes: The names of the net's outputs after the background.
        cfg: The run's settings.
        seed: The run's seed.
        has_proposals: Whether the net trains on the examples' proposals instead of an RPN's.
        passes_per_iteration: The number of consecutive passes that share their scales, so that
            ranks do not wait for the one with the largest image.
        is_local_pass: Whether this process runs a given pass. Only its images are prefetched.
    """

    def __init__(
        self,
        dataset: Dataset,
        classes: list[str],
        cfg: Config,
        seed: int,
        has_proposals: bool = False,
        *,
        passes_per_iteration: int = 1,
        is_local_pass: Callable[[int], bool] = lambda pass_index: True,
    ) -> None:
        self.classes = classes
        self.cfg = cfg
        self.seed = seed
        self.examples = select_usable_examples(dataset, cfg.TRAIN.USE_EMPTY_IMAGES)
        self.images_per_pass: int = cfg.TRAIN.IMS_PER_BATCH
        self._flip_choices = (False, True) if cfg.TRAIN.USE_FLIPPED else (False,)
        self._view_count = len(self.examples) * len(self._flip_choices)
        pass_count = math.ceil(self._view_count / self.images_per_pass)
        self.epoch_length = pass_count * self.images_per_pass
        """The number of samples in an epoch, whose last pass is filled up with repeats."""

        self._has_proposals = has_proposals
        self._passes_per_iteration = passes_per_iteration
        self._is_local_pass = is_local_pass
        self._epoch: int | None = None
        self._epoch_order = np.empty(0, int)
        self._prefetcher: KeyedPrefetcher[int, LoadedSample] = KeyedPrefetcher(
            lambda index: partial(self._load_sample, self.get_sample(index))
        )
        self._downsampled_images: dict[Path, tuple[np.ndarray, int]] = {}
        self._cache_bytes = 0

    def __call__(self, index: int) -> LoadedSample:
        local_indices = (
            later_index
            for later_index in itertools.count(index + 1)
            if self._is_local_pass(later_index // self.images_per_pass)
        )
        prefetch_count = PREFETCH_DEPTH + self.images_per_pass - 2
        return self._prefetcher.fetch(index, itertools.islice(local_indices, prefetch_count))

    def attach_to(self, graph: Graph) -> None:
        """Become the source of a training net's images, and adapt its losses to the batch size."""
        get_data_layer(graph).layer.batch_source = self
        if not self._has_proposals:
            scale_loss_normalizers(graph)

    def get_sample(self, index: int) -> Sample:
        """Return the sample with this index in the run, without decoding its image."""
        epoch, index_in_epoch = divmod(index, self.epoch_length)
        if epoch != self._epoch:
            self._epoch_order = self._shuffle_views(epoch)
            self._epoch = epoch
        flip_index, example_index = divmod(
            int(self._epoch_order[index_in_epoch]), len(self.examples)
        )
        return Sample(
            example=self.examples[example_index],
            flipped=bool(flip_index),
            short_side=self._choose_short_side(index),
            # Seeded runs depend on the spelling of this key.
            color_key=derive_rng_key(self.seed, "colour", index),
        )

    def get_pass_samples(self, pass_index: int) -> list[Sample]:
        """Return the samples of one forward pass."""
        first_index = pass_index * self.images_per_pass
        return [self.get_sample(first_index + offset) for offset in range(self.images_per_pass)]

    def iterate_labels(self, short_sides: Sequence[int]) -> Iterator[SampleLabels]:
        """Yield the labels of each image in each orientation and size, without decoding it."""
        views = itertools.product(self.examples, self._flip_choices, short_sides)
        for example, flipped, short_side in views:
            options = PreprocessOptions.for_training(self.cfg, short_side)
            scaling = compute_scaling(example.size, options)
            yield self._make_labels(Sample(example, flipped, short_side), example.size, scaling)

    def _shuffle_views(self, epoch: int) -> np.ndarray:
        """Return an epoch's view indices, each flip_index * len(examples) + example_index."""
        rng = np.random.Philox(key=derive_rng_key(self.seed, "order", epoch))
        order = np.argsort(rng.random_raw(self._view_count), kind="stable")
        order = np.resize(order, self.epoch_length)
        if self.images_per_pass == 1 or not self.cfg.TRAIN.ASPECT_GROUPING:
            return order
        # Images of the same orientation share a pass, which minimizes padding.
        is_portrait = np.array([example.size[0] > example.size[1] for example in self.examples])
        order = order[np.argsort(is_portrait[order % len(is_portrait)], kind="stable")]
        passes = order.reshape(-1, self.images_per_pass)
        return passes[np.argsort(rng.random_raw(len(passes)), kind="stable")].ravel()

    def _choose_short_side(self, index: int) -> int:
        # All images of an RPN's iteration have one scale, which minimizes padding.
        key_index = index - index % (self._passes_per_iteration * self.images_per_pass)
        if self._has_proposals:
            key_index += index % self.images_per_pass
        scales = self.cfg.TRAIN.SCALES
        return scales[derive_rng_key(self.seed, "scale", key_index) % len(scales)]

    def _load_sample(self, sample: Sample) -> LoadedSample:
        image, downsampling = self._read_image(sample.example.image_path)
        if self.cfg.TRAIN.COLOR_JITTER:
            image = jitter_colors(image, self.cfg.TRAIN.COLOR_JITTER, sample.color_key)
        options = PreprocessOptions.for_training(self.cfg, sample.short_side)
        data, scaling = preprocess_image(image, options, flipped=sample.flipped)
        return LoadedSample(
            data, *self._make_labels(sample, image.shape[:2], scaling, downsampling)
        )

    def _read_image(self, path: Path) -> tuple[np.ndarray, int]:
        """Return an image and the factor by which it was downsampled.

        Decoding a large photograph takes longer than an iteration, so such images are cached.
        """
        if path in self._downsampled_images:
            return self._downsampled_images[path]
        image = read_image(path, self.cfg.PIXEL_RANGE)
        if not self.cfg.ANTIALIAS:
            return image, 1
        image, factor = downsample_image(image, max(self.cfg.TRAIN.SCALES), self.cfg.TRAIN.MAX_SIZE)
        if factor > 1 and self._cache_bytes < _MAX_CACHE_BYTES:
            self._downsampled_images[path] = image, factor
            self._cache_bytes += image.nbytes
        return image, factor

    def _make_labels(
        self, sample: Sample, size: Sequence[int], scaling: ImageScaling, downsampling: int = 1
    ) -> SampleLabels:
        """Return the labels of an image whose (height, width) after downsampling is `size`."""
        objects = sample.example.objects
        assert objects is not None
        height, width = size

        def transform_boxes(boxes: np.ndarray) -> np.ndarray:
            boxes = clip_boxes(boxes / downsampling, height, width)
            return flip_boxes(boxes, width) if sample.flipped else boxes

        is_used = ~objects.difficult
        boxes = transform_boxes(objects.boxes[is_used])
        if self._has_proposals:
            proposals = transform_boxes(_select_proposals_outside_crowds(sample.example))
        else:
            proposals = np.empty((0, 4))
            boxes = boxes * scaling.box_factors
        gt_boxes = np.column_stack([boxes, objects.get_class_ids(self.classes)[is_used]])
        return SampleLabels(
            im_info=scaling.include_downsampling(downsampling).make_im_info(),
            gt_boxes=gt_boxes.astype(np.float32),
            proposals=proposals.astype(np.float32),
            scale=scaling.corner_scales,
        )


def select_usable_examples(dataset: Dataset, include_empty: bool) -> list[Example]:
    """Return the examples with an object that is not marked difficult, and log the others.

    With `include_empty`, examples that are annotated as having no objects are returned too.

    Raises:
        CaffeError: No example has such an object.
    """
    usable_examples = []
    empty_ids = []
    unusable_ids = []
    for example in dataset.examples:
        objects = example.objects
        if objects is not None and not objects.names:
            empty_ids.append(example.id)
            if include_empty:
                usable_examples.append(example)
        elif objects is None or objects.difficult.all():
            unusable_ids.append(example.id)
        else:
            usable_examples.append(example)

    if len(empty_ids) + len(unusable_ids) == len(dataset.examples):
        raise CaffeError(
            f"{dataset.name}: nothing to train on: no image has an annotation with an "
            "object that is not marked difficult"
        )
    if unusable_ids:
        log.info(
            "Left out %d images with only difficult objects, or no annotation: %s",
            len(unusable_ids),
            format_list(unusable_ids),
        )
    if empty_ids and include_empty:
        log.info("%d images with no objects are trained on as background", len(empty_ids))
    elif empty_ids:
        log.info(
            "Left out %d images with no objects (--set TRAIN.USE_EMPTY_IMAGES True trains on "
            "them): %s",
            len(empty_ids),
            format_list(empty_ids),
        )
    return usable_examples


def _select_proposals_outside_crowds(example: Example) -> np.ndarray:
    """Drop the proposals on crowd regions, which show neither one object nor background."""
    objects = example.objects
    proposals = example.proposals
    assert objects is not None
    assert proposals is not None
    intersections = compute_intersections(proposals, objects.boxes[objects.crowd])
    covered_areas = intersections.max(axis=1, initial=0)
    return proposals[covered_areas <= _MAX_CROWD_COVERAGE * compute_areas(proposals)]
