"""Limits on proposals and detections per image, sized from a dataset's object counts."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence, Sized

import numpy as np

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Example, count_objects_per_image

log = logging.getLogger("caffe_lite")

STANDARD_MAX_DETECTIONS = 100
"""The limit of the VOC and COCO protocols."""

_DETECTIONS_PER_OBJECT = 2
_PROPOSALS_PER_OBJECT = 6
"""The RPN's NMS leaves several proposals on each object, and more on high-scoring ones."""
_CANDIDATES_PER_OBJECT = 40
_MAX_CANDIDATES = 30000
"""The cost of NMS grows with the square of its input."""
_CROWDED_OBJECT_COUNT = STANDARD_MAX_DETECTIONS // _DETECTIONS_PER_OBJECT
_MAX_CROWDED_FRACTION = 0.1


def compute_test_limits(max_object_count: int) -> dict[str, int]:
    """Return the TEST limits, by dotted key, for images of up to `max_object_count` objects."""
    proposal_count = _round_up_to_hundred(_PROPOSALS_PER_OBJECT * max_object_count)
    candidate_count = min(
        _round_up_to_hundred(_CANDIDATES_PER_OBJECT * max_object_count), _MAX_CANDIDATES
    )
    return {
        "TEST.RPN_PRE_NMS_TOP_N": max(candidate_count, 2 * proposal_count, 2000),
        "TEST.RPN_POST_NMS_TOP_N": max(proposal_count, 300),
        "TEST.MAX_DETECTIONS": _compute_max_detections(max_object_count),
    }


def compute_coco_max_detections(examples: Sequence[Example]) -> int:
    """Return COCO's maxDets, the number of detections of one class that are scored per image.

    The value is COCO's standard 100, unless an image has more objects of one class than that.
    """
    max_count = 0
    for example in examples:
        if example.objects and len(example.objects.names) > STANDARD_MAX_DETECTIONS:
            max_count = max(max_count, *Counter(example.objects.names).values())
    if max_count <= STANDARD_MAX_DETECTIONS:
        return STANDARD_MAX_DETECTIONS
    return _compute_max_detections(max_count)


def raise_test_limits(
    cfg: Config, examples: Sequence[Example], explicit_keys: Collection[str]
) -> dict[str, int]:
    """Return the limits of `cfg` that are too low for `examples`, with higher values, and log them.

    The result is empty unless the data is dense, so VOC and COCO keep their published protocol.
    A limit in `explicit_keys` is never raised; it gets a warning if it must lose objects.
    """
    object_counts = count_objects_per_image(examples)
    if not _is_dense(object_counts):
        return {}
    max_count = int(object_counts.max())
    raised_limits = {}
    for key, required in compute_test_limits(max_count).items():
        limit = cfg.TEST[key.removeprefix("TEST.")]
        if key not in explicit_keys:
            if 0 < limit < required:
                raised_limits[key] = required
        elif 0 < limit < max_count:
            log.warning(
                "%s is set to %d, but an image has %d objects, so this limit caps the score. "
                "To score the model itself, --set %s %d",
                key,
                limit,
                max_count,
                key,
                required,
            )
    if raised_limits:
        log.info(
            "Images have up to %d objects, so these limits are raised: --set %s",
            max_count,
            " ".join(f"{key} {limit}" for key, limit in raised_limits.items()),
        )
    return raised_limits


def describe_capped_detections(
    examples: Sequence[Example], detections: Sequence[Sized]
) -> str | None:
    """Return a message if the standard limit appears to have capped recall, or else None.

    `detections` holds each example's detections. They do not record the limit that was applied.
    """
    detection_counts = np.array([len(per_image) for per_image in detections], int)
    is_capped = count_objects_per_image(examples) > STANDARD_MAX_DETECTIONS
    is_capped &= detection_counts == STANDARD_MAX_DETECTIONS
    if not is_capped.any():
        return None
    return (
        f"{is_capped.sum()} of {len(examples)} images have more objects than their "
        f"{STANDARD_MAX_DETECTIONS} detections, so the detection limit caps this score. "
        "Test again with --num_dets 0"
    )


def _is_dense(object_counts: np.ndarray) -> bool:
    crowded_count = object_counts[object_counts > _CROWDED_OBJECT_COUNT].sum()
    return bool(
        object_counts.max(initial=0) > STANDARD_MAX_DETECTIONS
        or crowded_count > _MAX_CROWDED_FRACTION * object_counts.sum()
    )


def _compute_max_detections(max_object_count: int) -> int:
    return max(
        _round_up_to_hundred(_DETECTIONS_PER_OBJECT * max_object_count), STANDARD_MAX_DETECTIONS
    )


def _round_up_to_hundred(count: int) -> int:
    return 100 * math.ceil(count / 100)
