"""The training targets of the detection head, in end-to-end training."""

from typing import NamedTuple

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import PY_FASTER_RCNN, register

from ._base import get_roi_count, read_box_rows
from ._param_str import read_num_classes
from ._sampling import ImageBoxes, SamplingLayer, get_sample_capacity, sample_rois

_AGNOSTIC_ADVICE = ". If all classes share one box regressor, as in R-FCN, set TRAIN.AGNOSTIC"


class _Sample(NamedTuple):
    """The RoIs sampled from N images. The index arrays are int32, with one element per RoI."""

    candidates: Array
    """(N, M, 4): each image's ground-truth boxes, and then its proposals."""
    candidate_indices: Array
    """Indices into all N * M candidates."""
    matched_gt_indices: Array
    """Rows of gt_boxes, or -1 for the background."""
    proposal_indices: Array
    """Rows of the proposals, negative for a ground-truth box. None unless requested."""


@register("rpn.proposal_target_layer.ProposalTargetLayer", origin=PY_FASTER_RCNN)
class ProposalTargetLayer(SamplingLayer):
    """The labels and box targets of a random sample of RoIs (Fast R-CNN, section 2.3).

    The images of a batch share TRAIN.BATCH_SIZE equally, and each is sampled independently.

    Bottoms: proposals (M, 5), and gt_boxes.
    Tops: rois (R, 5); labels (R,); then deltas, inside weights and outside weights, each (R, 4K)
        and nonzero only in the four columns of a foreground RoI's class.
    """

    bottom_counts = (2,)
    top_counts = (5,)
    manages_top_shapes = True
    variable_tops = range(5)
    counted_bottoms = (0, 1)
    backward_reads_bottom = True
    backward_reads_top = True

    def setup(self) -> None:
        self.num_classes = read_num_classes(self.spec)

    def is_differentiable(self, bottom_index: int) -> bool:
        return bottom_index == 0

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        train = self.context.cfg.TRAIN
        batch_size = self._get_batch_size(shapes[1])
        candidate_count = get_roi_count(shapes[0], "the proposals") + shapes[1][0]
        sample_size = batch_size * (train.BATCH_SIZE // batch_size)
        roi_count = get_sample_capacity(train, sample_size, candidate_count)
        return [(roi_count, 5), (roi_count,), *[(roi_count, 4 * self.num_classes)] * 3]

    def record_training_info(self, info: ModelInfo) -> None:
        train = self.context.cfg.TRAIN
        statistics = train.BBOX_NORMALIZE_MEANS, train.BBOX_NORMALIZE_STDS
        info.set_box_form(statistics if train.BBOX_NORMALIZE_TARGETS_PRECOMPUTED else None)

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        proposals = bottom[0].values.read_host_if_available()
        if proposals is not None:
            self._validate_image_indices(proposals[:, 0], bottom[1].values.shape, "a proposal")
        if self.context.cfg.TRAIN.AGNOSTIC:
            self._validate_gt_boxes(bottom[1])
        else:
            advice = _AGNOSTIC_ADVICE if self.num_classes == 2 else ""
            self._validate_gt_boxes(bottom[1], self.num_classes, advice)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        ops = self.ops
        train = self.context.cfg.TRAIN
        gt_boxes = read_box_rows(bottom[1])
        sample = self._sample_batch(bottom, self._allocate_row_count())
        max_shapes = self.reshape([blob.values.shape for blob in bottom])
        rois, labels, *per_class_tops = self._allocate_tops(top, max_shapes)
        self._write_rois(sample.candidates, sample.candidate_indices, rois)
        ops.gather_rows(gt_boxes[:, 4:5], sample.matched_gt_indices[: len(rois)], labels[:, None])

        deltas = self._compute_deltas(rois, gt_boxes, sample)
        if train.BBOX_NORMALIZE_TARGETS_PRECOMPUTED:
            self._normalize_deltas(deltas, train.BBOX_NORMALIZE_MEANS, train.BBOX_NORMALIZE_STDS)
        weights = np.array([train.BBOX_INSIDE_WEIGHTS])
        inside_weights = self.get_constant("inside_weights", weights)
        outside_weights = self.get_constant("outside_weights", weights > 0)
        box_classes = self._get_box_classes(labels)
        for rows, output in zip((deltas, inside_weights, outside_weights), per_class_tops):
            ops.expand_by_class(rows, box_classes, output.reshape(len(rois), self.num_classes, 4))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Backpropagate to the proposals, each of which affects both its RoI and its box target.

        Only exact joint training needs this. It repeats the sampling with the same key, so that
        forward need not save anything.
        """
        ops = self.ops
        rois = top[0].values.read()
        sample = self._sample_batch(bottom, ops.empty((1,), np.int32), with_proposal_indices=True)
        deltas = self._compute_deltas(rois, read_box_rows(bottom[1]), sample)
        delta_gradients = self._gather_delta_gradients(top[2], labels=top[1].values.read())

        sizes = rois[:, 3:] - rois[:, 1:3] + 1
        center_gradients = -delta_gradients[:, :2] / sizes
        size_gradients = -(delta_gradients[:, :2] * deltas[:, :2] + delta_gradients[:, 2:]) / sizes
        roi_gradients = ops.empty(rois.shape)
        ops.copy(top[0].gradients.read(), roi_gradients)
        roi_gradients[:, 1:3] += 0.5 * center_gradients - size_gradients
        roi_gradients[:, 3:] += 0.5 * center_gradients + size_gradients
        dx = bottom[0].gradients.write().reshape(-1, 5)
        ops.scatter_add_rows(roi_gradients, sample.proposal_indices[: len(rois)], dx)

    def _sample_batch(
        self, bottom: list[Blob], row_count: Array, *, with_proposal_indices: bool = False
    ) -> _Sample:
        """Sample the RoIs of all images, and write their number to the (1,) array `row_count`."""
        ops = self.ops
        train = self.context.cfg.TRAIN
        ground_truths = self._split_gt_boxes(bottom[1])
        batch_size = len(ground_truths)
        counts = row_count if batch_size == 1 else ops.empty((batch_size,), np.int32)
        all_proposals = self._split_proposals(bottom[0], batch_size)
        rng_keys = self._read_image_keys(batch_size)
        samples = []
        for index, (ground_truth, proposals) in enumerate(zip(ground_truths, all_proposals)):
            candidates, selection, gt_indices = sample_rois(
                ops,
                train,
                ground_truth,
                proposals,
                sample_size=train.BATCH_SIZE // batch_size,
                rng_key=rng_keys[index],
                sampled_count=counts[index : index + 1],
            )
            proposal_indices = None
            if with_proposal_indices:
                gt_boxes, gt_count, _ = ground_truth
                first_proposal = len(gt_boxes) if gt_count is None else gt_count
                proposal_indices = selection.indices - first_proposal
            if batch_size == 1:
                return _Sample(candidates[None], selection.indices, gt_indices, proposal_indices)

            # Convert indices within the image to indices within the batch.
            candidate_indices = selection.indices + index * len(candidates)
            gt_indices = self._gather_indices(ground_truth.row_indices, gt_indices)
            if with_proposal_indices:
                proposal_indices = self._gather_indices(proposals.row_indices, proposal_indices)
            samples.append(_Sample(candidates, candidate_indices, gt_indices, proposal_indices))

        capacity = self.reshape([blob.values.shape for blob in bottom])[0][0]
        positions = ops.pack_indices(counts, len(samples[0].candidate_indices), capacity, row_count)
        return self._concatenate_samples(samples, positions)

    def _concatenate_samples(self, samples: list[_Sample], positions: Array) -> _Sample:
        """Join the images' samples, keeping the `positions` of their stacked index arrays."""
        candidates, *index_fields = zip(*samples)
        packed_fields = [
            None
            if arrays[0] is None
            else self._gather_indices(self._stack_arrays(arrays), positions)
            for arrays in index_fields
        ]
        return _Sample(self._stack_arrays(candidates), *packed_fields)

    def _split_proposals(self, blob: Blob, batch_size: int) -> list[ImageBoxes]:
        rows = read_box_rows(blob)
        # Padded rows come from a proposal layer, which has the same capacity for each image.
        capacity = len(rows) // batch_size if blob.values.row_count else len(rows)
        return self._split_by_image(
            blob, rows[:, 1:], rows[:, :1], batch_size=batch_size, capacity=capacity
        )

    def _get_box_classes(self, labels: Array) -> Array:
        """Return the class whose four columns hold each RoI's box target."""
        return self.ops.xp.minimum(labels, 1) if self.context.cfg.TRAIN.AGNOSTIC else labels

    def _compute_deltas(self, rois: Array, gt_boxes: Array, sample: _Sample) -> Array:
        """Return the (R, 4) unnormalized deltas, which are zero for the background."""
        deltas = self.ops.empty((len(rois), 4))
        gt_indices = sample.matched_gt_indices[: len(rois)]
        self.ops.encode_boxes(rois[:, 1:], gt_boxes[:, :4], gt_indices, deltas)
        return deltas

    def _gather_delta_gradients(self, delta_top: Blob, labels: Array) -> Array:
        """Return the (R, 4) gradient of each RoI's unnormalized deltas, from the (R, 4K) top's."""
        train = self.context.cfg.TRAIN
        stds = train.BBOX_NORMALIZE_STDS if train.BBOX_NORMALIZE_TARGETS_PRECOMPUTED else [1] * 4
        inverse_stds = self.get_constant("inverse_stds", 1 / np.array([stds]))
        factors = self.ops.empty((len(labels), self.num_classes, 4))
        self.ops.expand_by_class(inverse_stds, self._get_box_classes(labels), factors)
        return (delta_top.gradients.read().reshape(factors.shape) * factors).sum(axis=1)
