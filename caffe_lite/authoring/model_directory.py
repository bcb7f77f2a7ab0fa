"""Writing a model's files into a directory without breaking a model that is already there."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.backups import rename_to_backups
from caffe_lite.fileio.reading import read_text
from caffe_lite.fileio.writing import make_output_directory, write_file

_WEIGHTS_PATTERNS = ("*.caffemodel", "*.caffemodel.h5", "*.solverstate", "*.solverstate.h5")
_SNAPSHOT_PATTERNS = ("*_iter_*", "*_best.*")


def check_no_earlier_run(directory: Path, initial_weights: str | None) -> None:
    """Raise a CaffeError if `directory` holds snapshots other than `initial_weights`."""
    for path in _find_trained_weights(directory, initial_weights):
        if path.parent == directory and any(map(path.match, _SNAPSHOT_PATTERNS)):
            raise CaffeError(
                f"{directory} holds an earlier run ({path.name}), whose model a new run would "
                "replace. To continue that run, add --resume. To start a new one, give another "
                "--output"
            )


def write_model_files(
    directory: Path, texts: Mapping[str, str], initial_weights: str | None
) -> None:
    """Write `texts`, by file name. If an existing file differs, all of them become backups.

    Raises:
        CaffeError: Trained weights in `directory`, other than `initial_weights`, depend on a file
            that would change.
    """
    existing_paths = [directory / name for name in texts if (directory / name).exists()]
    changed_names = [path.name for path in existing_paths if read_text(path) != texts[path.name]]
    if changed_names:
        if trained_paths := _find_trained_weights(directory, initial_weights):
            raise CaffeError(
                f"{directory} holds a trained model ({trained_paths[0].relative_to(directory)}) "
                f"that needs the current {format_list(changed_names)}. Give another --output"
            )
        failed_run_paths = [
            path
            for path in _find_failed_run_weights(directory)
            if not _is_same_path(path, initial_weights)
        ]
        _back_up_model(existing_paths + failed_run_paths)
    make_output_directory(directory)
    for name, text in texts.items():
        if not (directory / name).exists():
            write_file(directory / name, text)


def _find_trained_weights(directory: Path, initial_weights: str | None) -> list[Path]:
    """Return the weights and solver states in `directory` and its direct subdirectories.

    Weights that a run only starts from are excluded, and so are `_find_failed_run_weights`.
    """
    paths = {
        path
        for pattern in _WEIGHTS_PATTERNS
        for path in (*directory.glob(pattern), *directory.glob(f"*/{pattern}"))
        if not path.name.startswith(".")
    }
    paths.difference_update(_find_failed_run_weights(directory))
    solver_texts = [read_text(path) for path in directory.glob("*solver*.p*t") if path.is_file()]

    def is_initial(path: Path) -> bool:
        if solver_texts:
            return any(_quote_string(os.path.abspath(path)) in text for text in solver_texts)
        return _is_same_path(path, initial_weights)

    return sorted(path for path in paths if not is_initial(path))


def _find_failed_run_weights(directory: Path) -> list[Path]:
    """Return the best validated weights of a run that started but wrote no report."""
    if (directory / "metrics.jsonl").exists() and not (directory / "report.html").exists():
        return sorted(directory.glob("*_best.caffemodel"))
    return []


def _is_same_path(path: Path, other: str | None) -> bool:
    return other is not None and os.path.abspath(path) == os.path.abspath(other)


def _back_up_model(paths: list[Path]) -> None:
    """Rename the files, and make the solvers among them refer to the renamed net and settings."""
    backup_paths = rename_to_backups(*paths)
    for path, backup_path in backup_paths.items():
        if "solver" in path.name:
            text = read_text(backup_path)
            for original, renamed in backup_paths.items():
                text = text.replace(_quote_string(original.name), _quote_string(renamed.name))
            write_file(backup_path, text)


def _quote_string(text: str) -> str:
    """Quote `text` as `format_flat_message` does in a solver."""
    return json.dumps(text, ensure_ascii=False)
