"""Selection of the solver state to resume from, by file content, since copying changes mtimes.

Each state holds its run's metrics rows so far. A state therefore continues another if it extends
the other's rows, and metrics.jsonl identifies the run that last trained in a directory.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.metrics_log import MetricsRow, read_metrics
from caffe_lite.fileio.paths import escape_file_name
from caffe_lite.proto import wire
from caffe_lite.proto.schema import StoredSolverState


@dataclass
class _StateSummary:
    path: Path
    iteration: int
    rows: list[MetricsRow]
    snapshot_prefix: str
    snapshot_infix: str

    def is_ancestor_of(self, other: "_StateSummary") -> bool:
        return self.iteration < other.iteration and other.rows[: len(self.rows)] == self.rows


def select_state(
    directory: Path, snapshot_prefix: str, snapshot_infix: str
) -> tuple[Path, list[Path]]:
    """Return the last state of the run to continue, and the last states of the other runs.

    Runs whose file names hold `snapshot_prefix` and `snapshot_infix` are preferred; either may be
    empty. Among runs with equal names, the one that wrote metrics.jsonl is selected.

    Raises:
        CaffeError: There is no state, the choice is ambiguous, or a later state is damaged.
    """
    states, unreadable_paths = _read_summaries(directory)
    if not states:
        if unreadable_paths:  # The caller reads the file, and reports the cause.
            return max(unreadable_paths, key=_parse_iteration), []
        raise CaffeError(
            f"{directory}: there is no .solverstate here to resume from. If the run ended "
            "before its first snapshot, leave out --resume"
        )
    states = [state for state in states if state.snapshot_prefix == snapshot_prefix] or states
    if snapshot_infix:
        states = [state for state in states if state.snapshot_infix == snapshot_infix] or states

    last_states = _find_last_states(states)
    candidates = last_states
    if len({(state.snapshot_prefix, state.snapshot_infix) for state in last_states}) == 1:
        candidates = _find_last_states(_select_latest_run(directory, states)) or last_states
    if len(candidates) > 1:
        choices = format_resume_choices([state.path for state in candidates])
        raise CaffeError(f"{directory} holds solver states of several runs. {choices}")

    (selected,) = candidates
    for path in unreadable_paths:
        if _parse_iteration(path) > selected.iteration:
            raise CaffeError(
                f"{path} has a higher iteration than {selected.path.name}, but is damaged or was "
                f"not written by `train`. Restore that file, or pass --resume {selected.path}"
            )
    return selected.path, [state.path for state in last_states if state is not selected]


def format_resume_choices(paths: list[Path]) -> str:
    """Return the end of an error message, with a command for each solver state."""
    return "Choose one:" + "".join(f"\n  caffe-lite train ... --resume {path}" for path in paths)


def has_later_state(path: Path) -> bool:
    """Return whether another state in the same directory continues the state at `path`."""
    states, _ = _read_summaries(path.parent)
    return any(map(_read_summary(path).is_ancestor_of, states))


def have_common_history(first_rows: list[MetricsRow], second_rows: list[MetricsRow]) -> bool:
    """Return whether the longer list of rows begins with the shorter."""
    row_count = min(len(first_rows), len(second_rows))
    return first_rows[:row_count] == second_rows[:row_count]


def _select_latest_run(directory: Path, states: list[_StateSummary]) -> list[_StateSummary]:
    rows = read_metrics(directory / "metrics.jsonl")
    if not rows:
        return []
    return [state for state in states if state.rows and have_common_history(state.rows, rows)]


def _find_last_states(states: list[_StateSummary]) -> list[_StateSummary]:
    last_states: list[_StateSummary] = []
    for state in sorted(states, key=lambda state: -state.iteration):
        if not any(map(state.is_ancestor_of, last_states)):
            last_states.append(state)
    return last_states


def _read_summaries(directory: Path) -> tuple[list[_StateSummary], list[Path]]:
    """Return a summary of each state that `train` wrote, and the paths of the other states."""
    summaries = []
    unreadable_paths = []
    for path in sorted(directory.glob("*_iter_*.solverstate")):
        # Hidden files, such as the ._NAME that macOS adds to a copy, are not states.
        if path.is_file() and not path.name.startswith("."):
            try:
                summaries.append(_read_summary(path))
            except (DecodeError, OSError, ValueError, LookupError, TypeError, RecursionError):
                unreadable_paths.append(path)
    return summaries, unreadable_paths


def _read_summary(path: Path) -> _StateSummary:
    # The file is mapped so that the optimizer's history, which may be gigabytes, is never read.
    content = np.memmap(path, mode="r").data
    message, _ = wire.parse_message(StoredSolverState, content, "history", "in_training")
    record = json.loads(message.run)
    infix = escape_file_name(str(dict(record["settings"]).get("TRAIN.SNAPSHOT_INFIX", "")))
    prefix = path.stem.rpartition("_iter_")[0].removesuffix(f"_{infix}" if infix else "")
    return _StateSummary(path, message.iter, list(record["metrics"]), prefix, infix)


def _parse_iteration(path: Path) -> int:
    match = re.search(r"_iter_(\d+)$", path.stem)
    return int(match[1]) if match else -1
