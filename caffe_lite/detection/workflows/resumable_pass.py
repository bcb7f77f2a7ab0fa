"""A pass over a dataset whose completed images survive a stop signal or an error."""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from caffe_lite.datasets.box_files import read_box_archive, write_box_archive
from caffe_lite.datasets.dataset import Example
from caffe_lite.detection.training.run_record import compute_array_checksum
from caffe_lite.detection.workflows.progress import create_progress_bar
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.signals import delay_stop_signals

log = logging.getLogger("caffe_lite")

_ARCHIVE_TYPE = "incomplete results"


class ResumablePass:
    """A loop that collects one array of rows per example, and saves them if it stops early.

    The saved file's name holds a checksum of everything that affects the rows, so only an
    identical command can resume from it.

    Args:
        directory: The directory of the saved file.
        examples: The examples to process, in order.
        nets: The nets that compute the rows. Their definitions, settings and weights are checked.
        parameters: Any other values that affect the rows. Their `repr` must be reproducible.
        resume_hint: What the log tells the user to do in order to resume.
    """

    def __init__(
        self,
        directory: Path,
        examples: Sequence[Example],
        nets: Iterable[Net],
        parameters: object = None,
        *,
        resume_hint: str = "add --resume",
    ) -> None:
        checksum = _compute_input_checksum(examples, nets, parameters)
        self._path = directory / f"incomplete_{checksum:08x}.npz"
        self._examples = examples
        self._resume_hint = resume_hint

    @property
    def has_saved_rows(self) -> bool:
        """Whether an identical pass was interrupted. All ranks must read this property."""
        return world.run_on_main_rank(self._path.is_file)

    @contextmanager
    def collect_rows(
        self, compute_rows: Callable[[Sequence[Example]], Iterable[np.ndarray]], resume: bool
    ) -> Iterator[list[np.ndarray]]:
        """Yield the rows of every example, for the block to write. All ranks must call this.

        The saved file is deleted only after the block has succeeded.

        Args:
            compute_rows: A function from examples to a (row count, column count) array for each.
            resume: Whether to start from the rows that an interrupted pass saved.

        Raises:
            CaffeError: `resume` is true, but no identical pass was interrupted.
        """
        rows = world.run_on_main_rank(self._read_rows) if resume else []
        is_stopped = False
        with delay_stop_signals() as received_signals:
            try:
                with create_progress_bar(len(self._examples), "image", len(rows)) as progress_bar:
                    remaining_examples = self._examples[len(rows) :]
                    for image_rows in (
                        compute_rows(remaining_examples) if remaining_examples else ()
                    ):
                        rows.append(image_rows)
                        progress_bar.update()
                        is_stopped = any(world.gather(bool(received_signals)))
                        if is_stopped:
                            break
            finally:
                is_incomplete = len(rows) < len(self._examples) or is_stopped or received_signals
                if is_incomplete and rows and world.is_main:
                    self._write_rows(rows)
            # A barrier: a rank that exits would end the main rank before it has written the file.
            world.gather(None)
        if is_stopped:  # another rank received the signal
            raise KeyboardInterrupt
        yield rows
        if world.is_main:
            self._path.unlink(missing_ok=True)

    def _write_rows(self, rows: list[np.ndarray]) -> None:
        completed_examples = self._examples[: len(rows)]
        row_counts = [len(image_rows) for image_rows in rows]
        arrays = {"rows": np.concatenate(rows), "image_count": np.array(len(rows))}
        try:
            with preserve_files(self._path):
                write_box_archive(self._path, _ARCHIVE_TYPE, completed_examples, row_counts, arrays)
        except CaffeError as error:  # must not replace the error that stopped the pass
            log.warning("the results so far were not saved: %s", error)
        else:
            log.info(
                "Stopped after %d of %d images. To continue, %s",
                len(rows),
                len(self._examples),
                self._resume_hint,
            )

    def _read_rows(self) -> list[np.ndarray]:
        if not self._path.is_file():
            raise CaffeError(
                f"{self._path.parent} holds no interrupted run with this net, these weights, "
                "settings and images. Repeat that run's command, or leave out --resume"
            )
        _, (image_count,) = read_box_archive(self._path, _ARCHIVE_TYPE, [], [], ["image_count"])
        completed_examples = self._examples[: int(image_count)]
        entries, _ = read_box_archive(self._path, _ARCHIVE_TYPE, completed_examples, ["rows"])
        log.info("Resuming after %d of %d images", len(entries), len(self._examples))
        return [image_rows for (image_rows,) in entries]


def _compute_input_checksum(
    examples: Sequence[Example], nets: Iterable[Net], parameters: object
) -> int:
    image_names = [example.image_path.name for example in examples]
    proposals = (example.proposals for example in examples if example.proposals is not None)
    inputs: list[object] = [parameters, image_names, compute_array_checksum(proposals)]
    for net in nets:
        blobs = (blob for layer in net.get_weights().layers for blob in layer.blobs)
        inputs += [
            str(net.graph.definition.message),
            net.cfg.to_flat_dict(),
            compute_array_checksum(blobs),
        ]
    return zlib.crc32(ascii(inputs).encode())
