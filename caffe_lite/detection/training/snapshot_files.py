"""A trainer's snapshot files: weights for any runtime, and the solver state to resume from."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from caffe_lite.config import Config
from caffe_lite.detection.architectures.box_normalization import (
    convert_regressors,
    find_regressors_to_convert,
    get_folded_form,
)
from caffe_lite.detection.training.run_record import RunRecord, compute_net_checksum
from caffe_lite.fileio.paths import escape_file_name
from caffe_lite.proto.solver_states import SolverState
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.solver.snapshot_files import write_snapshot_pair
from caffe_lite.solver.solver import Solver

log = logging.getLogger("caffe_lite")


def get_folded_weights(net: Net) -> Weights:
    """Return the weights of `net` with the targets' normalization folded into the regressors."""
    return convert_regressors(net.get_weights(), net.graph, get_folded_form(net.info))


def get_file_prefix(definition: SolverDefinition) -> str:
    """Return the solver's `snapshot_prefix` without its directory."""
    return definition.snapshot_prefix.replace("\\", "/").rsplit("/", 1)[-1]


def get_snapshot_name(definition: SolverDefinition, cfg: Config, label: str) -> str:
    """Return py-faster-rcnn's file name, PREFIX_INFIX_`label`.caffemodel."""
    parts = get_file_prefix(definition), cfg.TRAIN.SNAPSHOT_INFIX, f"{label}.caffemodel"
    return escape_file_name("_".join(filter(None, parts)))


def write_snapshot(solver: Solver, directory: Path, run: RunRecord | None = None) -> Path:
    """Write the folded weights, and with `run` the solver state. All ranks must call this.

    Returns:
        The path of the weights.
    """
    solver.check_weights()
    path = directory / get_snapshot_name(solver.definition, solver.net.cfg, f"iter_{solver.iter}")

    def write_files() -> None:
        weights = get_folded_weights(solver.net)
        state = _create_state(solver, path.name, run) if run else None
        write_snapshot_pair(path, weights, path.with_suffix(".solverstate"), state)

    world.run_on_main_rank(write_files)
    log.info("Wrote snapshot to: %s", path)
    return path


def delete_snapshot(weights_path: Path) -> None:
    """Delete a snapshot's solver state and then its weights. All ranks must call this."""

    def delete_files() -> None:
        for suffix in (".solverstate", ".caffemodel"):
            weights_path.with_suffix(suffix).unlink(missing_ok=True)

    world.run_on_main_rank(delete_files)


def _create_state(solver: Solver, weights_name: str, run: RunRecord) -> SolverState:
    net = solver.net
    state = solver.get_state(weights_name)
    state.run = json.dumps(asdict(replace(run, weights_checksum=compute_net_checksum(net))))
    # Folding rounds, so the state also holds the regressors in their training form.
    regressors = find_regressors_to_convert(net.graph, net.info, get_folded_form(net.info))
    regressor_names = {node.layer.name for node in regressors}
    weights = net.get_weights()
    layers = [layer for layer in weights.layers if layer.name in regressor_names]
    state.training_weights = replace(weights, layers=layers)
    return state
