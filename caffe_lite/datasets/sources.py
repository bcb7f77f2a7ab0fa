"""Resolution of a dataset name to data on disk, and selection of that data's splits."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from caffe_lite.datasets.dataset import Metric
from caffe_lite.datasets.discovery.coco_names import CocoName, apply_py_faster_rcnn_order
from caffe_lite.datasets.discovery.layout import DatasetLayout
from caffe_lite.datasets.discovery.selection import Selection
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.datasets.splits import HOLDOUT_SUFFIX, TRAINING_SUFFIX, split_holdout
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.structures.class_matching import find_missing_classes
from caffe_lite.structures.class_names import VOC_CLASSES

log = logging.getLogger("caffe_lite")

_VOC_NAME = re.compile(r"voc_(\d{4})_([^:/\\+]+)")
_PATH_AND_SPLIT = re.compile(r"(.+):([^:/\\]+)")
_HOLDOUT_SUFFIXES = (TRAINING_SUFFIX, HOLDOUT_SUFFIX)
_HOLDOUT_NAMES = ("train", "test")
"""The names of the two sides of the holdout split, in data that leaves these names free."""


class DatasetPart(NamedTuple):
    """A split of a source, before its images are validated."""

    source: "DatasetSource"
    split: str | None
    """None if the source's name alone selects this part."""
    selection: Selection

    @property
    def name(self) -> str:
        """The name for logs and output paths, such as cats_test."""
        return f"{self.source.title}_{self.split}" if self.split else self.source.title

    @property
    def imdb(self) -> str:
        """The name with which `open_imdb` opens this part."""
        if self.source.voc_year:
            return self.name
        return f"{self.source.imdb}:{self.split}" if self.split else self.source.imdb

    @property
    def is_automatic_split(self) -> bool:
        """Whether this is a side of the holdout split, and not a split that the data defines."""
        layout = self.source.layout
        if not self.split or self.split in layout.image_lists:
            return False
        return self.split.endswith(_HOLDOUT_SUFFIXES) or not layout.find_split(self.split)


class SplitChoice(NamedTuple):
    """The part of a source that serves each purpose."""

    train: DatasetPart
    val: DatasetPart | None
    test: DatasetPart | None


