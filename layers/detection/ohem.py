"""Online hard example mining (Shrivastava et al., 2016): training on the RoIs of highest loss."""

import math
from collections.abc import Collection

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.registry import register

from ..common.labels import NO_IGNORE_LABEL, validate_labels
from ..common.rows import count_valid_items, read_as_matrix
from ..common.shapes import strip_trailing_ones
from ._base import DetectionLayer, get_roi_count, read_box_rows
from ._param_str import read_num_classes

_MAX_CLASS_LOSS = np.float32(-math.log(np.finfo(float).eps))
"""The loss of a probability that is clamped to float64's epsilon."""
_INFINITY = np.float32(np.inf)


class _MiningLayer(DetectionLayer):
    def _validate_row_sizes(
        self, shapes: list[Shape], roi_count: int, row_sizes: dict[int, int]
    ) -> None:
        """Check that bottom `index` is (roi_count, row_sizes[index]), apart from trailing ones."""
        for index, row_size in row_sizes.items():
            expected_shape = (roi_count, row_size)
            if strip_trailing_ones(shapes[index]) != strip_trailing_ones(expected_shape):
                raise LayerError(
                    f"'{self.spec.bottom[index]}' must have shape {expected_shape}, with one row "
                    "for each RoI",
                    "bottom",
                )

    def _replace_nan_losses(self, losses: Array) -> Array:
        """Rank a NaN as the highest loss, so that the training loss reports it."""
        return self.ops.xp.where(losses == losses, losses, _INFINITY)


@register("BoxAnnotatorOHEM", "box_annotator_ohem_param", origin="R-FCN")
class BoxAnnotatorOHEM(_MiningLayer):
    """A mask that restricts training to the `roi_per_img` RoIs of highest loss in each image.

    The earlier RoI wins a tie.

    Bottoms: rois (R, 5), their losses (R, 1), labels (R, 1), and box weights (R, ...).
    Tops: the labels and the box weights, with `ignore_label` and zeros for the other RoIs.
    """

    bottom_counts = (4,)
    top_counts = (2,)

    def setup(self) -> None:
        self.settings = self.spec.box_annotator_ohem_param
        if not self.settings.roi_per_img:
            self.report_unsupported(
                "box_annotator_ohem_param needs roi_per_img above 0", "roi_per_img"
            )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        roi_count = get_roi_count(shapes[0], "the RoIs")
        self._validate_row_sizes(shapes, roi_count, {1: 1, 2: 1, 3: math.prod(shapes[3][1:])})
        return shapes[2:]

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return range(4)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        is_hard = self._compute_hard_mask(bottom)
        masked_values = (self.settings.ignore_label, 0)
        for source, destination, masked_value in zip(bottom[2:], top, masked_values):
            rows = read_as_matrix(source.values)
            masked_rows = self.ops.xp.where(is_hard, rows, np.float32(masked_value))
            destination.values.copy_from_nchw(masked_rows)

    def _compute_hard_mask(self, bottom: list[Blob]) -> Array:
        """Return an (R, 1) mask of the RoIs to train on."""
        ops = self.ops
        max_count = self.settings.roi_per_img
        image_indices = ops.xp.trunc(read_box_rows(bottom[0])[:, :1])
        losses = self._replace_nan_losses(read_as_matrix(bottom[1].values))
        roi_count = len(image_indices)

        # Two stable sorts order the RoIs by image, and by decreasing loss within an image.
        loss_order, _ = ops.select_top_k(losses.T, roi_count, bottom[0].values.read_row_count())
        sorted_images = ops.empty((roi_count, 1))
        ops.gather_rows(image_indices, loss_order[0], sorted_images, fill_value=np.nan)
        image_order, _ = ops.select_top_k(sorted_images.T, roi_count)
        order = self._gather_indices(loss_order[0], image_order[0])
        ops.gather_rows(image_indices, order, sorted_images, fill_value=np.nan)

        # A RoI is in excess if the one `max_count` positions before it has the same image.
        is_excess = sorted_images[max_count:] == sorted_images[: max(roi_count - max_count, 0)]
        excess_flags = ops.empty((roi_count, 1))
        ops.scatter_add_rows(is_excess.astype(np.float32), order[max_count:], excess_flags)
        return excess_flags == 0


