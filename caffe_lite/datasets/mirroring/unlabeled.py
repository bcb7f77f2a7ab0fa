"""Search for mirror images of labeled objects that the labels treat as background."""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from caffe_lite.datasets.mirroring.samples import ObjectSample, Thumbnail, downscale_pixels

_MAX_TEMPLATES = 120
_MAX_TEMPLATES_PER_CLASS = 24
_TEMPLATE_SIZE = 20
_MIN_TEMPLATE_SIZE = 8
_OTHER_IMAGE_COUNT = 3
_MIN_CORRELATION = 0.8
_MIN_ADVANTAGE = 0.1
"""The margin in correlation by which one orientation of a template must exceed the other."""
_MIN_MATCH_COUNT = 4
_MIN_MATCH_FRACTION = 0.25
_MIN_VOTE_RATIO = 8


def find_class_with_unlabeled_mirror_images(
    samples: Sequence[ObjectSample], thumbnails: Sequence[Thumbnail]
) -> int | None:
    """Return the index of a class whose objects match the background only when mirrored, or None.

    Objects that were merely left unlabeled match in both orientations equally often.
    """
    class_count = len({sample.class_index for sample in samples})
    quota = min(_MAX_TEMPLATES // class_count, _MAX_TEMPLATES_PER_CLASS)
    votes: dict[int, Counter[int]] = {}
    rng = np.random.default_rng(0)
    negatives = [thumbnail for thumbnail in thumbnails if not len(thumbnail.boxes)]
    for index in rng.permutation(len(samples)):
        sample = samples[index]
        class_votes = votes.setdefault(sample.class_index, Counter())
        if class_votes.total() < quota:
            source = thumbnails[sample.thumbnail_index]
            target_indices = rng.choice(len(thumbnails), _OTHER_IMAGE_COUNT)
            targets = [thumbnails[target_index] for target_index in target_indices]
            if negatives:
                targets[0] = negatives[index % len(negatives)]
            class_votes[_vote_on_orientation(source, sample.box_index, [source, *targets])] += 1
    for class_index, counts in sorted(votes.items()):
        min_votes = max(_MIN_MATCH_COUNT, _MIN_MATCH_FRACTION * counts.total())
        if counts[-1] >= max(min_votes, _MIN_VOTE_RATIO * counts[1]):
            return class_index
    return None


def _vote_on_orientation(source: Thumbnail, box_index: int, targets: Sequence[Thumbnail]) -> int:
    """Return -1 if the mirrored object matches unlabeled pixels, 1 if the original does, else 0."""
    x1, y1, x2, y2 = np.rint(source.boxes[box_index]).astype(int)
    margin = max(x2 - x1, y2 - y1) // 10
    crop = source.pixels[
        max(y1 - margin, 0) : y2 + margin + 1, max(x1 - margin, 0) : x2 + margin + 1
    ]
    if min(crop.shape) < _MIN_TEMPLATE_SIZE:
        return 0
    scale = min(_TEMPLATE_SIZE / np.sqrt(crop.size), 1)
    template = downscale_pixels(crop, scale)
    mirrored = cv2.flip(template, 1)
    if _correlate_template(template, mirrored).item() > 1 - _MIN_ADVANTAGE:
        return 0
    correlations = [_match_background(target, scale, [template, mirrored]) for target in targets]
    original_score, mirrored_score = np.max(correlations, axis=0)
    if max(original_score, mirrored_score) < _MIN_CORRELATION:
        return 0
    if abs(original_score - mirrored_score) < _MIN_ADVANTAGE:
        return 0
    return 1 if original_score > mirrored_score else -1


def _match_background(target: Thumbnail, scale: float, templates: list[np.ndarray]) -> list[float]:
    """Return each template's highest correlation at a center outside all labeled boxes."""
    pixels = downscale_pixels(target.pixels, scale)
    size = np.array(templates[0].shape[::-1])
    if (size > pixels.shape[::-1]).any():
        return [0.0] * len(templates)
    is_background = np.ones(np.subtract(pixels.shape, templates[0].shape) + 1, bool)
    corners = np.maximum(np.rint(target.boxes * scale - np.tile(size / 2, 2)), 0).astype(int)
    for x1, y1, x2, y2 in corners:
        is_background[y1 : y2 + 1, x1 : x2 + 1] = False
    return [
        float(_correlate_template(pixels, template)[is_background].max(initial=0))
        for template in templates
    ]


def _correlate_template(pixels: np.ndarray, template: np.ndarray) -> np.ndarray:
    return cv2.matchTemplate(pixels, template, cv2.TM_CCOEFF_NORMED)
