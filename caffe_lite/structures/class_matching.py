"""Comparison of class names that vary in case, spacing and Unicode form."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, lru_cache


def fold_name(name: str) -> str:
    """Return `name` in NFC and case-folded, since both properties vary between systems."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(1 << 16)
def normalize_class_name(name: str) -> str:
    """Return the form of `name` that all its spellings, in any case or spacing, have in common."""
    return " ".join(fold_name(name).split())


def find_case_variants(names: Iterable[str]) -> set[str]:
    """Return the `names` that differ from another one only in case, as K and k do."""
    distinct_names = {unicodedata.normalize("NFC", name): name for name in names}.values()
    key_counts = Counter(map(normalize_class_name, distinct_names))
    return {name for name in distinct_names if key_counts[normalize_class_name(name)] > 1}


def build_class_list(names: Iterable[str], case_variants: Collection[str] = ()) -> list[str]:
    """Return the distinct classes in alphabetical order, each in its most common spelling.

    Names that differ only in case are one class, unless they are among `case_variants`.
    """
    variant_keys = set(map(normalize_class_name, case_variants))
    name_counts = Counter(names)
    spellings: dict[tuple[str, str], str] = {}
    for name in sorted(name_counts, key=lambda name: (-name_counts[name], name)):
        key = normalize_class_name(name)
        variant = name if key in variant_keys else ""
        spellings.setdefault((key, variant), name)
    return [spellings[key] for key in sorted(spellings)]


def make_class_lookup(classes: Sequence[str]) -> Callable[[str], int]:
    """Return a function from a label to its index in `classes`, or to -1.

    A label matches a class in any case, unless `classes` distinguishes such spellings.
    """
    return _make_cached_lookup(tuple(classes))


@lru_cache(4)
def _make_cached_lookup(classes: tuple[str, ...]) -> Callable[[str], int]:
    variants = find_case_variants(classes)
    indices_by_name = {name: index for index, name in enumerate(classes)}
    indices_by_key = {
        normalize_class_name(name): index
        for name, index in indices_by_name.items()
        if name not in variants
    }

    @cache
    def find_index(name: str) -> int:
        return indices_by_name.get(name, indices_by_key.get(normalize_class_name(name), -1))

    return find_index


def match_classes(classes: Iterable[str], names: Iterable[str]) -> list[int]:
    """Return the index in `classes` of each class in `names`, or -1.

    Case matters only for the spellings that either list distinguishes.
    """
    classes = tuple(classes)
    names = list(names)
    find_index = make_class_lookup(classes)
    unmatched_variants = find_case_variants(names).difference(classes)
    return [-1 if name in unmatched_variants else find_index(name) for name in names]


def find_missing_classes(classes: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the classes in `names` that are not among `classes`."""
    names = list(names)
    return [name for name, index in zip(names, match_classes(classes, names)) if index < 0]