@register("roi_data_layer.layer.OHEMDataLayer", origin="OHEM")
class OHEMDataLayer(_MiningLayer):
    """The TRAIN.BATCH_SIZE RoIs of highest loss, after NMS within each image and label.

    Bottoms: class probabilities (R, K), predicted deltas (R, 4K), rois (R, 5), labels (R,) and,
        optionally, target deltas, inside weights and outside weights, each (R, 4K).
    Tops: the selected rows of each bottom from the rois on.
    """

    bottom_counts = (4, 7)
    top_counts = (2, 5)
    manages_top_shapes = True
    variable_tops = range(5)
    counted_bottoms = range(7)

    def setup(self) -> None:
        self.num_classes = read_num_classes(self.spec)
        if len(self.spec.top) != len(self.spec.bottom) - 2:
            raise LayerError(
                "OHEMDataLayer takes 4 bottoms and 2 tops, or 7 bottoms and 5 tops", "top"
            )

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        roi_count = get_roi_count(shapes[2], "the RoIs")
        row_sizes = {0: self.num_classes, 3: 1}
        if len(shapes) == 7:
            row_sizes |= dict.fromkeys((1, 4, 5, 6), 4 * self.num_classes)
        self._validate_row_sizes(shapes, roi_count, row_sizes)
        sample_size = self.context.cfg.TRAIN.BATCH_SIZE
        capacity = min(sample_size, roi_count) if sample_size > 0 else roi_count
        return [(capacity, *shape[1:]) for shape in shapes[2:]]

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        train = self.context.cfg.TRAIN
        rois = bottom[2].values.read_host_if_available()
        labels = bottom[3].values.read_host_if_available()
        if labels is not None:
            validate_labels(labels, self.num_classes)
        if rois is not None and train.OHEM_USE_NMS:
            image_indices = rois[:, 0]
            is_valid = (image_indices >= 0) & (image_indices < train.IMS_PER_BATCH)
            if not is_valid.all():
                raise LayerError(
                    f"a RoI has image index {image_indices[~is_valid][0]:g}, but "
                    f"TRAIN.IMS_PER_BATCH is {train.IMS_PER_BATCH}"
                )

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        max_shapes = self.reshape([blob.values.shape for blob in bottom])
        hard_indices = self._select_hard_rois(bottom, capacity=max_shapes[0][0])
        for blob, output in zip(bottom[2:], self._allocate_tops(top, max_shapes)):
            rows = read_as_matrix(blob.values)
            output_rows = output.reshape(len(output), rows.shape[1])
            self.ops.gather_rows(rows, hard_indices[: len(output)], output_rows)

    def _compute_losses(self, bottom: list[Blob]) -> Array:
        """Return each RoI's classification loss plus its box loss, as (R, 1)."""
        ops = self.ops
        rois = bottom[2].values
        labels = read_as_matrix(bottom[3].values)
        probabilities = read_as_matrix(bottom[0].values)[:, :, None]
        losses = ops.empty(labels.shape)
        valid_count = count_valid_items(rois, len(labels))
        unused_gradients = ops.empty(probabilities.shape)
        ops.compute_softmax_loss(
            probabilities, labels, NO_IGNORE_LABEL, valid_count, losses, unused_gradients
        )
        losses = ops.xp.minimum(losses, _MAX_CLASS_LOSS)
        if len(bottom) == 7:
            inputs = [read_as_matrix(blob.values) for blob in (bottom[1], *bottom[4:])]
            box_losses = ops.empty(inputs[0].shape)
            valid_count = count_valid_items(rois, box_losses.size)
            unused_gradients = ops.empty(box_losses.shape)
            ops.compute_smooth_l1_loss(inputs, 1, valid_count, box_losses, unused_gradients)
            losses += ops.xp.where(labels > 0, box_losses.sum(1, keepdims=True), np.float32(0))
        return self._replace_nan_losses(losses)

    def _select_hard_rois(self, bottom: list[Blob], capacity: int) -> Array:
        """Return the (capacity,) indices of the selected RoIs, and write the row count."""
        ops = self.ops
        train = self.context.cfg.TRAIN
        rois = read_box_rows(bottom[2])
        losses = self._compute_losses(bottom)
        valid_count = bottom[2].values.read_row_count()
        sort_capacity = len(rois) if train.OHEM_USE_NMS else capacity
        order, sorted_count = ops.select_top_k(losses.T, sort_capacity, valid_count)
        row_count = self._allocate_row_count()
        if not train.OHEM_USE_NMS:
            row_count[...] = sorted_count
            return order[0]

        labels = read_as_matrix(bottom[3].values)
        groups = ops.xp.trunc(rois[:, :1]) * self.num_classes + ops.xp.trunc(labels)
        sorted_boxes = ops.empty((len(rois), 4))
        sorted_groups = ops.empty((len(rois), 1))
        ops.gather_rows(rois[:, 1:], order[0], sorted_boxes)
        ops.gather_rows(groups, order[0], sorted_groups)
        threshold = train.OHEM_NMS_THRESH
        keep = ops.apply_nms(
            sorted_boxes[None], sorted_count, threshold, capacity, row_count, sorted_groups.T
        )
        return self._gather_indices(order, keep[0])
