"""Recognition of the split that the name of a directory, list or annotation file denotes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from caffe_lite.datasets.discovery.scan import PathKey
from caffe_lite.structures.class_matching import fold_name, normalize_class_name

_SPLIT_TOKENS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_GENERIC_TOKEN = re.compile(
    r"(image|jpegimage|img|photo|ann|anno|annotation|instance|label|xml|set|data|split|dev|coco)s?"
)


@lru_cache(1024)
def extract_name_tokens(*names: str) -> tuple[str, ...]:
    """Return the distinctive words and numbers in `names`: 'val' and '2' for valid_images2."""
    text = re.sub(r"train[ _.-]val", "trainval", fold_name("/".join(names)))
    tokens = re.findall(r"[^\W\d_]+|\d+", text)
    return tuple(
        _SPLIT_TOKENS.get(token, token) for token in tokens if not _GENERIC_TOKEN.fullmatch(token)
    )


def parse_split_name(name: str, *, strict: bool = True) -> str | None:
    """Return the split that `name` denotes, such as 'val' for valid, val2017 or val_images.

    If `strict`, a name with any other distinctive word, such as test_tubes, denotes no split.
    """
    if strict and _extract_other_words(name):
        return None
    tokens = reversed(extract_name_tokens(name))
    return next((token for token in tokens if token in _SPLIT_TOKENS), None)


def find_contrasting_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the splits of the `names` that differ only in their split: cards_train, cards_test."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := parse_split_name(name, strict=False):
            groups[_extract_other_words(name)][name] = split
    contrasting_groups = [group for group in groups.values() if len(set(group.values())) > 1]
    return {name: split for group in contrasting_groups for name, split in group.items()}


def assign_directory_splits(
    file_keys: Iterable[PathKey], classes: Collection[str]
) -> dict[PathKey, str | None]:
    """Return the split, or None, of every directory above the files.

    Sibling directories that are named after `classes` denote no split: 'train' may be a vehicle.
    """
    children: dict[PathKey, set[str]] = defaultdict(set)
    for directory in {key[:-1] for key in file_keys}:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    class_keys = set(map(normalize_class_name, classes))
    splits: dict[PathKey, str | None] = {(): None}
    for parent in sorted(children, key=len):
        names = children[parent]
        class_directories = names & class_keys
        if len(class_directories) < 2:
            class_directories = set()
        contrasting_splits = find_contrasting_splits(names - class_directories)
        for name in names:
            named_split = None if name in class_directories else parse_split_name(name)
            splits[*parent, name] = contrasting_splits.get(name) or splits[parent] or named_split
    return splits


def _extract_other_words(name: str) -> tuple[str, ...]:
    tokens = extract_name_tokens(name)
    return tuple(token for token in tokens if not (token in _SPLIT_TOKENS or token.isdigit()))
