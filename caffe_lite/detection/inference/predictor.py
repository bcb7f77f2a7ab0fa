"""Forward passes of a test net on batches of images: an RPN's, and a RoI head's."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from caffe_lite.detection.architectures.analysis.batch_safety import find_image_mixing_layer
from caffe_lite.detection.architectures.analysis.heads import AGNOSTIC_DELTA_COUNT
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.batching import BatchSizePolicy, run_in_batches
from caffe_lite.detection.inference.postprocess import Postprocessor
from caffe_lite.detection.inference.preprocess import (
    PreprocessedImage,
    build_pyramid,
    get_im_info_length,
    load_bgr_image,
    set_input,
)
from caffe_lite.detection.inference.roi_inputs import RoIMapping, convert_proposals, make_rois
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.sources.registry import ImageInput, open_frame_source
from caffe_lite.runtime.graph import Node, Value
from caffe_lite.runtime.image_input import load_images
from caffe_lite.runtime.net import Net

ScoredBoxes = tuple[np.ndarray, np.ndarray]
"""(R, 4) float32 boxes in the original image's pixels and their (R,) scores, best first."""


class Predictor:
    """A test net whose passes take preprocessed images. Threads that share one take turns.

    Args:
        net: The test net, with its weights.
        image: Its input for the images.
        im_info: Its input for their sizes, if it has an RPN.
    """

    def __init__(self, net: Net, image: Value, im_info: Value | None) -> None:
        self.net = net
        self.spec = analyze_graph(net.graph)
        self._image = image
        self._im_info = im_info
        self._lock = threading.Lock()

    @property
    def takes_batches(self) -> bool:
        """Whether the net computes each image of a batch independently."""
        return self._mixing_node is None

    @cached_property
    def _mixing_node(self) -> Node | None:
        return find_image_mixing_layer(self.net.graph, self.net.plan.shapes, self._image)

    def _create_batch_policy(self, batch_size: int | None) -> BatchSizePolicy:
        return BatchSizePolicy(self.net, batch_size, self._mixing_node)

    def _preprocess_image(
        self, image: PathLike | np.ndarray, proposals: Any = None
    ) -> PreprocessedImage:
        pixels = load_bgr_image(image, self.net.cfg.PIXEL_RANGE)
        levels = build_pyramid(pixels, self.net.cfg, has_rpn=self._im_info is not None)
        boxes = None if proposals is None else convert_proposals(proposals)
        return PreprocessedImage(pixels, levels, boxes)

    @contextmanager
    def _load_batch(self, batch: list[PreprocessedImage]) -> Iterator[None]:
        """Fill the image and im_info inputs, and keep exclusive use of the net in the block."""
        with self._lock, self.net.use_device():
            image_inputs = [level.image_input for image in batch for level in image.levels]
            load_images(self.net.blobs[self._image.name], image_inputs)
            if self._im_info:
                length = get_im_info_length(self.net, self._im_info)
                make_im_info = self.spec.architecture.make_im_info
                rows = [make_im_info(image.levels[0].scaling, length) for image in batch]
                set_input(self.net, self._im_info, np.concatenate(rows))
            yield


class RpnPredictor(Predictor):
    """A net that ends in one proposal layer, which outputs RoIs and their scores."""

    def __init__(self, net: Net) -> None:
        self._blobs = analyze_graph(net.graph).rpn_blobs
        super().__init__(net, self._blobs.image, self._blobs.im_info)

    def propose(self, image: PathLike | np.ndarray) -> ScoredBoxes:
        """Return (R, 4) boxes in the image's pixels and their (R,) scores, best first.

        Args:
            image: A path, or an (H, W, 3) BGR array with values from 0 to 255.
        """
        return self._propose_batch([self._preprocess_image(image)])[0]

    def propose_many(
        self, images: ImageInput, batch_size: int | None = None
    ) -> Iterator[ScoredBoxes]:
        """Yield the result of `propose` for each image, batched as in `Detector.stream`."""
        policy = self._create_batch_policy(batch_size)
        frames = open_frame_source(images)
        jobs = run_in_batches(
            frames, lambda frame: self._preprocess_image(frame.image), self._propose_batch, policy
        )
        return (job.get_result() for job in jobs)

    def _propose_batch(self, batch: list[PreprocessedImage]) -> list[ScoredBoxes]:
        assert self._blobs.scores
        proposals = []
        with self._load_batch(batch):
            self.net.run_forward()
            rois = self.net.blobs[self._blobs.rois.name].values.read_host()
            scores = self.net.blobs[self._blobs.scores.name].values.read_host().ravel()
            for index, image in enumerate(batch):
                mask = rois[:, 0] == index
                boxes = rois[mask, 1:]
                if not self.spec.architecture.proposes_in_original_pixels:
                    boxes = boxes / image.levels[0].scaling.box_factors
                proposals.append((boxes.astype(np.float32), scores[mask]))
        return proposals


