"""The base of the layers that place anchors on an RPN's feature map."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe_lite.backends.device import Array, Shape
from caffe_lite.errors import LayerError
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.structures.anchors import generate_base_anchors

from ..common.shapes import require_feature_map
from ._base import DetectionLayer
from ._param_str import REQUIRED, read_param_str


class AnchorLayer(DetectionLayer):
    """A layer with A anchors at each cell of the feature map in its first bottom."""

    base_anchors: np.ndarray
    """(A, 4) float32: the anchors of the cell at the origin."""
    feat_stride: float
    """The distance in input pixels between adjacent cells."""
    geometry: str
    """A description of the anchors. Caffemodels store it, so its format is fixed."""

    def record_training_info(self, info: ModelInfo) -> None:
        info.add_geometry("anchors", self.geometry)

    def _read_anchor_params(self, **extra_defaults: Any) -> dict[str, Any]:
        """Set the anchors from param_str, and return all its values, extra keys included."""
        cfg = self.context.cfg
        params = read_param_str(
            self.spec,
            feat_stride=REQUIRED,
            scales=cfg.ANCHOR_SCALES,
            ratios=cfg.ANCHOR_RATIOS,
            base_size=cfg.ANCHOR_BASE_SIZE,
            **extra_defaults,
        )
        self._set_anchors(
            feat_stride=params["feat_stride"],
            base_size=params["base_size"],
            ratios=params["ratios"],
            scales=params["scales"],
        )
        return params

    def _set_anchors(
        self,
        *,
        feat_stride: float,
        base_size: float,
        ratios: Sequence[float],
        scales: Sequence[float],
    ) -> None:
        self.feat_stride = feat_stride
        self.base_anchors = generate_base_anchors(base_size, ratios, list(scales))
        sizes = self.base_anchors[:, 2:] - self.base_anchors[:, :2] + 1
        size_list = ", ".join(f"{width:g}x{height:g}" for width, height in sizes)
        self.geometry = f"{size_list} every {feat_stride:g} px"

    def _validate_map_shape(
        self, shapes: list[Shape], bottom_index: int, *, channels_per_anchor: int
    ) -> None:
        """Check that a bottom is (N, channels_per_anchor * A, H, W)."""
        name = self.spec.bottom[bottom_index]
        batch_size, channel_count, _, _ = require_feature_map(shapes[bottom_index])
        if not batch_size:
            raise LayerError(f"'{name}' holds no image", "bottom")
        anchor_count = len(self.base_anchors)
        expected_count = channels_per_anchor * anchor_count
        # An RPN with a logistic loss has one score for each anchor instead of two.
        is_logistic = channels_per_anchor == 2 and channel_count == anchor_count
        if channel_count == expected_count or is_logistic:
            return
        is_python = self.type == "Python"
        uses_defaults = is_python and "scales" not in self.spec.python_param.param_str
        origin = " (by default ANCHOR_SCALES and ANCHOR_RATIOS)" if uses_defaults else ""
        raise LayerError(
            f"the scales and ratios{origin} make {anchor_count} anchors, so '{name}' needs "
            f"{channels_per_anchor} x {anchor_count} = {expected_count} channels, not "
            f"{channel_count}",
            "param_str" if is_python else "proposal_param",
        )

    def _validate_im_info_shape(self, shape: Shape, batch_size: int) -> None:
        if batch_size > 1 and shape[:1] != (batch_size,):
            raise LayerError(
                f"im_info must have a row for each of the {batch_size} images", "bottom"
            )
        if math.prod(shape) < 3 * batch_size:
            raise LayerError("im_info must hold (height, width, scale)", "bottom")

    def _generate_anchors(self, height: int, width: int) -> Array:
        """Return the (height * width * A, 4) anchors of a feature map, in NHWC order."""
        base_anchors = self.get_constant("base_anchors", self.base_anchors)
        return self.ops.generate_anchors(base_anchors, height, width, self.feat_stride)

    def _compute_cell_mask(self, im_info: Array, height: int, width: int) -> Array:
        """Return an (N, height, width, 1) mask that is False on the padding of a batch's images.

        A feature map may extend beyond an unpadded image, so the largest image keeps every cell.
        """
        xp = self.ops.xp
        image_sizes = im_info[:, :2]
        limits = xp.where(image_sizes < image_sizes.max(0), image_sizes, np.float32(np.inf))
        row_mask = xp.arange(height) * self.feat_stride < limits[:, :1]
        column_mask = xp.arange(width) * self.feat_stride < limits[:, 1:]
        return row_mask[:, :, None, None] & column_mask[:, None, :, None]
