"""Opening of datasets by name: validated, repaired, and divided into training and test splits."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.discovery.selection import Entry, Selection
from caffe_lite.datasets.issues import Issue, IssueType, summarize_issues
from caffe_lite.datasets.sources import (
    CocoSource,
    DatasetPart,
    DatasetSource,
    SplitChoice,
    find_sources,
)
from caffe_lite.datasets.splits import find_duplicates
from caffe_lite.datasets.validation import validate_selection
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.structures.class_matching import (
    build_class_list,
    find_case_variants,
    normalize_class_name,
)

log = logging.getLogger("caffe_lite")

Purpose = Literal["train", "test", "all"]

_MAX_LOGGED_PER_TYPE = 5
_OMISSION_TYPES = (
    IssueType.BAD_ANNOTATION,
    IssueType.BAD_IMAGE,
    IssueType.MISSING_IMAGE,
    IssueType.AMBIGUOUS_IMAGE,
    IssueType.SIDEWAYS,
    IssueType.CONFLICTING,
)


@dataclass
class Splits:
    """The training, validation and test sets of one dataset, which have the same classes."""

    train: Dataset
    val: Dataset | None
    test: Dataset

    @property
    def datasets_by_role(self) -> dict[str, Dataset]:
        """The sets that exist, under the keys "train", "val" and "test"."""
        datasets = {"train": self.train, "val": self.val, "test": self.test}
        return {role: dataset for role, dataset in datasets.items() if dataset}


def open_imdb(imdb: str, data_dir: PathLike, purpose: Purpose = "train") -> Dataset:
    """Open a dataset, and log a summary of what was repaired or excluded.

    Args:
        imdb: DIRECTORY, DIRECTORY:SPLIT, a COCO file, or a name such as voc_2007_trainval or
            coco_2014_train. A + joins several.
        data_dir: The directory under which the voc_ and coco_ names are resolved.
        purpose: Selects the split of a DIRECTORY that has splits.

    Raises:
        CaffeError: If the name is unknown, or no image is usable.
    """
    dataset = load_parts(_select_parts(find_sources(imdb, data_dir), purpose))
    _report_issues(dataset)
    return dataset


def open_directory_split(directory: Path, split: str) -> Dataset:
    """Open DIRECTORY:SPLIT, as `open_imdb` does."""
    return open_imdb(f"{directory}:{split}", "")


def open_train_and_val(imdb: str, val: str, data_dir: PathLike) -> tuple[Dataset, Dataset]:
    """Return the training set `imdb` without the images of the validation set, and that set."""
    val_parts = [source.select_held_out("val", "test") for source in find_sources(val, data_dir)]
    train_parts = _select_parts(find_sources(imdb, data_dir), "train")
    datasets = load_parts(_exclude_held_out(train_parts, val_parts)), load_parts(val_parts)
    _report_issues(*datasets)
    return datasets


def open_splits(data: str, val: str | None, data_dir: PathLike) -> Splits:
    """Open the splits that `data` defines, or else hold out 20% of it as the test set.

    `val` names a separate validation set, which is the test set if `data` has none.
    """
    sources = find_sources(data, data_dir)
    splits = load_splits(sources, find_sources(val, data_dir) if val else [])
    _report_issues(*splits.datasets_by_role.values())
    return splits


def load_splits(sources: list[DatasetSource], val_sources: list[DatasetSource]) -> Splits:
    """Do the work of `open_splits` for scanned sources, without logging the issues."""
    choices = [source.choose_splits() for source in sources]
    user_val_parts = [source.select_held_out("val", "test") for source in val_sources]
    for part in [choice.train for choice in choices] + user_val_parts:
        _check_labeled(part)
    if not user_val_parts and not any(choice.val or choice.test for choice in choices):
        holdouts = [source.split_holdout(choice.train) for source, choice in zip(sources, choices)]
        choices = [SplitChoice(train, None, test) for train, test in holdouts]

    # A user who names both a split and a validation set has specified all images to use.
    test_parts = [
        choice.test
        for source, choice in zip(sources, choices)
        if choice.test and not (user_val_parts and source.split)
    ]
    val_parts = user_val_parts or [choice.val for choice in choices if choice.val]
    if not test_parts:
        test_parts = val_parts
        val_parts = []
    train_parts = _exclude_held_out([choice.train for choice in choices], val_parts + test_parts)
    test_duplicates = _find_duplicate_entries(val_parts, test_parts)
    val_parts = [_remove_entries(part, test_duplicates) for part in val_parts]
    val_parts = [part for part in val_parts if part.selection.is_labeled]

    classes = _merge_classes(train_parts + val_parts + test_parts)
    return Splits(
        train=load_parts(train_parts, classes),
        val=load_parts(val_parts, classes) if val_parts else None,
        test=load_parts(test_parts, classes),
    )


def load_parts(parts: list[DatasetPart], classes: list[str] | None = None) -> Dataset:
    """Validate and join `parts` without logging the issues. `classes` defaults to their union."""
    examples = []
    issues = []
    omissions = []
    for part_index, part in enumerate(parts):
        part_examples, part_issues = validate_selection(part.selection, part.source.layout)
        for example in part_examples:
            example.part_index = part_index
        examples += part_examples
        issues += part_issues
        omissions += _list_omissions(part, part_issues)
    metrics = {part.source.metric for part in parts}
    return Dataset(
        name="+".join(part.name for part in parts),
        split="+".join(part.split or part.source.default_split_name for part in parts),
        examples=examples,
        classes=classes or _merge_classes(parts),
        metric=metrics.pop() if len(metrics) == 1 else "area",
        submission_directory=parts[0].source.submission_directory if len(parts) == 1 else None,
        imdb="+".join(part.imdb for part in parts),
        issues=list(dict.fromkeys(issues)),
        part_names=[part.name for part in parts],
        omissions=omissions,
    )


def _select_parts(sources: list[DatasetSource], purpose: Purpose) -> list[DatasetPart]:
    return [part for source in sources for part in _select_source_parts(source, purpose)]


def _select_source_parts(source: DatasetSource, purpose: Purpose) -> list[DatasetPart]:
    if purpose == "all":
        # In one part with labeled images, those of an unlabeled test split would be excluded.
        parts = [] if source.split else [source.select_part(name) for name in source.layout.splits]
        is_labeled = all(part.selection.is_labeled for part in parts)
        return [source.select_part(source.split)] if is_labeled else parts
    if source.requests_automatic_train_split or (purpose == "train" and not source.split):
        choice = source.choose_splits()
        held_out_parts = [part for part in (choice.val, choice.test) if part]
        if not held_out_parts:
            source.log_holdout_hint("all images are trained on")
        return _exclude_held_out([choice.train], held_out_parts)
    part = source.select_held_out("test", "val")
    if not part.split:
        source.log_holdout_hint("all images are opened for scoring")
    return [part]


def _check_labeled(part: DatasetPart) -> None:
    if not part.selection.is_labeled:
        _report_issues(load_parts([part]))  # The annotations may exist, but be unreadable.
        raise CaffeError(
            f"{part.imdb}: no image has an annotation. The supported formats are Pascal VOC XML, "
            "COCO JSON and the exports of CVAT and Label Studio"
        )


def _find_duplicate_entries(
    parts: list[DatasetPart], references: list[DatasetPart]
) -> dict[Entry, Path]:
    selections = [part.selection for part in parts]
    return find_duplicates(selections, [part.selection for part in references])


def _exclude_held_out(
    train_parts: list[DatasetPart], held_out_parts: list[DatasetPart]
) -> list[DatasetPart]:
    """Remove the held-out images from training, unless no image with objects would remain.

    The held-out parts keep them, so that a test set stays comparable with published scores.
    """
    duplicates = _find_duplicate_entries(train_parts, held_out_parts)
    entries = (entry for part in train_parts for entry in part.selection.entries)
    is_all_held_out = all(entry in duplicates for entry in entries if entry.object_names)
    issue_type = IssueType.ALL_HELD_OUT if is_all_held_out else IssueType.ALSO_HELD_OUT
    issues = []
    for entry, original in duplicates.items():
        detail = "" if original == entry.image_path else f": the same as {original}"
        issues.append(Issue(entry.image_path, issue_type, detail))

    reduced_parts = []
    for part in train_parts:
        part = _remove_entries(part, () if is_all_held_out else duplicates, issues)
        if duplicates and not part.source.split and len(part.source.layout.splits) > 1:
            part = part._replace(split=None)  # The split's name would reopen all of its images.
        reduced_parts.append(part)
    return reduced_parts


def _remove_entries(
    part: DatasetPart, excluded: Collection[Entry], issues: Sequence[Issue] = ()
) -> DatasetPart:
    entries = [entry for entry in part.selection.entries if entry not in excluded]
    return part._replace(selection=Selection(entries, [*part.selection.issues, *issues]))


def _merge_classes(parts: list[DatasetPart]) -> list[str]:
    """Return COCO's classes in the order of py-faster-rcnn's weights, then the others by name."""
    sources = [part.source for part in parts]
    coco_keys = dict.fromkeys(
        normalize_class_name(name)
        for source in sources
        if isinstance(source, CocoSource)
        for name in source.classes
    )
    ranks = {key: rank for rank, key in enumerate(coco_keys)}
    variants = set().union(*(find_case_variants(source.classes) for source in sources))
    classes = build_class_list((name for source in sources for name in source.classes), variants)
    return sorted(classes, key=lambda name: ranks.get(normalize_class_name(name), len(ranks)))


def _list_omissions(part: DatasetPart, issues: list[Issue]) -> list[Issue]:
    """Return the `issues` that exclude a labeled or listed image from `part`."""
    if part.is_automatic_split:
        return []
    layout = part.source.layout
    common_issues = set(layout.common_issues)
    part_issues = [issue for issue in issues if issue not in common_issues]
    omissions = [issue for issue in part_issues if issue.type in _OMISSION_TYPES]
    if unlabeled := [issue for issue in part_issues if issue.type is IssueType.UNLABELED]:
        omissions += unlabeled if layout.image_lists else layout.find_unreadable_files(part.split)
    return omissions


def _report_issues(*datasets: Dataset) -> None:
    """Log one summary of the issues, or raise CaffeError if a dataset has no usable image."""
    for dataset in datasets:
        if not dataset.examples:
            summary = summarize_issues(dataset.issues, _MAX_LOGGED_PER_TYPE)
            reasons = summary or "  the split lists no images"
            raise CaffeError(f"{dataset.imdb}: no image can be used:\n{reasons}")
    if issues := [issue for dataset in datasets for issue in dataset.issues]:
        log.warning("the data has problems:\n%s", summarize_issues(issues, _MAX_LOGGED_PER_TYPE))
