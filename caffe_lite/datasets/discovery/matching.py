"""Matching of annotations to images. An annotation whose image is ambiguous gets none."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffe_lite.datasets.annotation import Annotation
from caffe_lite.datasets.discovery.image_index import ImageIndex
from caffe_lite.datasets.discovery.scan import PathKey, make_path_key
from caffe_lite.datasets.discovery.split_names import extract_name_tokens, parse_split_name
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.structures.class_matching import normalize_class_name

_UPLOAD_PATH = re.compile(r"(.*upload/(?:\d+/)?)[0-9a-f]{8}-(.+)")
"""Label Studio prefixes an uploaded file's name with a hash, in every format that it exports."""
_SAME_BOX_TOLERANCE = 2
"""The distance in pixels by which exports of one box differ, through rounding and origin."""
_CONFLICTING_NAMES = 2
"""The result of `_measure_name_mismatch` for names such as ann/cats and img/dogs."""

_GroupKey = tuple[str, ...]
"""The directory and file names that annotations share if their images should be together."""


class Match(NamedTuple):
    """An annotation and the image that is nearest to it."""

    annotation: Annotation
    image_path: Path
    split: str | None
    group: _GroupKey
    distance: int
    """The distance that `ImageIndex` defines."""


@dataclass
class MatchResult:
    """The outcome of matching all annotations of a dataset."""

    matches: list[Match] = field(default_factory=list)
    issues: list[tuple[str | None, Issue]] = field(default_factory=list)
    """The (split, issue) of each annotation that was excluded."""
    ambiguous_images: set[Path] = field(default_factory=set)
    """The images that may belong to an excluded annotation."""

    def add_ambiguity(
        self, annotation: Annotation, split: str | None, candidates: list[Path]
    ) -> None:
        """Record that `annotation` is excluded, although it may belong to one of `candidates`."""
        detail = f"the image may be {' or '.join(map(str, candidates[:3]))}"
        self.issues.append((split, annotation.make_issue(IssueType.AMBIGUOUS_IMAGE, detail)))
        self.ambiguous_images.update(candidates)


def match_annotations(
    annotations: list[Annotation],
    file_keys: dict[Path, PathKey],
    images: ImageIndex,
    directory_splits: dict[PathKey, str | None],
) -> MatchResult:
    """Give each image at most one annotation in each split, by the rules in docs/datasets.md."""
    result = MatchResult()
    candidates = []
    for annotation in annotations:
        directory = file_keys[annotation.file][:-1]
        if match := _find_image(annotation, directory, images, directory_splits, result):
            candidates.append(match)
    accidental_pairs = _find_accidental_pairs(candidates, images)
    guess_counts = Counter(
        match.image_path for match in candidates if match.annotation.is_image_guessed
    )

    accepted: dict[tuple[Path, str | None], Match] = {}
    for match in sorted(candidates, key=_get_precedence):
        annotation, image_path, split, group, _ = match
        is_accidental = (group, images.get_directory(image_path)) in accidental_pairs
        if is_accidental or (annotation.is_image_guessed and guess_counts[image_path] > 1):
            result.add_ambiguity(annotation, split, [image_path])
        elif (image_path, split) in accepted:
            _reject_second_match(accepted[image_path, split], match, result)
        else:
            if annotation.is_image_guessed and annotation.format.is_per_image:
                issue = annotation.make_issue(IssueType.MATCHED_BY_FILENAME, str(image_path))
                annotation.issues.append(issue)
            accepted[image_path, split] = match
    result.matches = list(accepted.values())
    return result


def _get_precedence(match: Match) -> tuple[bool, int, bool]:
    return match.annotation.is_image_guessed, match.distance, not match.split


