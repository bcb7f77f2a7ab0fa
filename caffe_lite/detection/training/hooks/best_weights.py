"""The weights that scored highest in validation, which are kept across resumed runs."""

import glob
import zlib
from pathlib import Path

from caffe_lite.evaluation.metrics_log import MetricsRow, find_best_row
from caffe_lite.fileio.backups import rename_to_backups
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.fileio.writing import write_file
from caffe_lite.proto.weights import Weights, write_weights


class BestWeights:
    """A caffemodel, and the metrics row that holds its score. Only the main rank uses it.

    Each row whose weights were written holds two checksums. `best_checksum` identifies the file
    even after it was copied or renamed, and `val_checksum` identifies the validation data.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._row: MetricsRow | None = None

    def update(self, row: MetricsRow, weights: Weights, val_checksum: int) -> MetricsRow:
        """Write `weights`, whose score is in `row`, unless the file holds better ones.

        A file whose score is unknown, or was measured on other data, is renamed to a backup.

        Returns:
            The checksums to add to `row`, or an empty dict if nothing was written.
        """
        if self._row is None or self._row.get("val_checksum", val_checksum) != val_checksum:
            rename_to_backups(self.path)
        elif find_best_row([self._row, row]) is not row and self.path.exists():
            return {}
        write_weights(self.path, weights)
        checksums = {"best_checksum": _compute_checksum(self.path), "val_checksum": val_checksum}
        self._row = row | checksums
        return checksums

    def recover_file(
        self, rows: list[MetricsRow], directory: Path, is_latest_run: bool
    ) -> Path | None:
        """Find the best weights of a resumed run, and adopt their score.

        Args:
            rows: The run's metrics.
            directory: The directory of the run's files.
            is_latest_run: Whether no other run has trained in `directory` since. Rows in format
                version 3 hold no checksums, so their file is trusted only in that case.

        Returns:
            The file that holds those weights, or None if there is none.
        """
        best_path = directory / self.path.name
        row = next((row for row in reversed(rows) if "best_checksum" in row), None)
        if row is None:
            row = find_best_row(rows)
            source_path = best_path if row and is_latest_run and best_path.is_file() else None
        else:
            source_path = _find_by_checksum(best_path, row)
        self._row = row if source_path else None
        return source_path

    def copy_from(self, source_path: Path) -> None:
        """Replace the file by a copy of `source_path`, and keep the previous file as a backup."""
        rename_to_backups(self.path)
        write_file(self.path, read_bytes(source_path))


def _find_by_checksum(best_path: Path, row: MetricsRow) -> Path | None:
    """Search `best_path`, the snapshot of the row's iteration, and the backups of both."""
    snapshot_name = f"{best_path.stem.removesuffix('best')}iter_{row['iteration']}.caffemodel"
    for name in (best_path.name, snapshot_name):
        for path in sorted(best_path.parent.glob(f"{glob.escape(name)}*")):
            if _compute_checksum(path) == row["best_checksum"]:
                return path
    return None


def _compute_checksum(path: Path) -> int | None:
    return zlib.crc32(read_bytes(path)) if path.is_file() else None