@dataclass
class DatasetSource:
    """The directory or annotation file that one dataset name refers to."""

    path: Path
    layout: DatasetLayout
    split: str | None = None
    """The split that the name requests."""
    voc_year: str | None = None
    """The year in a name such as voc_2007_test."""
    default_split_name: str = "all"
    """The split's name in result files, if no split is selected."""

    @property
    def imdb(self) -> str:
        """The name with which `open_imdb` opens this source, without a split."""
        return str(self.path)

    @property
    def title(self) -> str:
        """The name for logs and output paths, without a split."""
        if self.voc_year:
            return f"voc_{self.voc_year}"
        path = Path(os.path.abspath(self.path))
        return path.name if path.is_dir() else path.stem

    @property
    def classes(self) -> list[str]:
        """The class names. A VOC dataset has all 20, unless it also has others."""
        is_voc = self.voc_year and not find_missing_classes(VOC_CLASSES, self.layout.classes)
        return list(VOC_CLASSES) if is_voc else self.layout.classes

    @property
    def metric(self) -> Metric:
        """The default definition of average precision."""
        return "voc07" if re.fullmatch(r"(VOC|voc_)200\d", self.title) else "area"

    @property
    def submission_directory(self) -> Path | None:
        """The directory in which the VOC devkit expects result files."""
        if not self.voc_year:
            return None
        return self.path.parent / "results" / f"VOC{self.voc_year}" / "Main"

    @property
    def requests_automatic_train_split(self) -> bool:
        """Whether the name ends in :train, and that means the training side of a holdout split."""
        return self.split == "train" and self._is_undivided()

    def select_part(self, split: str | None) -> DatasetPart:
        """Return a split of the data or a side of a holdout split, or all of the data for None.

        Raises:
            CaffeError: If there is no such split, or none of its annotations is readable.
        """
        if split is None:
            return DatasetPart(self, None, self.layout.select_split(None))
        layout_split = self.layout.find_split(split)
        if not layout_split:
            self._check_annotations(split, Selection())
        if split in _HOLDOUT_NAMES and self._is_undivided():
            train, test = self.split_holdout(self.select_part(None))
            if split == "train":
                return train
            log.info("%s has no test split: this is the 20%% that :train holds out", self.path)
            return test
        if split.endswith(_HOLDOUT_SUFFIXES) and split not in self.layout.image_lists:
            parent_split = split.rpartition("-")[0]
            parent = self.select_part(None if parent_split == "all" else parent_split)
            train, test = self.split_holdout(parent)
            return train if split.endswith(TRAINING_SUFFIX) else test
        if layout_split:
            selection = self.layout.select_split(layout_split)
            self._check_annotations(split, selection)
            return DatasetPart(self, split, selection)
        names = dict.fromkeys(self.layout.splits)
        if self._is_undivided():
            names |= dict.fromkeys(_HOLDOUT_NAMES)
        raise CaffeError(
            f"{self.path} has no split '{split}'. The splits are: {format_list(names)}"
        )

    def select_held_out(self, *preferred_splits: str) -> DatasetPart:
        """Return the requested split, or else the first labeled one of `preferred_splits`.

        If there is none, return the unlabeled test split, or else all of the data.
        """
        if self.split:
            return self.select_part(self.split)
        labeled_part = self._find_labeled_split(*preferred_splits)
        return labeled_part or self.select_part(self.layout.find_split("test"))

    def split_holdout(self, part: DatasetPart) -> tuple[DatasetPart, DatasetPart]:
        """Return the training side and the held-out side of `part`."""
        train_name, test_name = self._get_holdout_names(part)
        train, test = split_holdout(part.selection, part.imdb, self.layout.classes)
        return DatasetPart(self, train_name, train), DatasetPart(self, test_name, test)

    def choose_splits(self) -> SplitChoice:
        """Return the training part, and the labeled parts that neither contain it nor lie in it."""
        if self.requests_automatic_train_split:
            train, holdout = self.split_holdout(self.select_part(None))
            return SplitChoice(train, None, holdout)
        val = self._find_labeled_split("val")
        test = self._find_labeled_split("test")
        train = self.select_part(self.split) if self.split else self._choose_train_split(val, test)
        return SplitChoice(train, _discard_if_nested(val, train), _discard_if_nested(test, train))

    def log_holdout_hint(self, usage: str) -> None:
        """Log `usage` and the names of the holdout split, if the data has no held-out part."""
        train, val, test = self.choose_splits()
        if train.selection.is_labeled and not (val or test):
            train_name, test_name = self._get_holdout_names(train)
            hint = f"{self.path}:{test_name} is the 20% that {self.path}:{train_name} holds out"
            log.info("%s: %s", usage, hint)

    def _choose_train_split(self, val: DatasetPart | None, test: DatasetPart | None) -> DatasetPart:
        """Return the default training part, with an issue for each labeled image that is unused."""
        held_out = [part.selection for part in (val, test) if part]
        preferred_splits = ("trainval", "train") if test else ("train", "trainval")
        train = self._find_labeled_split(*preferred_splits)
        if train is None:
            train = self.select_part(None)
            if len(self.layout.splits) > 1:
                held_out_paths = set().union(*(selection.image_paths for selection in held_out))
                entries = [
                    entry
                    for entry in train.selection.entries
                    if entry.image_path not in held_out_paths
                ]
                remainder = replace(train.selection, entries=entries)
                train = (
                    train._replace(selection=remainder) if remainder.is_labeled else val or train
                )
        unused_entries = self.layout.find_annotated_outside(train.selection, *held_out)
        issues = [Issue(entry.image_path, IssueType.NO_SPLIT) for entry in unused_entries]
        train.selection.issues = train.selection.issues + issues
        return train

    def _get_holdout_names(self, part: DatasetPart) -> tuple[str, str]:
        if self._is_undivided() and part.split in (None, *self.layout.splits):
            return _HOLDOUT_NAMES
        parent_split = part.split or "all"
        return parent_split + TRAINING_SUFFIX, parent_split + HOLDOUT_SUFFIX

    def _find_labeled_split(self, *meanings: str) -> DatasetPart | None:
        for meaning in meanings:
            split = self.layout.find_split(meaning)
            selection = self.layout.select_split(split) if split else Selection()
            if selection.is_labeled:
                return DatasetPart(self, None if self._is_undivided() else split, selection)
            self._check_annotations(meaning, selection)
        return None

    def _check_annotations(self, split: str, selection: Selection) -> None:
        """Raise if `split` only seems absent or unlabeled, so that no other split replaces it."""
        if selection.is_labeled:
            return
        failures = self.layout.find_unreadable_files(split)
        annotations = filter(None, (entry.annotation for entry in selection.entries))
        failures += [issue for annotation in annotations for issue in annotation.issues]
        if failures:
            raise CaffeError(
                f"{failures[0]}. No annotation of the split '{split}' can be read; repair or "
                f"remove them, or name another split as {self.imdb}:SPLIT"
            )

    def _is_undivided(self) -> bool:
        """Return whether 'train' and 'test' are free to name the sides of the holdout split."""
        layout = self.layout
        has_train_list = layout.image_lists and layout.find_split("train")
        return len(layout.splits) <= 1 and not (layout.find_split("test") or has_train_list)