def _find_image(
    annotation: Annotation,
    directory: PathKey,
    images: ImageIndex,
    directory_splits: dict[PathKey, str | None],
    result: MatchResult,
) -> Match | None:
    """Return the single nearest image, or add an issue to `result` if there is none or a tie."""
    image_name = annotation.image_name
    if annotation.format.is_per_image:
        # The name inside the file is often stale, so the name of the file comes first.
        names = [annotation.file.stem, image_name]
        titles = []
        group = directory
    else:
        names = [image_name, _UPLOAD_PATH.sub(r"\1\2", image_name)]
        titles = [annotation.file.stem, annotation.subset]
        group = (*directory, *titles, *make_path_key(image_name)[:-1])
    split = (
        parse_split_name(annotation.subset, strict=False)
        or directory_splits[directory]
        or parse_split_name("/".join(titles), strict=False)
    )

    def is_in_split(image_path: Path) -> bool:
        return directory_splits[images.get_directory(image_path)] in (split, None)

    file_name = re.split(r"[/\\]", image_name)[-1] or annotation.file.stem
    hints = extract_name_tokens(*titles)
    for name in names:
        key = directory + make_path_key(name)
        distance, paths = images.find_nearest(key, file_name, hints, is_in_split if split else None)
        if len(paths) == 1:
            annotation.is_image_guessed = name != names[0]
            split = split or directory_splits[images.get_directory(paths[0])]
            return Match(annotation, paths[0], split, group, distance)
        if paths:
            result.add_ambiguity(annotation, split, paths)
            return None
    result.issues.append((split, annotation.make_issue(IssueType.MISSING_IMAGE)))
    return None


def _reject_second_match(first: Match, second: Match, result: MatchResult) -> None:
    """Exclude `second`, and also `first` if they conflict."""
    annotation = first.annotation
    if _are_in_conflict(first, second):
        annotation.objects = None
        detail = f"the other is in {second.annotation.file}"
        annotation.issues = [annotation.make_issue(IssueType.CONFLICTING, detail)]
    elif annotation.objects:
        detail = f"{annotation.file} is used"
        issue = second.annotation.make_issue(IssueType.SECOND_ANNOTATION, detail)
        result.issues.append((second.split, issue))


def _are_in_conflict(first: Match, second: Match) -> bool:
    """Return whether two annotations match an image equally well, but have different objects."""
    if first.distance != second.distance or second.annotation.is_image_guessed:
        return False
    first_objects = first.annotation.objects
    second_objects = second.annotation.objects
    if not (first_objects and second_objects):
        return False
    if len(first_objects.names) != len(second_objects.names):
        return True
    second_classes = np.array(list(map(normalize_class_name, second_objects.names)))
    for name, box in zip(first_objects.names, first_objects.boxes):
        same_class_boxes = second_objects.boxes[second_classes == normalize_class_name(name)]
        distances = np.abs(same_class_boxes - box).max(axis=1)
        if not (distances <= _SAME_BOX_TOLERANCE).any():
            return True
    return False


def _find_accidental_pairs(
    matches: list[Match], images: ImageIndex
) -> set[tuple[_GroupKey, PathKey]]:
    """Return the (group, image directory) pairs that match only because an image is missing."""
    matched_stems: dict[_GroupKey, dict[PathKey, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in matches:
        key = images.keys[match.image_path]
        matched_stems[match.group][key[:-1]].add(key[-1])
    mismatches = {
        (group, directory): _measure_name_mismatch(group, images.directory_tokens[directory])
        for group, stems_by_directory in matched_stems.items()
        for directory in stems_by_directory
    }
    claimed_directories = {
        directory
        for (_, directory), mismatch in mismatches.items()
        if mismatch < _CONFLICTING_NAMES
    }

    pairs = set()
    for group, stems_by_directory in matched_stems.items():
        min_mismatch = min(mismatches[group, directory] for directory in stems_by_directory)
        group_stems = set().union(*stems_by_directory.values())
        for directory, stems in stems_by_directory.items():
            mismatch = mismatches[group, directory]
            # These stems exist in this directory, but the group matched them in another one.
            bypassed_stems = (group_stems & images.directory_stems[directory]) - stems
            is_claimed = mismatch == _CONFLICTING_NAMES and directory in claimed_directories
            if mismatch > min_mismatch or bypassed_stems or is_claimed:
                pairs.add((group, directory))
    return pairs


def _measure_name_mismatch(group: _GroupKey, directory_tokens: set[str]) -> int:
    """Return 0 if the tokens are equal, 1 if one name has additional tokens, and 2 if both do."""
    group_tokens = set(extract_name_tokens(*group))
    return bool(group_tokens - directory_tokens) + bool(directory_tokens - group_tokens)
