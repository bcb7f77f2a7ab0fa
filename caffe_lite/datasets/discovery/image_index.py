"""Lookup of the image that a name in an annotation or an image list refers to."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from caffe_lite.datasets.discovery.scan import PathKey, make_path_key
from caffe_lite.datasets.discovery.split_names import extract_name_tokens
from caffe_lite.imaging.formats import IMAGE_SUFFIXES


class ImageIndex:
    """A dataset's images, searchable by stem and by distance from a directory.

    The distance between two keys with the same stem is 0 if they are equal, 1 if they are equal
    once at most one directory is removed from each, as for sibling directories, and otherwise 2.

    Attributes:
        keys: The key of each image.
        stem_counts: The number of images with each case-folded stem.
        directory_stems: The stems in each directory that holds images.
        directory_tokens: The name tokens of each such directory.
    """

    def __init__(self, keys: dict[Path, PathKey]) -> None:
        self.keys = keys
        self.stem_counts = Counter(key[-1] for key in keys.values())
        self.directory_stems: dict[PathKey, set[str]] = defaultdict(set)
        self.directory_tokens = {
            key[:-1]: set(extract_name_tokens(*key[:-1])) for key in keys.values()
        }
        self._all_tokens = set().union(*self.directory_tokens.values())
        # Most stems are unique, and such images need no entries in the two larger tables.
        self._by_unique_stem: dict[str, tuple[Path, PathKey]] = {}
        self._by_variant: dict[tuple[int, PathKey], list[Path]] = defaultdict(list)
        self._by_token_and_stem: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path, key in keys.items():
            stem = key[-1]
            self.directory_stems[key[:-1]].add(stem)
            if self.stem_counts[stem] == 1:
                self._by_unique_stem[stem] = path, key
                continue
            for token in self.directory_tokens[key[:-1]]:
                self._by_token_and_stem[token, stem].append(path)
            for distance, variants in enumerate(_list_key_variants(key)):
                for variant in variants:
                    self._by_variant[distance, variant].append(path)

    def has_stem(self, name: str) -> bool:
        """Return whether an image has the stem of `name`, in any case and any directory."""
        return make_path_key(name)[-1] in self.stem_counts

    def get_directory(self, image_path: Path) -> PathKey:
        """Return the key of the directory that holds an image."""
        return self.keys[image_path][:-1]

    def find_nearest(
        self,
        key: PathKey,
        file_name: str,
        hints: Iterable[str] = (),
        is_eligible: Callable[[Path], bool] | None = None,
    ) -> tuple[int, list[Path]]:
        """Find the images with the stem of `key` that are nearest to it.

        Args:
            key: The expected location of the image.
            file_name: The name as it is written, which decides between a.jpg, a.png and A.jpg.
            hints: Name tokens that the image's directory may have.
            is_eligible: A filter for the images that are not exactly at `key`.

        Returns:
            distance: 0, 1 or 2.
            image_paths: The best image of each directory that ties. Several mean an ambiguity.
        """
        hints = self._all_tokens.intersection(hints)
        tokens = hints | self._all_tokens.intersection(extract_name_tokens(*key[:-1]))
        for distance, candidates in self._iterate_candidates(key, tokens):
            if distance and is_eligible:
                candidates = list(filter(is_eligible, candidates))
            # images/b/0.jpg is farther from b.json than images/0.jpg is, but matches it better.
            if any(distance != 1 or hints <= self._get_tokens(path) for path in candidates):
                break
        if len(candidates) > 1:
            candidates = self._select_best(candidates, key, file_name, tokens)
        return distance, candidates

    def _get_tokens(self, image_path: Path) -> set[str]:
        return self.directory_tokens[self.get_directory(image_path)]

    def _iterate_candidates(
        self, key: PathKey, tokens: set[str]
    ) -> Iterator[tuple[int, list[Path]]]:
        """Yield (distance, images) in order of increasing distance."""
        stem = key[-1]
        if stem in self._by_unique_stem:
            image_path, image_key = self._by_unique_stem[stem]
            variant_pairs = zip(_list_key_variants(key), _list_key_variants(image_key))
            for distance, (variants, image_variants) in enumerate(variant_pairs):
                yield distance, [] if set(variants).isdisjoint(image_variants) else [image_path]
            return
        token_groups = (self._by_token_and_stem.get((token, stem), []) for token in tokens)
        rarest_token_group = min(token_groups, key=len, default=[])
        for distance, variants in enumerate(_list_key_variants(key)):
            groups = [self._by_variant.get((distance, variant), []) for variant in variants]
            if len(rarest_token_group) < sum(map(len, groups)):
                # Every directory may hold this stem. The images that have all tokens would rank
                # highest, so trying them first avoids quadratic time.
                shortlist = [
                    path
                    for path in rarest_token_group
                    if tokens <= self._get_tokens(path)
                    and set(variants) & set(_list_key_variants(self.keys[path])[distance])
                ]
                yield distance, shortlist
            yield distance, [path for group in groups for path in group]

    def _select_best(
        self, candidates: list[Path], key: PathKey, file_name: str, tokens: set[str]
    ) -> list[Path]:
        def compute_rank(path: Path) -> tuple[int, ...]:
            directory = self.get_directory(path)
            return (
                len(tokens & self.directory_tokens[directory]),
                len(set(key[:-1]) & set(directory)),
                self.directory_tokens[directory] <= tokens,
                "jpegimages" in directory,
                "images" in directory,
                path.name == file_name,
                path.stem in (file_name, os.path.splitext(file_name)[0]),
            )

        ranks = {path: compute_rank(path) for path in candidates}
        best_rank = max(ranks.values())
        best_by_directory: dict[Path, Path] = {}
        for path in sorted(ranks, key=lambda path: IMAGE_SUFFIXES.index(path.suffix.lower())):
            if ranks[path] == best_rank:
                best_by_directory.setdefault(path.parent, path)
        return list(best_by_directory.values())


def _list_key_variants(key: PathKey) -> list[list[PathKey]]:
    """Return, for each distance, the variants of `key`. Keys that share one are that close."""
    without_one_directory = [key[:index] + key[index + 1 :] for index in range(len(key) - 1)]
    return [[key], [key, *without_one_directory], [key[-1:]]]
