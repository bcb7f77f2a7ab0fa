"""An incrementally written JSON list that stays valid however its process ends."""

import json
import os
import textwrap
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from caffe_lite.fileio.backups import rename_to_backups
from caffe_lite.fileio.writing import report_write_errors

_TERMINATOR = b"\n]\n"


class JsonListWriter:
    """A writer that overwrites the list's closing bracket with each new item and a new bracket.

    Args:
        path: The file, which is created when the first item is appended.
        overwrite: Whether an existing file is deleted, rather than renamed to a backup.

    Attributes:
        item_count: The number of items that have been written.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path = path
        self.item_count = 0
        self._overwrite = overwrite
        self._file: FileIO | None = None
        self._terminator_offset = 0

    def append(self, item: Any) -> None:
        """Append `item`. If the write fails, the file keeps the earlier items."""
        separator = ",\n" if self.item_count else "[\n"
        content = (separator + textwrap.indent(json.dumps(item, indent=1), " ")).encode()
        with report_write_errors(self.path):
            if self._file is None:
                if self._overwrite:
                    self.path.unlink(missing_ok=True)
                rename_to_backups(self.path)
                self._file = FileIO(self.path, "x")
            try:
                self._replace_terminator(content + _TERMINATOR)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._terminator_offset + len(_TERMINATOR))
                    self._replace_terminator(_TERMINATOR)
                raise
        self._terminator_offset += len(content)
        self.item_count += 1

    def close(self) -> None:
        """Sync the file to disk, or delete it if no item could be written."""
        if self._file is not None:
            with report_write_errors(self.path):
                with self._file:
                    os.fsync(self._file.fileno())
                if not self.item_count:
                    self.path.unlink()

    def _replace_terminator(self, content: bytes) -> None:
        assert self._file
        self._file.seek(self._terminator_offset)
        while content:  # an unbuffered write may be partial
            written_count = self._file.write(content)
            content = content[written_count:]
