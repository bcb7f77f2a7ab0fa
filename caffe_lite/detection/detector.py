"""`Detector`, which finds objects in images with a trained net."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from caffe_lite import config
from caffe_lite.backends.ops import Ops
from caffe_lite.datasets.dataset import Example
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.inference.batching import Job, run_in_batches
from caffe_lite.detection.inference.default_classes import choose_default_classes
from caffe_lite.detection.inference.features import infer_feature_shapes
from caffe_lite.detection.inference.model import TrainedModel, load_model, load_trained_weights
from caffe_lite.detection.inference.postprocess import DetectionRow
from caffe_lite.detection.inference.predictor import RoIPredictor
from caffe_lite.detection.inference.preprocess import PreprocessedImage
from caffe_lite.detection.inference.roi_inputs import RoIMapping
from caffe_lite.detection.proposer import Proposer
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.sources.base import Frame
from caffe_lite.imaging.sources.registry import ImageInput, open_frame_source
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.net import Net
from caffe_lite.structures.detections import Detection

log = logging.getLogger("caffe_lite")

_DEFAULT_THRESHOLD = 0.05
"""The score threshold of py-faster-rcnn's evaluation."""
_CONFIDENT_SCORE = 0.8
_ATTRIBUTES_BLOB = "attr_prob"


class StreamResult:
    """The outcome for one image of `Detector.stream`.

    Attributes:
        source: The image's path or array.
        image: Its (H, W, 3) BGR pixels, or None if it could not be read.
        error: The CaffeError that this image caused, or None.
    """

    def __init__(self, job: Job[list[Detection]]) -> None:
        frame, _ = job.item
        self.source = frame.source_id
        self.image = job.image.pixels if job.image else None
        self.error = job.error
        self._job = job

    @property
    def detections(self) -> list[Detection]:
        """The result of `detect`. Reading it raises `error`, if there is one."""
        return self._job.get_result()


