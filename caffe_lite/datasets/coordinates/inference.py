"""Inference of the coordinate system that each annotation's boxes are in.

Annotations with the same candidate systems form a group, and the evidence of the entire group
eliminates candidates: first the boxes' extents and the pixels, then the stated size and the other
groups, and last the labeling tool's convention. docs/datasets.md describes the rules for users.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from caffe_lite.datasets.coordinates.box_contrast import measure_contrast
from caffe_lite.datasets.coordinates.systems import (
    IMAGE_SYSTEM,
    AnnotatedImage,
    Candidates,
    CoordinateSystem,
    Rotation,
)
from caffe_lite.datasets.label_options import find_label_options
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.prefetch import map_in_threads
from caffe_lite.structures.boxes import compute_ious

_CONCLUSIVE_OVERFLOW_COUNT = 5
"""This many annotations that overflow a system eliminate it without any image being decoded."""
_SAMPLE_COUNTS = (8, 32)
"""The number of a group's images to decode: the second count only if the first is inconclusive."""
_CONCLUSIVE_CONTRAST = 0.45
"""The conclusive difference in contrast for one box. For n boxes, it is divided by sqrt(n)."""
_MAX_COUNTED_BOXES = 4
"""The limit on n for one image, since its boxes are not independent evidence."""
_SUGGESTIVE_CONTRAST = 0.12
"""A difference that is too small to decide, but large enough to override the stated size."""
_CONCLUSIVE_LIKELIHOOD_RATIO = 1000
_LARGE_AREA_RATIO = 2
_EQUIVALENT_IOU = 0.8
_SIDEWAYS_SYSTEM = CoordinateSystem(is_scaled=True, rotation=Rotation.CLOCKWISE)


class _Group(NamedTuple):
    images: list[AnnotatedImage]
    all_candidates: Candidates
    remaining_candidates: Candidates


class _MixedGroupError(Exception):
    """The annotations of a group are not all in one coordinate system."""


def infer_systems(images: Sequence[AnnotatedImage]) -> dict[AnnotatedImage, Candidates]:
    """Return the systems that remain possible for each image. Several mean an ambiguity."""
    find_options = cache(find_label_options)
    candidates_by_image: dict[AnnotatedImage, Candidates] = {}
    images_by_key: dict[tuple[Candidates, Hashable], list[AnnotatedImage]] = defaultdict(list)
    for image in images:
        candidates: Candidates = (IMAGE_SYSTEM,)
        if image.orientation != 1 or image.has_other_size:
            candidates = image.list_candidates(find_options(image.annotation.file.parent))
        candidates_by_image[image] = candidates
        if len(candidates) > 1:
            images_by_key[candidates, _get_group_key(image)].append(image)

    groups = []
    for (candidates, _), group_images in images_by_key.items():
        try:
            remaining = _narrow_by_evidence(group_images, candidates, trust_stored_size=True)
        except _MixedGroupError:
            narrow = partial(_narrow_single_image, candidates=candidates)
            candidates_by_image.update(zip(group_images, map_in_threads(narrow, group_images)))
        else:
            groups.append(_Group(group_images, candidates, remaining))
    for group in groups:
        remaining = _narrow_by_convention(group.images, _narrow_by_peers(group, groups))
        for image in group.images:
            candidates_by_image[image] = _correct_outlier(image, remaining, group.all_candidates)
    return {
        image: _merge_equivalent_systems(image, candidates)
        for image, candidates in candidates_by_image.items()
    }


def _get_group_key(image: AnnotatedImage) -> Hashable:
    return _get_origin(image), image.stated_rotation, _was_enlarged(image)


def _get_origin(image: AnnotatedImage) -> Hashable:
    return image.annotation.format, image.annotation.tool


def _was_enlarged(image: AnnotatedImage) -> bool:
    stated_size = image.annotation.stated_size
    return bool(stated_size and math.prod(stated_size) < math.prod(image.size))


def _filter_candidates(
    candidates: Candidates, predicate: Callable[[CoordinateSystem], bool]
) -> Candidates:
    """Return the `candidates` that satisfy `predicate`, or all of them if none does."""
    return tuple(filter(predicate, candidates)) or candidates


