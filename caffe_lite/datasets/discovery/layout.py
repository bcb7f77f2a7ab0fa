"""The layout of a dataset on disk: its images with their annotations, grouped by split."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from caffe_lite.datasets.annotation import Annotation
from caffe_lite.datasets.dataset import Objects
from caffe_lite.datasets.discovery.annotation_files import DatasetContext, read_annotation_files
from caffe_lite.datasets.discovery.classes import collect_classes, find_typos
from caffe_lite.datasets.discovery.image_index import ImageIndex
from caffe_lite.datasets.discovery.image_lists import (
    exclude_per_class_lists,
    find_image_lists,
    read_image_list,
)
from caffe_lite.datasets.discovery.matching import MatchResult, match_annotations
from caffe_lite.datasets.discovery.scan import (
    PathKey,
    find_unreadable_images,
    make_path_key,
    scan_directory,
)
from caffe_lite.datasets.discovery.selection import Entry, Selection
from caffe_lite.datasets.discovery.split_names import (
    assign_directory_splits,
    find_contrasting_splits,
    parse_split_name,
)
from caffe_lite.datasets.discovery.unread_labels import (
    find_unread_labels,
    reject_unsupported_format,
)
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.datasets.readers.registry import find_readers
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.imaging.formats import IMAGE_SUFFIXES, has_image_suffix


class DatasetLayout:
    """The result of scanning a dataset and reading its annotations. No image is decoded.

    Args:
        path: A directory, or one annotation file.
        image_directory: The images of that file. By default, they are searched for near it.

    Attributes:
        root: The directory that was scanned.
        classes: The class names in all annotations, in alphabetical order.
        image_lists: VOC's list files by name. If there are any, they define the splits.
        common_issues: The issues that belong to no single split, and so to every selection.

    Raises:
        CaffeError: If there are no images, or the only labels are malformed or unsupported.
    """

    def __init__(self, path: Path, image_directory: Path | None = None) -> None:
        self.root, self._file_keys = _scan_files(path, image_directory)
        unreadable_images = find_unreadable_images(self._file_keys)
        self._images = _index_images(self.root, self._file_keys, unreadable_images)
        self.image_lists = find_image_lists(self._file_keys)

        context = DatasetContext(self._file_keys, self._images)
        annotations, self._file_failures = read_annotation_files(context)
        if not annotations:
            if self._file_failures:
                raise CaffeError(str(self._file_failures[0]))
            reject_unsupported_format(self._file_keys, self._images)
        self._format_names = sorted({annotation.format.name for annotation in annotations})
        self.classes, case_issues = collect_classes(annotations, context)
        typos = find_typos(annotations)
        self.common_issues = self._file_failures + unreadable_images + typos + case_issues

        self._directory_splits = assign_directory_splits(self._file_keys.values(), self.classes)
        self._entries_by_image: dict[Path, Entry] = {}
        self._named_splits: dict[str | None, Selection] = defaultdict(Selection)
        """The splits that directory and file names define. None holds the remaining images."""
        self._listed_splits: dict[str, list[Selection]] = {}
        self._unlisted_entries: list[Entry] = []
        """The training split of a dataset that has lists only for held-out splits."""
        result = match_annotations(
            annotations, self._file_keys, self._images, self._directory_splits
        )
        self._add_matches(result)
        if path.is_dir():
            self._add_unannotated_images(result.ambiguous_images)
            self._report_unread_labels(annotations)
        self._finalize_named_splits(has_splits=path.is_dir())
        if self.image_lists and all(
            parse_split_name(name) in ("val", "test") for name in self.splits
        ):
            self._unlisted_entries = self.find_annotated_outside(self.select_split(None))

    @property
    def splits(self) -> list[str]:
        """The names of the splits, in alphabetical order."""
        if not self.image_lists:
            return sorted(name for name in self._named_splits if name)
        names = exclude_per_class_lists(self.image_lists)
        if self._unlisted_entries:
            names.append("train")
        return sorted(names)

    def format_summary(self) -> str:
        """Return one line that names the annotation formats and the splits."""
        parts = [" and ".join(self._format_names) or "no annotations"]
        if self.splits:
            origin = "ImageSets/Main" if self.image_lists else "the names of directories and files"
            parts.append(f"splits {format_list(self.splits)}, from {origin}")
        else:
            parts.append("no splits")
        if self._unlisted_entries:
            parts.append("train is the labeled images in no list")
        if unused_entries := self.find_annotated_outside(self.select_split(None)):
            parts.append(f"labeled images in no split: {len(unused_entries)}")
        return "; ".join(parts)

    def find_split(self, requested: str) -> str | None:
        """Return the split with the `requested` name or meaning: 'val' finds Validation.txt."""
        if requested in self.image_lists:
            return requested
        meaning = parse_split_name(requested) or requested.casefold()
        for name in self.splits:
            if (parse_split_name(name) or name.casefold()) == meaning:
                return name
        contrasting_splits = find_contrasting_splits(self.splits)
        names = [name for name, split in contrasting_splits.items() if split == meaning]
        return names[0] if len(names) == 1 else None

    def select_split(self, split: str | None) -> Selection:
        """Return the entries of one of `splits`, or for None those of all splits."""
        if split is None and self.splits:
            parts = [self.select_split(name) for name in self.splits]
        elif split is not None and split in self.image_lists:
            parts = self._read_listed_split(split)
        elif self.image_lists:
            parts = [Selection(self._unlisted_entries)]
        else:
            parts = [self._named_splits[split]]
        entries = {entry.image_path: entry for part in parts for entry in part.entries}
        issues = [issue for part in parts for issue in part.issues]
        return Selection(list(entries.values()), issues + self.common_issues)

    def find_annotated_outside(self, *selections: Selection) -> list[Entry]:
        """Return the entries that have an annotation and are in none of `selections`."""
        selected_paths = set().union(*(selection.image_paths for selection in selections))
        other_paths = (path for path in self._images.keys if path not in selected_paths)
        entries = map(self._entries_by_image.get, other_paths)
        return [entry for entry in entries if entry and entry.annotation]

    def find_unreadable_files(self, split: str | None) -> list[Issue]:
        """Return the failures of annotation files that may cover `split`, or for None any split."""
        entries = self._entries_by_image.values()
        if not self._file_failures or all(entry.annotation for entry in entries):
            return []  # If every image is annotated, such a file has another purpose.
        if split is None:
            return list(self._file_failures)
        meaning = parse_split_name(split, strict=False) or split
        return [issue for issue in self._file_failures if self._get_split(issue.file) == meaning]

    def _get_split(self, annotation_path: Path) -> str | None:
        directory_split = self._directory_splits[self._file_keys[annotation_path][:-1]]
        return directory_split or parse_split_name(annotation_path.stem, strict=False)

    def _read_listed_split(self, split: str) -> list[Selection]:
        if split not in self._listed_splits:
            self._listed_splits[split] = [
                read_image_list(path, self._file_keys[path], self._images, self._entries_by_image)
                for path in self.image_lists[split]
            ]
        return self._listed_splits[split]

    def _add_matches(self, result: MatchResult) -> None:
        for match in result.matches:
            if match.split or match.image_path not in self._entries_by_image:
                self._add_entry(match.image_path, match.annotation, match.split)
        for split, issue in result.issues:
            if not self.image_lists:
                self._named_splits[split].issues.append(issue)
            elif issue.type is not IssueType.MISSING_IMAGE:  # The line of the list reports that.
                self.common_issues.append(issue)

    def _add_unannotated_images(self, ambiguous_images: set[Path]) -> None:
        """Add the remaining images, as negatives if their directory's format omits such files."""
        formats_by_directory = {
            image_path.parent: entry.annotation.format
            for image_path, entry in self._entries_by_image.items()
            if entry.annotation and entry.annotation.format.omits_empty_images
        }
        for image_path, key in self._images.keys.items():
            if image_path in self._entries_by_image:
                continue
            annotation = None
            if image_path.parent in formats_by_directory and image_path not in ambiguous_images:
                annotation = Annotation(image_path, formats_by_directory[image_path.parent])
                annotation.objects = Objects([], np.empty((0, 4)), np.empty(0, bool))
            self._add_entry(image_path, annotation, self._directory_splits[key[:-1]])

    def _add_entry(
        self, image_path: Path, annotation: Annotation | None, split: str | None
    ) -> None:
        is_stem_unique = self._images.stem_counts[self._images.keys[image_path][-1]] == 1
        image_id = (
            image_path.stem if is_stem_unique else image_path.relative_to(self.root).as_posix()
        )
        entry = Entry(image_id, image_path, annotation)
        self._entries_by_image.setdefault(image_path, entry)
        self._named_splits[split].entries.append(entry)

    def _report_unread_labels(self, annotations: list[Annotation]) -> None:
        unlabeled_stems = {
            self._images.keys[image_path][-1]
            for image_path, entry in self._entries_by_image.items()
            if not entry.annotation
        }
        if not unlabeled_stems:
            return
        known_files = {annotation.file for annotation in annotations}
        known_files |= {issue.file for issue in self.common_issues}
        unread_keys = {
            path: key for path, key in self._file_keys.items() if path not in known_files
        }
        self.common_issues += find_unread_labels(
            unread_keys, unlabeled_stems, has_labels=bool(annotations)
        )

    def _finalize_named_splits(self, *, has_splits: bool) -> None:
        """Dissolve the empty splits, assign the images that are in no split, and sort each."""
        splits = self._named_splits
        for name in list(splits):
            if name and not (has_splits and splits[name].entries):
                splits[None].extend(splits.pop(name))
        if not self.image_lists and self.splits and None in splits:
            unassigned = splits.pop(None)
            if unassigned.is_labeled and ("train" not in splits or len(splits) == 1):
                splits["train"].extend(unassigned)
            else:
                self.common_issues += unassigned.issues
                self.common_issues += [
                    Issue(entry.image_path, IssueType.NO_SPLIT)
                    for entry in unassigned.entries
                    if entry.annotation
                ]
        for selection in splits.values():
            selection.entries.sort(
                key=lambda entry: (self._images.keys[entry.image_path], entry.image_path.name)
            )


