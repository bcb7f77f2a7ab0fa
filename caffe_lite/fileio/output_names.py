"""Names for per-image outputs that collide neither with each other nor with the inputs."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


class OutputNames:
    """An allocator of unique file names in `directory`, none of which is among `input_paths`.

    Names are compared case-insensitively, as the file systems of macOS and Windows compare them.
    """

    def __init__(self, directory: Path, input_paths: Iterable[Path]) -> None:
        self._directory = directory
        self._reserved_keys = set(map(_get_comparison_key, input_paths))
        self._last_numbers: dict[str, int] = {}

    def reserve_paths(
        self,
        stem: str,
        suffixes: Sequence[str],
        is_usable: Callable[[Path], bool] = lambda path: True,
    ) -> list[Path]:
        """Return a path for each suffix, all named `stem`, or else `stem`_2 and so on.

        A name is skipped if any of its paths is reserved already, or fails `is_usable`.
        """
        for number in itertools.count(self._last_numbers.get(stem, 0) + 1):
            name = stem if number == 1 else f"{stem}_{number}"
            paths = [self._directory / f"{name}{suffix}" for suffix in suffixes]
            keys = list(map(_get_comparison_key, paths))
            if self._reserved_keys.isdisjoint(keys) and all(map(is_usable, paths)):
                break
        self._reserved_keys.update(keys)
        self._last_numbers[stem] = number
        return paths


def _get_comparison_key(path: Path) -> str:
    return os.path.realpath(path).casefold()
