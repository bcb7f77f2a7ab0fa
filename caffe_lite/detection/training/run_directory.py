"""The lock that keeps a second run out of a training run's output directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import delete_partial_files, make_output_directory
from caffe_lite.ranks import world


@contextmanager
def lock_directory(path: PathLike) -> Iterator[Path]:
    """Create a directory and lock it until the block or the process ends. Blocks may be nested.

    The partial files that a killed run left there are deleted. All ranks must call this.

    Raises:
        CaffeError: Another process holds the lock, or the directory is not writable.
    """
    directory = Path(path)
    with ExitStack() as stack:

        def acquire_lock() -> None:
            lock_path = make_output_directory(directory).resolve() / ".lock"
            try:
                stack.enter_context(FileLock(lock_path, timeout=0, is_singleton=True))
            except Timeout:
                raise CaffeError(
                    f"{directory}: another run is training in this directory. Stop that run, or "
                    "pass another --output"
                ) from None
            except OSError as error:
                raise CaffeError(f"{directory}: cannot write here: {error.strerror}") from None
            for suffix in (".caffemodel", ".solverstate", ".jsonl"):
                delete_partial_files(directory, suffix)

        world.run_on_main_rank(acquire_lock)
        yield directory
