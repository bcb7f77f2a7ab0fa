"""Pascal VOC's image lists, the files in ImageSets/Main that define splits."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from caffe_lite.datasets.dataset import ListPosition
from caffe_lite.datasets.discovery.image_index import ImageIndex
from caffe_lite.datasets.discovery.scan import PathKey, make_path_key
from caffe_lite.datasets.discovery.selection import Entry, Selection
from caffe_lite.datasets.discovery.split_names import extract_name_tokens
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.fileio import limits
from caffe_lite.fileio.reading import read_text
from caffe_lite.imaging.formats import IMAGE_SUFFIXES

_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")
"""The flag that follows the image's name in VOC's per-class lists."""


def find_image_lists(file_keys: Mapping[Path, PathKey]) -> dict[str, list[Path]]:
    """Return the list files by their stems. Nested datasets can each have a list of one name."""
    list_files = defaultdict(list)
    for path, key in file_keys.items():
        if key[-3:-1] == ("imagesets", "main") and path.suffix.lower() == ".txt":
            list_files[path.stem].append(path)
    return dict(list_files)


def exclude_per_class_lists(list_names: Collection[str]) -> list[str]:
    """Return `list_names` without VOC's per-class lists, such as cat_train beside train."""
    per_class_name = re.compile(rf".+_({'|'.join(map(re.escape, list_names))})")
    return [name for name in list_names if not per_class_name.fullmatch(name)]


def read_image_list(
    path: Path, key: PathKey, images: ImageIndex, entries_by_image: Mapping[Path, Entry]
) -> Selection:
    """Return the listed entries in order, and an issue for each line without exactly one image."""
    image_directory = (*key[:-3], "jpegimages")
    hints = extract_name_tokens(path.stem)
    lines = _read_name_lines(path, images)
    selection = Selection()
    for entry_index, (line_number, line) in enumerate(lines):
        for name in (line, _PRESENCE_FLAG.sub("", line)):
            image_key = image_directory + make_path_key(name)
            _, image_paths = images.find_nearest(image_key, name.rpartition("/")[2], hints)
            if image_paths:
                break
        entries = [entries_by_image[image_path] for image_path in image_paths]
        entries = [entry for entry in entries if entry.annotation] or entries
        if len(entries) == 1:
            stem, suffix = os.path.splitext(name)
            image_id = stem if suffix.lower() in IMAGE_SUFFIXES else name
            position = ListPosition(path, entry_index, len(lines))
            (entry,) = entries
            selection.entries.append(Entry(image_id, entry.image_path, entry.annotation, position))
        elif entries:
            detail = f":{line_number}: more than one image is named '{line}'"
            selection.issues.append(Issue(path, IssueType.AMBIGUOUS_IMAGE, detail))
        else:
            detail = f":{line_number}: no image is named '{line}'"
            selection.issues.append(Issue(path, IssueType.MISSING_IMAGE, detail))
    return selection


def _read_name_lines(path: Path, images: ImageIndex) -> list[tuple[int, str]]:
    """Return (line number, text) of the lines that are neither blank nor comments."""
    lines = map(str.strip, read_text(path, limits.MAX_LIST_BYTES).split("\n"))
    return [
        (line_number, line.replace("\\", "/"))
        for line_number, line in enumerate(lines, 1)
        if line and (line[0] != "#" or images.has_stem(line))  # A file name may start with #.
    ]
