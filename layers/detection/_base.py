"""The base of the layers that select and label boxes.

None of them reads a result back from a GPU. An output whose length depends on the data has a fixed
capacity and a row count on the device, and a list of indices is padded with -1.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.backends.ops.epilogue import Epilogue
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.layer import Layer

from ..common.shapes import strip_trailing_ones


class DetectionLayer(Layer):
    """A layer that is composed of the device's box operations, by default without a gradient."""

    replayable = True

    def is_differentiable(self, bottom_index: int) -> bool:
        return False

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        return ()

    def get_window(self, shapes: list[Shape]) -> None:
        return None

    def _allocate_row_count(self) -> Array:
        """Return the (1,) int32 array to which a kernel writes the number of rows of the tops."""
        return self.allocate_saved("row_count", (1,), np.int32)

    def _allocate_tops(self, top: list[Blob], max_shapes: list[Shape]) -> list[Array]:
        """Resize the tops once the row count is written, and return their arrays for writing."""
        row_count = self.get_saved_tensor("row_count")
        for blob, shape in zip(top, max_shapes):
            if self.context.pad_rows:
                blob.resize(shape, row_count)
            else:
                blob.resize((int(row_count.read_host()[0]), *shape[1:]))
        return [blob.values.write() for blob in top]

    def _write_rois(self, boxes: Array, indices: Array, rois: Array) -> None:
        """Fill (R, 5) `rois` from (N, M, 4) `boxes`, by `indices` into all N * M of them."""
        batch_size, boxes_per_image, _ = boxes.shape
        indices = indices[: len(rois)]
        self.ops.gather_rows(boxes.reshape(batch_size * boxes_per_image, 4), indices, rois[:, 1:])
        if batch_size == 1:
            rois[:, 0] = 0
        else:
            rois[:, 0] = self.ops.xp.maximum(indices, 0) // max(boxes_per_image, 1)

    def _stack_arrays(self, arrays: Sequence[Array]) -> Array:
        """Stack arrays of one shape along a new first axis. A single array is not copied."""
        if len(arrays) == 1:
            return arrays[0][None]
        stacked = self.ops.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
        for index, array in enumerate(arrays):
            stacked[index] = array
        return stacked

    def _gather_indices(self, indices: Array, positions: Array) -> Array:
        """Return indices.ravel()[positions] in int32, with -1 where a position is out of range."""
        gathered = self.ops.empty((len(positions), 1), np.int32)
        self.ops.gather_rows(indices.reshape(indices.size, 1), positions, gathered, fill_value=-1)
        return gathered[:, 0]

    def _normalize_deltas(self, deltas: Array, means: Any, stds: Any) -> None:
        """Replace (M, 4) `deltas` with (deltas - means) / stds."""
        inverse_stds = 1 / np.array(stds)
        shift = self.get_constant("delta_shift", -inverse_stds * means)
        scale = self.get_constant("delta_scale", inverse_stds)
        self.ops.apply_epilogue(deltas, Epilogue(scale, shift), deltas)


def read_box_rows(blob: Blob) -> Array:
    """Return the device array of RoIs or gt_boxes as a matrix, without trailing axes of one."""
    return blob.values.read().reshape(blob.values.shape[:2])


def get_roi_count(shape: Shape, description: str) -> int:
    """Return R, or raise a LayerError that names `description` unless `shape` is (R, 5)."""
    if strip_trailing_ones(shape)[1:] != (5,):
        raise LayerError(f"{description} must have shape (rows, 5), not {shape}", "bottom")
    return shape[0]