class CocoSource(DatasetSource):
    """The source for a name such as coco_2014_minival, which is one entire annotation file."""

    def __init__(self, name: CocoName, data_dir: Path) -> None:
        path, image_directory = name.locate_files(data_dir)
        layout = DatasetLayout(path, image_directory)
        super().__init__(path, layout, name.split, default_split_name=name.image_set)
        self._name = name
        self._classes = apply_py_faster_rcnn_order(layout.select_split(None).entries)

    @property
    def imdb(self) -> str:
        return self._name.title

    @property
    def title(self) -> str:
        return self._name.title

    @property
    def classes(self) -> list[str]:
        return self._classes

    @property
    def metric(self) -> Metric:
        return "coco"

    def log_holdout_hint(self, usage: str) -> None:
        """Log nothing, since COCO's sets already separate training from testing."""


def _discard_if_nested(part: DatasetPart | None, train: DatasetPart) -> DatasetPart | None:
    if part is None:
        return None
    paths = part.selection.image_paths
    train_paths = train.selection.image_paths
    return None if paths <= train_paths or train_paths <= paths else part


def find_sources(imdb: str, data_dir: PathLike) -> list[DatasetSource]:
    """Scan the data of each name that + joins in `imdb`, or raise CaffeError."""
    pieces = imdb.split("+")
    sources = []
    while pieces:
        # A + may also be part of a directory's name, so the longest name that exists is taken.
        names = ["+".join(pieces[:count]) for count in range(len(pieces), 0, -1)]
        name = next(filter(_parse_existing_path, names), names[-1])
        sources.append(_open_source(name, Path(data_dir).expanduser()))
        pieces = pieces[name.count("+") + 1 :]
    return sources


def _parse_existing_path(name: str) -> tuple[Path, str | None] | None:
    """Return the path and split of PATH or PATH:SPLIT, or None if no such path exists."""
    candidates: list[tuple[str, str | None]] = [(name, None)]
    match = _PATH_AND_SPLIT.fullmatch(name)
    if match and "+" not in match[2]:
        candidates.append((match[1], match[2]))
    for path, split in candidates:
        path = os.path.expanduser(path)
        if os.path.exists(path):
            return Path(path), split
    return None


def _open_source(name: str, data_dir: Path) -> DatasetSource:
    path_and_split = _parse_existing_path(name)
    if match := _VOC_NAME.fullmatch(name):
        year, voc_split = match.groups()
        candidates = [data_dir / kit / f"VOC{year}" for kit in (f"VOCdevkit{year}", "VOCdevkit")]
        if directory := next(filter(Path.is_dir, candidates), None):
            return DatasetSource(directory, DatasetLayout(directory), voc_split, year)
        if not path_and_split:
            raise CaffeError(
                f"{name} is expected in {candidates[0]}, which does not exist. Put the data there, "
                "use --set DATA_DIR PATH, or give --imdb DIRECTORY:SPLIT"
            )
    if path_and_split:
        path, split = path_and_split
        return DatasetSource(path, DatasetLayout(path), split)
    if coco_name := CocoName.parse(name):
        return CocoSource(coco_name, data_dir)
    if match := _PATH_AND_SPLIT.fullmatch(name):
        raise CaffeError(f"{match[1]}: no such dataset directory")
    raise CaffeError(
        f"unknown dataset '{name}': there is no such directory or file. Give DIRECTORY, "
        "DIRECTORY:SPLIT, a COCO .json file, or a name like voc_2007_trainval or coco_2014_train"
    )