def _narrow_single_image(image: AnnotatedImage, candidates: Candidates) -> Candidates:
    remaining = _narrow_by_evidence([image], candidates, trust_stored_size=False)
    return _narrow_by_convention([image], remaining)


def _narrow_by_evidence(
    images: Sequence[AnnotatedImage], candidates: Candidates, *, trust_stored_size: bool
) -> Candidates:
    """Return the `candidates` that the boxes, pixels and stated size of a group leave possible."""
    first_image = images[0]
    stated_rotation = first_image.stated_rotation
    fits = np.array([[image.fits_system(system) for system in candidates] for image in images])
    informative_fits = fits[fits.any(axis=1) & ~fits.all(axis=1)]
    overflow_counts = dict(zip(candidates, (~informative_fits).sum(axis=0).tolist()))
    min_overflow_count = min(overflow_counts.values())
    is_consistent = stated_rotation is Rotation.NONE and not first_image.has_other_size
    if min_overflow_count > len(informative_fits) / 10 and len(images) > 1 and not is_consistent:
        raise _MixedGroupError

    limit = max(_CONCLUSIVE_OVERFLOW_COUNT, 10 * min_overflow_count)
    candidates = _filter_candidates(candidates, lambda system: overflow_counts[system] < limit)
    candidates = _narrow_by_contrast(images, candidates)
    candidates = _filter_candidates(candidates, lambda system: not overflow_counts[system])

    stated = _filter_candidates(candidates, lambda system: system.rotation is stated_rotation)
    if stated_rotation is Rotation.NONE:
        candidates = stated
    elif trust_stored_size and not first_image.has_size_from_header and stated != candidates:
        # Scripts read the stored size from a header even when the boxes were drawn upright.
        suggested = _narrow_by_contrast(images, candidates, _SUGGESTIVE_CONTRAST)
        if set(stated) & set(suggested):
            candidates = stated
    return _narrow_by_extent(images, candidates)


def _narrow_by_contrast(
    images: Sequence[AnnotatedImage],
    candidates: Candidates,
    threshold: float = _CONCLUSIVE_CONTRAST,
) -> Candidates:
    """Eliminate the systems whose boxes have much less contrast than those of the best one."""
    order = np.random.default_rng(0).permutation(len(images))
    for sample_count in _SAMPLE_COUNTS:
        if len(candidates) == 1:
            break
        sample = [images[index] for index in order[:sample_count]]
        measure = partial(_measure_contrasts, candidates=candidates)
        contrasts = np.array(list(map_in_threads(measure, sample)))
        margins = contrasts[:, [contrasts.sum(axis=0).argmax()]] - contrasts
        if (margins.min(axis=1) < -_CONCLUSIVE_CONTRAST).mean() > 1 / 8:
            raise _MixedGroupError
        box_counts = [min(len(image.boxes), _MAX_COUNTED_BOXES) for image in sample]
        mean_margins = np.average(margins, axis=0, weights=box_counts)
        is_possible = mean_margins < threshold / math.sqrt(sum(box_counts))
        candidates = tuple(itertools.compress(candidates, is_possible))
    return candidates


def _measure_contrasts(image: AnnotatedImage, candidates: Candidates) -> list[float]:
    if unmeasured := [system for system in candidates if system not in image.contrasts]:
        try:
            pixels = read_image(image.path)
        except CaffeError:  # Only the headers were valid. The consumer of the pixels reports that.
            return [0] * len(candidates)
        for system in unmeasured:
            image.contrasts[system] = measure_contrast(pixels, image.convert_boxes(system))
    return [image.contrasts[system] for system in candidates]


def _narrow_by_extent(images: Sequence[AnnotatedImage], candidates: Candidates) -> Candidates:
    """Eliminate a much larger system if too many boxes are in its corner for that to be chance."""
    if len({system.rotation for system in candidates}) > 1 or len(candidates) == 1:
        return candidates
    extents = np.array(
        [image.boxes[:, 2:].max(axis=0) - image.boxes[:, :2].min(axis=0) for image in images]
    )
    sizes = np.array(
        [[image.get_source_size(system)[::-1] for image in images] for system in candidates], float
    )
    area_ratios = sizes.prod(axis=2) / sizes.prod(axis=2).min(axis=0)
    # The lower bound keeps boxes that span an entire image from being infinitely strong evidence.
    position_counts = np.maximum(sizes - extents, sizes / 10).prod(axis=2)
    log_likelihoods = -np.log(position_counts).sum(axis=1)
    is_unlikely = log_likelihoods.max() - log_likelihoods > math.log(_CONCLUSIVE_LIKELIHOOD_RATIO)
    is_much_larger = np.median(area_ratios, axis=1) >= _LARGE_AREA_RATIO
    return tuple(itertools.compress(candidates, ~(is_unlikely & is_much_larger))) or candidates