class Detector(RoIPredictor):
    """A detector's test net with its weights. Threads may share one; they take turns.

    Args:
        prototxt: The test net.
        weights: The trained weights.
        cfg: The settings that override those implied by the net and stored in the weights. The
            default is the process-wide `cfg`.
        classes: The names of the outputs after the background. The default is the weights' names.
        device: The device to run on. The default is the process-wide one.
        features: The names of per-RoI blobs, whose rows the detections will carry.
        proposer: The source of proposals for a Fast R-CNN net.

    Attributes:
        classes: The names of the classes that are detected.
        features: The shape of one RoI's row, for each of those blobs.
    """

    proposer: Proposer | None

    def __init__(
        self,
        prototxt: PathLike | NetDefinition,
        weights: PathLike | Weights,
        cfg: config.Config | None = None,
        classes: Sequence[str] | None = None,
        device: Ops | None = None,
        features: Sequence[str] = (),
        proposer: Proposer | None = None,
    ) -> None:
        rpn = proposer.net.graph.definition if proposer else None
        model = load_model(prototxt, weights, cfg or config.cfg, rpn=rpn)
        self._load_model(model, classes, device, features, proposer)

    @classmethod
    def from_model(
        cls,
        model: TrainedModel,
        *,
        classes: Sequence[str] | None = None,
        device: Ops | None = None,
        features: Sequence[str] = (),
        proposer: Proposer | None = None,
    ) -> Self:
        """Create a detector from the result of `load_model`, whose settings are final."""
        detector = cls.__new__(cls)
        detector._load_model(model, classes, device, features, proposer)
        return detector

    def _load_model(
        self,
        model: TrainedModel,
        classes: Sequence[str] | None,
        device: Ops | None,
        features: Sequence[str],
        proposer: Proposer | None,
    ) -> None:
        graph = model.build_graph()
        spec = analyze_graph(graph)
        blobs = spec.outputs
        if proposer and blobs.im_info:
            path = model.definition.location.path
            raise CaffeError(f"{path} has an RPN of its own, so it takes no other")
        spec.architecture.check_weights(graph, blobs, model.weights)

        feature_names = [features] if isinstance(features, str) else list(features)
        if model.cfg.TEST.HAS_ATTRIBUTES:
            feature_names.append(_ATTRIBUTES_BLOB)
        self.features = infer_feature_shapes(graph, blobs.rois, feature_names)
        readable_names = [*self.features, *(value.name for value in blobs if value)]
        net = Net(graph, device=device, keep=readable_names)
        load_trained_weights(net, model.weights)
        super().__init__(net, proposer)

        self.classes = list(classes or model.weights.info.classes)
        if not self.classes:
            self.classes = choose_default_classes(model.weights, blobs.deltas, self.class_count)
        self._check_classes()
        self._has_warned_of_limit = False

    def detect(
        self,
        image: PathLike | np.ndarray,
        threshold: float = _DEFAULT_THRESHOLD,
        max_detections: int | None = None,
        proposals: np.ndarray | None = None,
    ) -> list[Detection]:
        """Return the objects in one image, best first.

        Args:
            image: A path, or an (H, W, 3) BGR array with values from 0 to 255.
            threshold: The score that a detection must exceed.
            max_detections: The limit on their number: 0 for none, and None for the model's
                TEST.MAX_DETECTIONS.
            proposals: (R, 4) boxes in the image's pixels, for a net without an RPN.
        """
        self._check_proposals(proposals is not None)
        batch = [self._preprocess_image(image, proposals)]
        return self._detect_batch(batch, threshold, max_detections)[0]

    def detect_many(
        self,
        images: ImageInput,
        threshold: float = _DEFAULT_THRESHOLD,
        max_detections: int | None = None,
        proposals: Iterable[np.ndarray] | None = None,
        batch_size: int | None = None,
    ) -> list[list[Detection]]:
        """Return each image's detections, or raise the first error. See `stream`."""
        results = self.stream(images, threshold, max_detections, proposals, batch_size)
        return [result.detections for result in results]

    def stream(
        self,
        images: ImageInput,
        threshold: float = _DEFAULT_THRESHOLD,
        max_detections: int | None = None,
        proposals: Iterable[np.ndarray] | None = None,
        batch_size: int | None = None,
    ) -> Iterator[StreamResult]:
        """Yield a result for each image, in order, holding only a few images at a time.

        An image that fails gets a result with an `error`, and the stream continues.

        Args:
            images: A directory, an (N, H, W, 3) array, or any iterable of paths and arrays.
            threshold: As for `detect`.
            max_detections: As for `detect`.
            proposals: An (R, 4) array for each image, for a net without an RPN.
            batch_size: The limit on the images of equal input size that share a forward pass. The
                default depends on the device and on that size.
        """
        self._check_proposals(proposals is not None)
        jobs = run_in_batches(
            _pair_with_proposals(open_frame_source(images), proposals),
            self._preprocess_frame,
            partial(self._detect_batch, threshold=threshold, max_detections=max_detections),
            self._create_batch_policy(batch_size),
        )
        return (StreamResult(job) for job in jobs)

    def detect_examples(
        self,
        examples: Sequence[Example],
        max_detections: int | None = None,
        batch_size: int | None = None,
    ) -> Iterator[list[Detection]]:
        """Yield the detections for each of a dataset's `examples`, from its proposals if needed."""
        paths = [example.image_path for example in examples]
        proposals: list[Any] | None = None
        if self.needs_proposals:
            proposals = [example.proposals for example in examples]
        results = self.stream(paths, _DEFAULT_THRESHOLD, max_detections, proposals, batch_size)
        return (result.detections for result in results)

    def resolve_max_detections(self, max_detections: int | None) -> int:
        """Return the limit per image that a `max_detections` argument means; 0 is no limit."""
        if max_detections is None:
            return self.net.cfg.TEST.MAX_DETECTIONS
        return int(min(max_detections, 2**31))  # The argument may be infinity.

    def _check_classes(self) -> None:
        if len(self.classes) >= self.class_count:
            raise CaffeError(
                f"{self.net.graph.definition.location.path} scores {self.class_count - 1} classes "
                f"and the background, but {len(self.classes)} are named: "
                f"{format_list(self.classes)}"
            )
        if len(set(self.classes)) < len(self.classes):
            raise CaffeError(f"a class is named twice in: {format_list(self.classes, 100)}")

    def _preprocess_frame(self, item: tuple[Frame, np.ndarray | None]) -> PreprocessedImage:
        frame, proposals = item
        self._check_proposals(proposals is not None)
        return self._preprocess_image(frame.image, proposals)

    def _detect_batch(
        self, batch: list[PreprocessedImage], threshold: float, max_detections: int | None
    ) -> list[list[Detection]]:
        limit = self.resolve_max_detections(max_detections)
        with self._run_forward(batch) as mappings:
            rows_by_image = self._postprocessor.select_detections(
                len(self.classes), float(threshold), limit
            )
            if max_detections is None:
                self._warn_of_reached_limit(rows_by_image, limit)
            detections_by_image = list(map(self._make_detections, rows_by_image, mappings))
            if self.features:
                self._attach_features(detections_by_image, rows_by_image)
        return detections_by_image

    def _make_detections(
        self, rows: list[DetectionRow], mapping: RoIMapping | None
    ) -> list[Detection]:
        detections = []
        for class_id, score, box, roi_index in rows:
            detection = Detection(self.classes[class_id - 1], class_id, score, box)
            detection.roi = int(mapping.proposal_indices[roi_index]) if mapping else roi_index
            detections.append(detection)
        return detections

    def _attach_features(
        self, detections_by_image: list[list[Detection]], rows_by_image: list[list[DetectionRow]]
    ) -> None:
        """Copy each detection's features, before another pass can overwrite them."""
        blob_rows_by_image = self._postprocessor.get_rows_by_image()
        arrays = {name: self.net.blobs[name].values.read_host() for name in self.features}
        for detections, rows, blob_rows in zip(
            detections_by_image, rows_by_image, blob_rows_by_image
        ):
            for detection, (*_, roi_index) in zip(detections, rows):
                row = blob_rows[roi_index]
                detection.features = {name: np.array(array[row]) for name, array in arrays.items()}

    def _warn_of_reached_limit(self, rows_by_image: list[list[DetectionRow]], limit: int) -> None:
        """Warn, once, if the model's limit cut off an image's detections at a confident score."""
        is_reached = any(
            0 < limit <= len(rows) and rows[-1][1] > _CONFIDENT_SCORE for rows in rows_by_image
        )
        if is_reached and not self._has_warned_of_limit:
            self._has_warned_of_limit = True
            log.warning(
                "an image reached the limit of %d detections with scores above %g, so objects may "
                "be missing. Raise TEST.MAX_DETECTIONS (--num_dets) and TEST.RPN_POST_NMS_TOP_N",
                limit,
                _CONFIDENT_SCORE,
            )


def _pair_with_proposals(
    frames: Iterable[Frame], proposals: Iterable[np.ndarray] | None
) -> Iterator[tuple[Frame, np.ndarray | None]]:
    if proposals is None:
        yield from zip(frames, itertools.repeat(None))
        return
    missing: Any = object()
    for frame, boxes in itertools.zip_longest(frames, proposals, fillvalue=missing):
        if frame is missing or boxes is missing:
            raise CaffeError("there must be one array of proposals for each image")
        yield frame, copy.copy(boxes)  # A generator may reuse its array.