def _scan_files(path: Path, image_directory: Path | None) -> tuple[Path, dict[Path, PathKey]]:
    """Return the dataset's root directory, and its files with their keys."""
    if image_directory:
        return image_directory, _scan_images(image_directory) | {path: make_path_key(path.name)}
    if path.is_dir():
        return path, dict(scan_directory(path))
    if not find_readers(path):
        raise CaffeError(f"{path}: give a directory or a COCO .json file; unpack an archive first")
    # The images are in the file's directory, or in a sibling of that directory.
    root = path.parent
    image_keys = _scan_images(root)
    if not image_keys:
        root = Path(os.path.normpath(root / ".."))
        image_keys = _scan_images(root)
    return root, image_keys | {path: make_path_key(os.path.relpath(path, root))}


def _scan_images(directory: Path) -> dict[Path, PathKey]:
    return {path: key for path, key in scan_directory(directory) if has_image_suffix(path)}


def _index_images(
    root: Path, file_keys: dict[Path, PathKey], unreadable_images: list[Issue]
) -> ImageIndex:
    image_keys = {path: key for path, key in file_keys.items() if has_image_suffix(path)}
    if not image_keys:
        cause = f". {unreadable_images[0]}" if unreadable_images else ""
        raise CaffeError(f"{root}: there are no images ({', '.join(IMAGE_SUFFIXES)}){cause}")
    return ImageIndex(image_keys)
