"""The data layer through which the trainer feeds images and their annotations."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops.boxes import BoxOps, MatchThresholds
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.errors import LayerError
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.image_input import load_images
from caffe_lite.runtime.layer import Layer
from caffe_lite.runtime.registry import OURS, PY_FASTER_RCNN, register
from caffe_lite.structures.boxes import scale_boxes

from ._param_str import read_num_classes
from ._sampling import ImageBoxes, keeps_all_rois, sample_rois

_ROI_CAPACITY_STEP = 256


class TrainingSample(Protocol):
    """One image and its annotations, as the trainer's data loader provides them."""

    data: InputImage
    im_info: np.ndarray
    """(1, 3)."""
    gt_boxes: np.ndarray
    """(G, 5), in the pixels of the net's input for an RPN, and of the image for Fast R-CNN."""
    proposals: np.ndarray
    """(M, 4), in the pixels of the image."""
    scale: np.ndarray
    """(4,): the factors that map a proposal to the net's input."""


@register("matlab.RoIDataLayer", origin=OURS)
@register("roi_data_layer.layer.RoIDataLayer", origin=PY_FASTER_RCNN)
class RoIDataLayer(Layer):
    """The next TRAIN.IMS_PER_BATCH training images, with their boxes or with sampled RoIs.

    Tops for a net with an RPN: data (N, 3, H, W), im_info (N, 3), and gt_boxes (G, 5). If N > 1,
        gt_boxes has a sixth column for the image's index.
    Tops for Fast R-CNN: data, rois (R, 5) and labels (R,). With box regression they are followed
        by deltas, inside weights and, optionally, outside weights, each (R, 4K).
    """

    bottom_counts = (0,)
    top_counts = (3, 5, 6)
    manages_top_shapes = True
    batch_source: Callable[[int], TrainingSample] | None = None
    """Set by the trainer: it maps an image's position in the run to that image."""
    target_statistics: tuple[np.ndarray, np.ndarray] | None = None
    """Set by the trainer: the measured means and stds of each class's deltas, (K, 4) each."""

    def setup(self) -> None:
        self.num_classes = read_num_classes(self.spec)
        self.feeds_rpn: bool = len(self.spec.top) == 3 and self.spec.top[1] != "rois"
        self.variable_tops = (2,) if self.feeds_rpn else range(1, 6)
        self._row_capacity = 64
        """It only grows, so that one captured pass serves any number of rows."""

    @property
    def box_class_count(self) -> int:
        """The number of groups of four columns in the deltas."""
        return 2 if self.context.cfg.TRAIN.AGNOSTIC else self.num_classes

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        cfg = self.context.cfg
        train = cfg.TRAIN
        multiple = train.SCALE_MULTIPLE_OF
        height = max(max(train.SCALES) // multiple, 1) * multiple
        width = max(train.MAX_SIZE // multiple, 1) * multiple
        if self.feeds_rpn:
            # The default of 2 images is for Fast R-CNN, so only an assigned value applies here.
            batch_size = cfg.get_assigned_values().get("TRAIN.IMS_PER_BATCH", 1)
            gt_shape = (batch_size, 6 if batch_size > 1 else 5)
            return [(batch_size, 3, height, width), (batch_size, 3), gt_shape]
        roi_count = train.BATCH_SIZE if train.BATCH_SIZE > 0 else _ROI_CAPACITY_STEP
        data_shape = (train.IMS_PER_BATCH, 3, height, width)
        delta_shape = (roi_count, 4 * self.box_class_count)
        return [data_shape, (roi_count, 5), (roi_count,), *[delta_shape] * 3]

    def record_training_info(self, info: ModelInfo) -> None:
        if len(self.spec.top) > 3:
            info.set_box_form(self._get_delta_statistics())

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        if self.batch_source is None:
            raise LayerError(
                "the layer has no dataset. Train with `caffe-lite train` or "
                "caffe_lite.detection.trainer.Trainer"
            )
        batch_size = self.context.cfg.TRAIN.IMS_PER_BATCH
        start = self.context.pass_index * batch_size
        samples = [self.batch_source(start + index) for index in range(batch_size)]
        load_images(top[0], [sample.data for sample in samples])
        if self.feeds_rpn:
            self._write_rpn_tops(samples, top)
        else:
            self._write_roi_tops(samples, top)

    def compute_box_targets(
        self, cpu_ops: BoxOps, boxes: np.ndarray, gt_boxes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the regression targets of (M, 4) `boxes` against (G, 5) `gt_boxes`.

        Returns:
            box_classes: (M,) int: the class whose regressor each box trains, or 0 if its best IoU
                is below TRAIN.BBOX_THRESH.
            deltas: (M, 4) float32, not normalized.
        """
        train = self.context.cfg.TRAIN
        valid_mask = np.ones(len(boxes), bool)
        matched_gt_indices, (is_foreground, _) = cpu_ops.match_boxes(
            boxes, valid_mask, gt_boxes[:, :4], None, MatchThresholds(train.BBOX_THRESH, 0, 0)
        )
        matched_gt_indices[~is_foreground] = -1
        box_classes = cpu_ops.empty((len(boxes), 1))
        deltas = cpu_ops.empty((len(boxes), 4))
        cpu_ops.gather_rows(gt_boxes[:, 4:], matched_gt_indices, box_classes)
        cpu_ops.encode_boxes(boxes, gt_boxes[:, :4], matched_gt_indices, deltas)
        if train.AGNOSTIC:
            box_classes = box_classes > 0
        return box_classes[:, 0].astype(int), deltas

    def _write_rpn_tops(self, samples: list[TrainingSample], top: list[Blob]) -> None:
        im_info = np.concatenate([sample.im_info for sample in samples])
        top[1].resize(im_info.shape)
        top[1].values.assign(im_info)
        gt_boxes = np.concatenate(
            [np.insert(sample.gt_boxes, 5, index, axis=1) for index, sample in enumerate(samples)]
        )
        if len(samples) == 1:
            gt_boxes = gt_boxes[:, :5]
        self._row_capacity = max(self._row_capacity, 1 << len(gt_boxes).bit_length())
        self._write_rows(top[2:], [gt_boxes], self._row_capacity)

    def _write_roi_tops(self, samples: list[TrainingSample], top: list[Blob]) -> None:
        # Sampling runs on the host, where the proposals are, so only the sampled ones are copied.
        cpu_ops = get_cpu_ops()
        with cpu_ops.activate():
            image_rows = [
                self._sample_image(cpu_ops, sample, index) for index, sample in enumerate(samples)
            ]
        arrays = [np.concatenate(rows) for rows in zip(*image_rows)]
        required_capacity = math.ceil(len(arrays[0]) / _ROI_CAPACITY_STEP) * _ROI_CAPACITY_STEP
        self._row_capacity = max(self._row_capacity, required_capacity)
        train = self.context.cfg.TRAIN
        capacity = self._row_capacity if keeps_all_rois(train) else train.BATCH_SIZE
        self._write_rows(top[1:], arrays, capacity)

    def _write_rows(self, top: list[Blob], arrays: list[np.ndarray], capacity: int) -> None:
        """Assign arrays of one length to `top`, padded to `capacity` rows if the device pads."""
        row_count = self.get_saved_tensor("row_count", np.int32)
        row_count.assign_if_changed([len(arrays[0])])
        for blob, array in zip(top, arrays):
            if self.context.pad_rows:
                blob.resize((capacity, *array.shape[1:]), row_count)
            else:
                blob.resize(array.shape)
            blob.values.assign(array)

    def _sample_image(
        self, cpu_ops: BoxOps, sample: TrainingSample, image_index: int
    ) -> list[np.ndarray]:
        """Return one image's rois, labels, deltas, inside weights and outside weights."""
        cfg = self.context.cfg
        train = cfg.TRAIN
        gt_boxes = sample.gt_boxes
        if not len(gt_boxes):  # Without objects, every proposal is background, at an IoU of 0.
            train = replace(train, BG_THRESH_LO=0)
        sampled_count = np.zeros(1, np.int32)
        candidates, selection, matched_gt_indices = sample_rois(
            cpu_ops,
            train,
            ImageBoxes(gt_boxes[:, :4]),
            ImageBoxes(sample.proposals),
            sample_size=train.BATCH_SIZE // train.IMS_PER_BATCH,
            rng_key=np.array([self.derive_rng_key(str(image_index))], np.uint64),
            sampled_count=sampled_count,
        )
        roi_count = int(sampled_count[0])
        boxes = candidates[selection.indices[:roi_count]]
        labels = cpu_ops.empty((roi_count,))
        cpu_ops.gather_rows(gt_boxes[:, 4:], matched_gt_indices[:roi_count], labels[:, None])
        rois = np.insert(scale_boxes(boxes, sample.scale, cfg.MATLAB_BOXES), 0, image_index, axis=1)
        return [rois, labels, *self._expand_box_targets(cpu_ops, boxes, gt_boxes)]

    def _expand_box_targets(
        self, cpu_ops: BoxOps, boxes: np.ndarray, gt_boxes: np.ndarray
    ) -> np.ndarray:
        """Return the deltas, inside weights and outside weights of R boxes as (3, R, 4K)."""
        class_count = self.box_class_count
        box_classes, deltas = self.compute_box_targets(cpu_ops, boxes, gt_boxes)
        if statistics := self._get_delta_statistics():
            means, stds = (np.resize(array, (class_count, 4))[box_classes] for array in statistics)
            deltas = (deltas - means) / stds
        inside_weights = np.array([self.context.cfg.TRAIN.BBOX_INSIDE_WEIGHTS])
        expanded: np.ndarray = cpu_ops.empty((3, len(boxes), class_count, 4))
        for rows, output in zip((deltas, inside_weights, inside_weights > 0), expanded):
            cpu_ops.expand_by_class(rows, box_classes, output)
        return expanded.reshape(3, len(boxes), 4 * class_count)

    def _get_delta_statistics(self) -> tuple[Any, Any] | None:
        """Return the means and stds, (4,) or (K, 4), or None if the deltas are not normalized."""
        train = self.context.cfg.TRAIN
        if not train.BBOX_NORMALIZE_TARGETS:
            return None
        return self.target_statistics or (train.BBOX_NORMALIZE_MEANS, train.BBOX_NORMALIZE_STDS)
