"""Atomic and durable writes, with errors that name the path."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike


@contextmanager
def report_write_errors(path: PathLike) -> Iterator[None]:
    """Turn an OSError in the block into a CaffeError that names `path`."""
    try:
        yield
    except OSError as error:
        raise CaffeError(f"{path}: cannot write this file: {error.strerror or error}") from None


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write, and move that file to `path` if the block succeeds.

    Missing parent directories are created. Even after a power failure, the file at `path` is
    complete or unchanged, and it reaches the disk before any file that is written later.

    Raises:
        CaffeError: The block or the move raised an OSError.
    """
    target_path = Path(path)
    partial_path = target_path.parent / f".{uuid.uuid4().hex}{target_path.suffix[:16]}.partial"
    try:
        with report_write_errors(target_path):
            target_path.parent.mkdir(parents=True, exist_ok=True)
            yield partial_path
            _sync_to_disk(partial_path, os.O_RDWR)
            os.replace(partial_path, target_path)
    finally:
        with suppress(OSError):
            partial_path.unlink()
    with suppress(OSError):  # Windows and some file systems cannot sync a directory
        _sync_to_disk(target_path.parent, os.O_RDONLY)


def delete_partial_files(directory: Path, suffix: str) -> None:
    """Delete the temporary files that a killed `write_atomically` left for targets of `suffix`."""
    for path in directory.glob(f".*{suffix}.partial"):
        path.unlink(missing_ok=True)


def write_file(path: PathLike, content: str | bytes) -> None:
    """Write `content` atomically. A string is encoded as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(content.encode() if isinstance(content, str) else content)


def append_text(path: Path, text: str) -> None:
    """Append `text` as UTF-8. If the write fails, the file is truncated to its previous size."""
    previous_size = path.stat().st_size if path.exists() else 0
    with report_write_errors(path):
        try:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(text)
        except OSError:
            with suppress(OSError):
                os.truncate(path, previous_size)
            raise


def make_output_directory(path: PathLike) -> Path:
    """Create a directory and check that it is writable.

    Call this before a long computation, so that a bad path fails early.

    Raises:
        CaffeError: The directory cannot be created or is not writable.
    """
    directory = Path(path)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CaffeError(f"{directory}: cannot create this directory: {error.strerror}") from None
    if not os.access(directory, os.W_OK):
        raise CaffeError(f"{directory}: this directory is not writable")
    return directory


def _sync_to_disk(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
