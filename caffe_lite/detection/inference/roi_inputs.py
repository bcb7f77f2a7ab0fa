"""Conversion of proposals into the `rois` input of a Fast R-CNN net."""

from typing import Any, NamedTuple

import numpy as np

from caffe_lite.config import Config
from caffe_lite.detection.inference.preprocess import PyramidLevel
from caffe_lite.errors import CaffeError
from caffe_lite.structures.boxes import compute_areas, scale_boxes

_IMAGENET_AREA = 224**2


class RoIMapping(NamedTuple):
    """The correspondence between one image's proposals and its RoIs, which have no duplicates."""

    proposal_indices: np.ndarray
    """For each RoI, the first proposal that it represents."""
    roi_indices: np.ndarray
    """For each proposal, the RoI that represents it."""


def convert_proposals(proposals: Any) -> np.ndarray:
    """Return a caller's `proposals` as (R, 4) float32 boxes, or raise CaffeError."""
    requirement = "proposals must be rows of (x1, y1, x2, y2)"
    try:
        boxes = np.asarray(proposals, np.float32)
    except (TypeError, ValueError) as error:
        raise CaffeError(f"{requirement}: {error}") from None
    if boxes.size and boxes.shape[-1:] != (4,):
        raise CaffeError(f"{requirement}, not of shape {boxes.shape}")
    return boxes.reshape(-1, 4)


def make_rois(
    proposals: np.ndarray, levels: list[PyramidLevel], cfg: Config
) -> tuple[np.ndarray, RoIMapping]:
    """Project one image's (R, 4) `proposals` into its pyramid, and merge duplicates.

    Each box goes to the level where its area is closest to that of an ImageNet input.

    Returns:
        rois: Rows of a level's index and a box in that level's pixels.
        mapping: Their correspondence with the `proposals`.
    """
    scales = np.array([level.scaling.scale for level in levels])
    corner_scales = np.array([level.scaling.corner_scales for level in levels])
    scaled_areas = np.outer(compute_areas(proposals), scales**2)
    level_indices = abs(scaled_areas - _IMAGENET_AREA).argmin(axis=1)
    boxes = scale_boxes(proposals, corner_scales[level_indices], cfg.MATLAB_BOXES)
    rois = np.column_stack([level_indices, boxes])
    mapping = _deduplicate_rois(rois, cfg.DEDUP_BOXES)
    return rois[mapping.proposal_indices], mapping


def _deduplicate_rois(rois: np.ndarray, spatial_scale: float) -> RoIMapping:
    """Merge the RoIs that round to the same feature map cells, unless `spatial_scale` <= 0."""
    if spatial_scale <= 0:
        return RoIMapping(np.arange(len(rois)), np.arange(len(rois)))
    cells = np.round(rois.astype(np.float32) * np.array([1] + [spatial_scale] * 4, np.float32))
    _, first_indices, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    return RoIMapping(first_indices, inverse.ravel())
