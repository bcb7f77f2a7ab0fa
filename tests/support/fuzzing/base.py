"""The definition of a fuzz target."""

import random
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from caffe_lite import CaffeError

from support.labeled import create_file
from support.paths import REPOSITORY_ROOT

GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests/golden"
STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"


class FuzzTarget(NamedTuple):
    """A type of file: where it is written, valid contents, a mutator, and the code under test."""

    path: Path
    corpus: list[bytes]
    mutate: Callable[[bytes, random.Random], bytes]
    consume: Callable[[Path], object]

    def run_input(self, seed):
        """Return whether the input of `seed` was accepted.

        The only permitted failure is a CaffeError that names a file. Any other one is raised.
        """
        rng = random.Random(seed)
        content = rng.choice(self.corpus)
        for _ in range(rng.choice([1, 1, 1, 2, 2, 4])):
            content = self.mutate(content, rng)
        create_file(self.path, content)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            try:
                self.consume(self.path)
            except CaffeError as error:
                names = self.path.name, Path.cwd().name, "cannot read this file", ".mat"
                assert any(name in str(error) for name in names), f"no file is named in: {error}"
                return False
        return True


def read_corpus(directory, pattern):
    """Return the contents of the files that match `pattern`, in the order of their paths."""
    return [path.read_bytes() for path in sorted(directory.glob(pattern))]
