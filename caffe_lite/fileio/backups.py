"""Numbered backups, which keep the results of an earlier run from being overwritten."""

import filecmp
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffe_lite.errors import CaffeError, format_list

log = logging.getLogger("caffe_lite")


def rename_to_backups(*paths: Path) -> dict[Path, Path]:
    """Rename those of `paths` that exist, in order, and log their new names.

    All of them get the same suffix: the first of .1, .2 and so on that none of them has used.

    Returns:
        The backup path of each renamed path.
    """
    backup_paths = _append_backup_suffix(paths)
    for path, backup_path in backup_paths.items():
        log.info("Kept the earlier %s as %s", path.name, backup_path)
    return backup_paths


@contextmanager
def preserve_files(*paths: Path) -> Iterator[None]:
    """Back up the existing files among `paths`, which the block is going to write.

    They are renamed as by `rename_to_backups`. They get their names back if the block writes
    nothing that differs from them, so a failed or repeated command leaves no backups.
    """
    backup_paths = _append_backup_suffix(path for path in paths if os.path.isfile(path))
    if backup_paths:
        backup_list = format_list(map(str, backup_paths.values()), max_count=3)
        log.info("Earlier results that differ are kept as %s", backup_list)
    try:
        yield
    finally:
        written_paths = [path for path in backup_paths if os.path.exists(path)]
        if all(filecmp.cmp(path, backup_paths[path], shallow=False) for path in written_paths):
            for path, backup_path in backup_paths.items():
                with suppress(OSError):
                    backup_path.replace(path)


def find_sibling_file(path: Path, name: str) -> Path:
    """Return the file `name` beside `path`, or its backup from the same run if `path` is one."""
    backup_path = path.with_name(name + path.suffix)
    is_backup = path.suffix[1:].isdecimal()
    return backup_path if is_backup and backup_path.exists() else path.with_name(name)


def _append_backup_suffix(paths: Iterable[Path]) -> dict[Path, Path]:
    existing_paths = [path for path in dict.fromkeys(paths) if os.path.exists(path)]
    for number in itertools.count(1):
        if not any(os.path.exists(f"{path}.{number}") for path in existing_paths):
            break
    backup_paths = {}
    for path in existing_paths:
        try:
            backup_paths[path] = path.rename(f"{path}.{number}")
        except OSError as error:
            raise CaffeError(f"{path}: cannot rename this file: {error.strerror}") from None
    return backup_paths