def _narrow_by_peers(group: _Group, groups: Sequence[_Group]) -> Candidates:
    """Adopt the rotation or the scaling on which the decided groups of the same origin agree."""
    origin = _get_origin(group.images[0])
    peers = [
        peer
        for peer in groups
        if _get_origin(peer.images[0]) == origin
        and _SIDEWAYS_SYSTEM not in peer.all_candidates + group.all_candidates
    ]
    candidates = group.remaining_candidates
    for get_value in (attrgetter("is_scaled"), attrgetter("rotation")):
        decided_values = set()
        for peer in peers:
            remaining_values = set(map(get_value, peer.remaining_candidates))
            was_undecided = len(set(map(get_value, peer.all_candidates))) > 1
            if was_undecided and len(remaining_values) == 1:
                decided_values |= remaining_values
        agreeing = tuple(system for system in candidates if get_value(system) in decided_values)
        candidates = agreeing or candidates
    return candidates


def _narrow_by_convention(images: Sequence[AnnotatedImage], candidates: Candidates) -> Candidates:
    """Use the tool's convention and the stated size to decide what the evidence has left open."""
    if _SIDEWAYS_SYSTEM in candidates:
        return candidates
    first_image = images[0]
    scaled = _filter_candidates(candidates, attrgetter("is_scaled"))
    if first_image.annotation.tool:
        stated_rotation = None if first_image.has_size_from_header else first_image.stated_rotation
        rotation = stated_rotation or Rotation.NONE
        return _filter_candidates(scaled, lambda system: system.rotation is rotation)
    if not _was_enlarged(first_image) or scaled == candidates:
        return candidates
    # Boxes that had been enlarged with the image would rarely all fit within a far smaller size.
    area_ratios = [
        math.prod(image.size) / math.prod(image.annotation.stated_size or ()) for image in images
    ]
    suggested = _narrow_by_contrast(images, candidates, _SUGGESTIVE_CONTRAST)
    if np.median(area_ratios) >= _LARGE_AREA_RATIO:
        is_scaled = any(system.is_scaled for system in suggested)
    else:
        is_scaled = all(system.is_scaled for system in suggested)
    return scaled if is_scaled else candidates


def _correct_outlier(
    image: AnnotatedImage, group_candidates: Candidates, all_candidates: Candidates
) -> Candidates:
    """Return the candidates for an image whose boxes may overflow the systems of its group."""
    if fitting := tuple(filter(image.fits_system, group_candidates)):
        return fitting
    fitting = tuple(filter(image.fits_system, all_candidates))
    if _SIDEWAYS_SYSTEM in fitting:
        return _narrow_by_contrast([image], fitting)
    group_rotations = {system.rotation for system in group_candidates}
    if rescaled := tuple(system for system in fitting if system.rotation in group_rotations):
        return rescaled
    remaining = _narrow_by_contrast([image], group_candidates + fitting)
    return _filter_candidates(remaining, lambda system: system in group_candidates)


def _merge_equivalent_systems(image: AnnotatedImage, candidates: Candidates) -> Candidates:
    """Return only the first of `candidates` if all of them give nearly the same boxes."""
    if len(candidates) == 1:
        return candidates
    first_boxes, *alternatives = map(image.convert_boxes, candidates)
    with np.errstate(divide="ignore", invalid="ignore"):  # A box may have no area.
        is_different = any(
            compute_ious(box[None], other_box[None])[0, 0] < _EQUIVALENT_IOU
            for other_boxes in alternatives
            for box, other_box in zip(first_boxes, other_boxes)
        )
    return candidates if is_different else candidates[:1]
