"""The files that a run updates in place: its metrics, best weights and report."""

from pathlib import Path

from caffe_lite.detection.training.hooks.best_weights import BestWeights
from caffe_lite.detection.training.hooks.metrics import MetricsHook
from caffe_lite.detection.training.state_selection import has_later_state, have_common_history
from caffe_lite.evaluation.metrics_log import MetricsRow, get_validation_score, read_metrics
from caffe_lite.fileio.backups import rename_to_backups


def is_live_state(state_path: Path, directory: Path) -> bool:
    """Return whether a solver state is in `directory` and was not renamed to a backup."""
    return state_path.suffix == ".solverstate" and directory.samefile(state_path.parent)


def start_output_files(metrics: MetricsHook, best_weights: BestWeights, report_path: Path) -> None:
    """Rename an earlier run's files to backups, and start the metrics file of a new run."""
    rename_to_backups(metrics.path, best_weights.path, report_path)
    metrics.start_file()


def resume_output_files(
    metrics: MetricsHook,
    best_weights: BestWeights,
    report_path: Path,
    *,
    state_path: Path,
    iteration: int,
) -> None:
    """Restore the metrics file and best weights of the run that resumes from `state_path`.

    The files in the output directory are renamed to backups first, unless the run continues from
    its last state there, and so discards nothing but rows of losses.
    """
    stored_rows = read_metrics(metrics.path)
    is_latest_run = _is_latest_run(state_path, metrics, stored_rows)
    later_rows = []
    if is_latest_run:  # A crash may have followed a validation that the state does not record.
        unrecorded_rows = stored_rows[len(metrics.rows) :]
        later_rows = [row for row in unrecorded_rows if get_validation_score(row) is not None]

    source_path = best_weights.recover_file(
        metrics.rows + later_rows, state_path.parent, is_latest_run
    )
    is_best_in_place = source_path and source_path.resolve() == best_weights.path.resolve()
    if not is_latest_run or any(row.get("iteration") != iteration for row in later_rows):
        outdated_best_paths = [] if is_best_in_place else [best_weights.path]
        rename_to_backups(metrics.path, *outdated_best_paths, report_path)
    if source_path and not is_best_in_place:
        best_weights.copy_from(source_path)
    metrics.start_file()


def _is_latest_run(state_path: Path, metrics: MetricsHook, stored_rows: list[MetricsRow]) -> bool:
    """Return whether `state_path` is the last state of the last run in the output directory."""
    return (
        bool(metrics.rows)
        and is_live_state(state_path, metrics.path.parent)
        and have_common_history(metrics.rows, stored_rows)  # A copied directory may lack rows.
        and not has_later_state(state_path)
    )
