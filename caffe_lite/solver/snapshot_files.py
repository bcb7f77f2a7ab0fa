"""The two files of a snapshot: the weights and the solver state."""

from pathlib import Path

from caffe_lite.fileio.backups import rename_to_backups
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.solver_states import SolverState, write_solver_state
from caffe_lite.proto.weights import Weights, write_weights


def write_snapshot_pair(
    weights_path: PathLike,
    weights: Weights,
    state_path: PathLike,
    state: SolverState | None,
    *,
    hdf5: bool = False,
    overwrite: bool = False,
) -> None:
    """Write the weights and then the solver state, unless `state` is None.

    Existing files at both paths are first renamed to backups, unless `overwrite` is set. The state
    is renamed first and written last, so an interruption never leaves a state without its weights.
    """
    if not overwrite:
        rename_to_backups(Path(state_path), Path(weights_path))
    write_weights(weights_path, weights, hdf5)
    if state is not None:
        write_solver_state(state_path, state, hdf5)