class RoIPredictor(Predictor):
    """A detector's test net, which scores and refines the RoIs of its RPN or given proposals.

    Attributes:
        proposer: The source of proposals that the caller does not give to a Fast R-CNN net.
        class_count: The net's class outputs, including the background and any unused ones.
        box_class_count: Its groups of four deltas: one per class, or none. A class-agnostic head
            has 2, of which the second serves every class.
    """

    def __init__(self, net: Net, proposer: RpnPredictor | None = None) -> None:
        self._blobs = analyze_graph(net.graph).outputs
        super().__init__(net, self._blobs.image, self._blobs.im_info)
        self.proposer = proposer
        self.class_count = self._count_columns(self._blobs.probabilities)
        self.box_class_count = self._count_box_classes()
        self._postprocessor = Postprocessor(
            net, self._blobs, self.class_count, self.box_class_count
        )

    @property
    def needs_proposals(self) -> bool:
        """Whether the caller must give proposals with each image."""
        return self._im_info is None and self.proposer is None

    def score_rois(
        self, image: PathLike | np.ndarray, proposals: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Score and refine every RoI without NMS, as py-faster-rcnn's `im_detect` does.

        Args:
            image: A path, or an (H, W, 3) BGR array with values from 0 to 255.
            proposals: (R, 4) boxes in the image's pixels, for a net without an RPN.

        Returns:
            scores: (R, K) float32.
            boxes: (R, 4K) float32, in the image's pixels.
        """
        self._check_proposals(proposals is not None)
        with self._run_forward([self._preprocess_image(image, proposals)]) as (mapping,):
            scores, boxes = self._postprocessor.decode_all_rois()
        if mapping is None:
            return scores, boxes
        return scores[mapping.roi_indices], boxes[mapping.roi_indices]

    def _check_proposals(self, has_proposals: bool) -> None:
        path = self.net.graph.definition.location.path
        if has_proposals and self._im_info:
            raise CaffeError(f"{path} has an RPN, so it takes no proposals")
        if self.needs_proposals and not has_proposals:
            raise CaffeError(f"{path} has no RPN, so it needs proposals")

    @contextmanager
    def _run_forward(self, batch: list[PreprocessedImage]) -> Iterator[Sequence[RoIMapping | None]]:
        """Run the net on images of equal size. Its blobs hold the results within the block.

        The context's value has each image's mapping, or None if the net has an RPN.
        """
        batch = self._add_missing_proposals(batch)
        with self._load_batch(batch):
            mappings: Sequence[RoIMapping | None] = [None] * len(batch)
            if self._im_info:
                frames = [
                    [*image.pixels.shape[:2], *(1 / image.levels[0].scaling.box_factors)]
                    for image in batch
                ]
                self._postprocessor.set_images(frames, None)
            else:
                mappings = self._load_rois(batch)
            self.net.run_forward()
            yield mappings

    def _add_missing_proposals(self, batch: list[PreprocessedImage]) -> list[PreprocessedImage]:
        images = [image.pixels for image in batch if image.proposals is None]
        if not (self.proposer and images):
            return batch
        if len(images) > 1 and self.proposer.takes_batches:
            results = self.proposer.propose_many(images, len(images))
        else:
            results = map(self.proposer.propose, images)
        return [
            image._replace(proposals=next(results)[0]) if image.proposals is None else image
            for image in batch
        ]

    def _load_rois(self, batch: list[PreprocessedImage]) -> list[RoIMapping]:
        mappings = []
        batch_rois = []
        original_rois = []
        for index, image in enumerate(batch):
            assert image.proposals is not None
            rois, mapping = make_rois(image.proposals, image.levels, self.net.cfg)
            rois[:, 0] += index * len(image.levels)
            mappings.append(mapping)
            batch_rois.append(rois)
            boxes = image.proposals[mapping.proposal_indices]
            original_rois.append(np.insert(boxes, 0, index, axis=1))
        set_input(self.net, self._blobs.rois, np.concatenate(batch_rois))
        frames = [[*image.pixels.shape[:2], 1, 1, 1, 1] for image in batch]
        self._postprocessor.set_images(frames, np.concatenate(original_rois))
        return mappings

    def _count_columns(self, value: Value) -> int:
        return math.prod(self.net.blobs[value.name].shape[1:])

    def _count_box_classes(self) -> int:
        deltas = self._blobs.deltas
        if deltas is None:
            return 0
        delta_count = self._count_columns(deltas)
        has_agnostic_size = delta_count == AGNOSTIC_DELTA_COUNT
        # Unless the user has set TEST.AGNOSTIC, the number of outputs decides.
        is_agnostic = self.net.cfg.get_assigned_values().get("TEST.AGNOSTIC", has_agnostic_size)
        expected_count = AGNOSTIC_DELTA_COUNT if is_agnostic else 4 * self.class_count
        if deltas.producer and delta_count != expected_count:
            if is_agnostic:
                reason = "with TEST.AGNOSTIC"
            else:
                prefix = "without TEST.AGNOSTIC, " if has_agnostic_size else ""
                reason = f"{prefix}the net scores {self.class_count} classes, so"
            raise deltas.producer.create_error(
                f"{reason} this needs {expected_count} outputs, not {delta_count}", "num_output"
            )
        return delta_count // 4
