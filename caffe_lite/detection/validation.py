"""Validation during training: its configuration and the scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.proposer import Proposer
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.evaluation.evaluator import Evaluation, evaluate_detections, format_ap
from caffe_lite.evaluation.metrics_log import MetricsRow
from caffe_lite.evaluation.recall import compute_proposal_recall
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.structures.class_matching import find_missing_classes
from caffe_lite.structures.detections import DetectionArray

_RECALL_IOU_THRESHOLDS = (0.5, 0.7)


@dataclass
class Validation:
    """The data on which a `Trainer` validates, with which net, and how often."""

    dataset: Dataset
    """The held-out images. They need proposals if `test_net` has no RPN."""
    test_net: NetDefinition
    interval: int
    """The number of iterations between validations. The last iteration is validated too."""


class ValidationResult(NamedTuple):
    """The scores of one validation."""

    row: MetricsRow
    summary: str
    """The scores as text for the log."""
    evaluation: Evaluation | None = None
    """A detector's detections and curves, or None for an RPN."""


class Validator:
    """A test net that scores a detector by its mAP, or an RPN by the recall of its proposals.

    The constructor scores one image with the folded `weights` of the training `net`, so that a
    faulty test net fails at once and not after hours of training.
    """

    def __init__(self, validation: Validation, net: Net, weights: Weights) -> None:
        self.dataset = validation.dataset
        self.interval = validation.interval
        is_detector = bool(analyze_graph(net.graph).roi_poolers)
        _check_dataset(self.dataset, net.info.classes if is_detector else None)

        weights = replace(weights, origin=net.graph.definition.location.path)
        model_class = Detector if is_detector else Proposer
        self._model = model_class(validation.test_net, weights, net.cfg, device=net.context.ops)
        self.evaluate(weights, replace(self.dataset, examples=self.dataset.examples[:1]))

    def evaluate(self, weights: Weights, dataset: Dataset | None = None) -> ValidationResult:
        """Score folded `weights` on `dataset`, or else on the validation set, on all ranks."""
        dataset = dataset or self.dataset
        self._model.net.copy_from(weights)
        # A GPU's memory is reserved for training.
        batch_size = None if self._model.net.context.ops.on_host else 1
        if isinstance(self._model, Proposer):
            return _evaluate_proposer(self._model, dataset, batch_size)
        return _evaluate_detector(self._model, dataset, batch_size)


def detect_on_all_ranks(
    detector: Detector, examples: Sequence[Example], **options: Any
) -> Iterator[DetectionArray]:
    """Yield each example's detections in order, with the work divided among the ranks.

    The `options` are those of `Detector.detect_examples`.
    """

    def detect_shard(shard: Sequence[Example]) -> Iterator[DetectionArray]:
        return map(DetectionArray.from_detections, detector.detect_examples(shard, **options))

    return world.map_sharded(detect_shard, examples)


def _check_dataset(dataset: Dataset, trained_classes: Sequence[str] | None) -> None:
    if not any(example.objects and example.objects.names for example in dataset.examples):
        raise CaffeError(f"{dataset.name} has no labeled object to validate on")
    if trained_classes is None:
        return
    if find_missing_classes(trained_classes, dataset.classes) == dataset.classes:
        raise CaffeError(
            f"{dataset.name} has none of the classes being trained; its classes are "
            f"{format_list(dataset.classes)}"
        )


def _evaluate_detector(
    detector: Detector, dataset: Dataset, batch_size: int | None
) -> ValidationResult:
    detections = list(detect_on_all_ranks(detector, dataset.examples, batch_size=batch_size))
    evaluation = evaluate_detections(dataset, detections, detector.classes)
    mean_ap = evaluation.compute_mean_ap()
    row = {"mAP": mean_ap, "AP": evaluation.compute_class_aps()}
    return ValidationResult(row, f"mAP = {format_ap(mean_ap)}", evaluation)


def _evaluate_proposer(
    proposer: Proposer, dataset: Dataset, batch_size: int | None
) -> ValidationResult:
    propose_shard = partial(proposer.propose_examples, batch_size=batch_size)
    proposals = world.map_sharded(propose_shard, dataset.examples)
    examples = [
        replace(example, proposals=boxes)
        for example, (boxes, _) in zip(dataset.examples, proposals)
    ]
    recall = compute_proposal_recall(examples)
    recall_by_iou = {str(iou): recall.compute_at_iou(iou) for iou in _RECALL_IOU_THRESHOLDS}
    details = ", ".join(f"{value:.4f} at IoU {iou}" for iou, value in recall_by_iou.items())
    row = {"recall": recall.average, "recall_at": recall_by_iou}
    return ValidationResult(row, f"average recall = {recall.average:.4f} ({details})")
