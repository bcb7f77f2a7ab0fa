"""Collection of a dataset's classes from its labels, with checks for inconsistent spellings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path

import numpy as np

from caffe_lite.datasets.annotation import Annotation, AnnotationFormat
from caffe_lite.datasets.discovery.annotation_files import DatasetContext
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.datasets.label_options import find_label_options
from caffe_lite.structures.class_matching import (
    build_class_list,
    find_case_variants,
    normalize_class_name,
)

_MIN_TYPO_SIMILARITY = 0.75
_MIN_FREQUENCY_RATIO = 5
"""A name counts as a typo only for a name that is at least this many times as common."""


def collect_classes(
    annotations: Sequence[Annotation], context: DatasetContext
) -> tuple[list[str], list[Issue]]:
    """Return the classes in alphabetical order, and an issue for each spelling that was merged."""
    declared_by_file = {annotation.file: annotation.declared_classes for annotation in annotations}
    names = [name for annotation in annotations for name in _get_names(annotation)]
    names += [name for declared in declared_by_file.values() for name in declared]
    variants = find_case_variants(set(names))
    if not variants:
        return build_class_list(names), []

    formats_by_name: dict[str, dict[Path, AnnotationFormat]] = defaultdict(dict)
    for annotation in annotations:
        declared = declared_by_file.pop(annotation.file, ())  # Each file's are counted once.
        for name in variants.intersection([*_get_names(annotation), *declared]):
            formats_by_name[name].setdefault(annotation.file, annotation.format)
    distinct_variants = _find_distinct_variants(formats_by_name, context.class_lists.values())
    classes = build_class_list(names, distinct_variants)
    spellings = {normalize_class_name(name): name for name in classes}
    issues = []
    for name in sorted(variants.difference(classes)):
        first_file = next(iter(formats_by_name[name]))
        detail = f": '{name}' is read as '{spellings[normalize_class_name(name)]}'"
        issues.append(Issue(first_file, IssueType.MERGED_CASE, detail))
    return classes, issues


def _find_distinct_variants(
    formats_by_name: dict[str, dict[Path, AnnotationFormat]], class_lists: Iterable[list[str]]
) -> set[str]:
    """Return the spellings that are distinct classes, given the files that use each spelling.

    Spellings are distinct if they come from one fixed set of labels. Labels that are typed for
    each box, as in labelImg, vary in case by accident, unless they are single letters.
    """
    find_options = cache(find_label_options)
    distinct_names = set()
    merged_names = set()
    label_sets: dict[Path | AnnotationFormat, set[str]] = defaultdict(set)
    for name, formats_by_file in formats_by_name.items():
        for file, annotation_format in formats_by_file.items():
            class_case = find_options(file.parent).class_case
            if class_case == "merged":
                merged_names.add(name)
            elif class_case == "distinct" or len(name) == 1:
                distinct_names.add(name)
            elif not annotation_format.is_per_image:
                label_sets[file].add(name)
            elif annotation_format.has_fixed_labels:
                label_sets[annotation_format].add(name)
    for label_set in [*label_sets.values(), *class_lists]:
        distinct_names |= find_case_variants(label_set)
    return distinct_names - merged_names


def find_typos(annotations: Sequence[Annotation]) -> list[Issue]:
    """Return an issue for each annotation's use of a rare name that resembles a common one."""
    counts = Counter(
        normalize_class_name(name) for annotation in annotations for name in _get_names(annotation)
    )
    # Names with different digits, such as class_1 and class_2, differ on purpose.
    names_by_digits = defaultdict(list)
    for name in counts:
        names_by_digits["".join(filter(str.isdigit, name))].append(name)
    explanations = {
        typo: f"resembles '{correction}' (label counts: {counts[typo]} and {counts[correction]})"
        for names in names_by_digits.values()
        for typo, correction in _find_similar_pairs(names, counts)
    }
    if not explanations:
        return []
    issues = []
    for annotation in annotations:
        for name in dict.fromkeys(_get_names(annotation)):
            if explanation := explanations.get(normalize_class_name(name)):
                issues.append(annotation.make_issue(IssueType.TYPO, f"'{name}' {explanation}"))
    return issues


def _find_similar_pairs(names: list[str], counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yield each rare name with a common name that is similar to it or is an anagram of it."""
    frequencies = np.array([counts[name] for name in names])
    lengths = np.array([len(name) for name in names])
    histograms = np.array(
        [np.bincount([ord(letter) % 32 for letter in name], minlength=32) for name in names]
    )
    for index, name in enumerate(names):
        rows = np.flatnonzero(frequencies >= _MIN_FREQUENCY_RATIO * frequencies[index])
        # This vectorizes difflib's quick_ratio: similar names share most of their letters.
        shared_counts = np.minimum(histograms[rows], histograms[index]).sum(axis=1)
        is_candidate = 2 * shared_counts >= _MIN_TYPO_SIMILARITY * (lengths[rows] + len(name))
        candidates = [names[row] for row in rows[is_candidate]]
        corrections = get_close_matches(name, candidates, n=1, cutoff=_MIN_TYPO_SIMILARITY)
        corrections += [other for other in candidates if sorted(other) == sorted(name)]
        if corrections:
            yield name, corrections[0]


def _get_names(annotation: Annotation) -> list[str]:
    return annotation.objects.names if annotation.objects else []
