"""`Checkpoint`: a trainer's snapshot, read back in order to resume its run."""

import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from caffe_lite.config import Config, get_default_values
from caffe_lite.detection.architectures.box_normalization import (
    convert_regressors,
    find_regressors_to_convert,
)
from caffe_lite.detection.architectures.checkout_settings import log_ignored_edits
from caffe_lite.detection.architectures.checks.geometry import check_geometry
from caffe_lite.detection.architectures.implied_settings import HYPERPARAMETER_KEYS
from caffe_lite.detection.recipe import ignores_checkout
from caffe_lite.detection.training.checks.custom_targets import infer_trained_form
from caffe_lite.detection.training.run_record import (
    RunRecord,
    compute_net_checksum,
    describe_differences,
)
from caffe_lite.detection.training.snapshot_files import get_file_prefix
from caffe_lite.detection.training.state_selection import format_resume_choices, select_state
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.backups import find_sibling_file
from caffe_lite.fileio.paths import PathLike, escape_file_name
from caffe_lite.proto.model_info import ModelInfo, parse_json_record
from caffe_lite.proto.solver_states import SolverState, read_solver_state
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.net import Net
from caffe_lite.solver.solver import Solver

log = logging.getLogger("caffe_lite")


@dataclass
class Checkpoint:
    """A solver state that a `Trainer` wrote, with the records of its model and its run."""

    path: Path
    state: SolverState
    info: ModelInfo
    """The model's classes, geometry and target normalization, as they were during training."""
    run: RunRecord
    other_states: list[Path] = field(default_factory=list)
    """The last states of other runs, if this state was selected from a directory."""

    @classmethod
    def read(
        cls, path: PathLike, solver: SolverDefinition | None = None, cfg: Config | None = None
    ) -> "Checkpoint":
        """Read a solver state, the state beside a caffemodel, or a run's last in a directory.

        In a directory, the run whose snapshots have the `snapshot_prefix` of `solver` and the
        TRAIN.SNAPSHOT_INFIX of `cfg` is preferred.

        Raises:
            CaffeError: The state is missing, ambiguous or damaged, or a plain solver wrote it.
        """
        state_path, other_states = _find_state(Path(path), solver, cfg)
        state = read_solver_state(state_path)
        if not (state.run and state.training_weights):
            raise CaffeError(
                f"{state_path}: `train` did not write this state, so it lacks the run's classes "
                "and settings. Start from its caffemodel with --weights"
            )
        try:
            run = msgspec.convert(parse_json_record(state.run), RunRecord)
        except (msgspec.ValidationError, ValueError, RecursionError):
            raise CaffeError(f"{state_path}: the record of the run is damaged") from None
        return cls(state_path, state, state.training_weights.info, run, other_states)

    def get_settings(self) -> Config:
        """Return the run's settings that its solver's files lack, as a `base` for `configure`."""
        cfg = Config()
        cfg.update(self.run.overrides, str(self.path))
        return cfg

    def restore_defaults(self, cfg: Config) -> Config:
        """Return a copy of `cfg` with the run's values for the defaults that vary by release.

        These are the implied hyperparameters and, if the run ignored them, a checkout's edits.
        """
        explicit_keys = cfg.get_explicit_keys()
        restored_keys = (self.run.settings.keys() & HYPERPARAMETER_KEYS) - explicit_keys
        edited_keys = set(cfg.get_checkout_keys()) - explicit_keys
        restored_cfg = cfg.copy()
        if edited_keys and ignores_checkout(self.info) and "USE_CHECKOUT" not in explicit_keys:
            log_ignored_edits(sorted(edited_keys), str(self.path))
            restored_cfg.USE_CHECKOUT = False
            restored_keys |= edited_keys
        else:
            restored_keys -= edited_keys
        values = get_default_values() | self.run.settings
        restored_cfg.update({key: values[key] for key in restored_keys}, str(self.path))
        return restored_cfg

    def restore(self, solver: Solver, current_run: RunRecord, current_info: ModelInfo) -> None:
        """Load the weights and the optimizer's state into `solver`.

        Args:
            solver: The solver that continues the run.
            current_run: The settings and data that apply from now on. Differences are logged.
            current_info: The target normalization to which the box regressors are converted.
        """
        differences = self._compare_with(current_run)
        check_geometry(solver.net.graph, self.info, str(self.path))
        self._load_into(solver)
        self._convert_regressors(solver.net, current_info)
        log.info("Resuming from %s at iteration %d", self.path, solver.iter)
        if self.other_states:
            log.info("Other runs there end at: %s", format_list(map(str, self.other_states)))
        if differences:
            log.warning("this differs from the run that was stopped: %s", "; ".join(differences))

    def _compare_with(self, current_run: RunRecord) -> list[str]:
        """Return the differences, or raise if they suggest that another run was meant."""
        differences = describe_differences(
            self.run.get_hyperparameters(), current_run.get_hyperparameters()
        )
        if current_run.data_checksum != self.run.data_checksum:
            differences.append("the images or boxes differ")
        if differences and self.other_states:
            choices = format_resume_choices([self.path, *self.other_states])
            raise CaffeError(
                f"{self.path.parent} holds solver states of several runs, and this command differs "
                f"from the run that trained there last: {'; '.join(differences)}. {choices}"
            )
        return differences

    def _load_into(self, solver: Solver) -> None:
        weights_path = find_sibling_file(self.path, Path(self.state.learned_net).name)
        if not (weights_path.exists() or os.path.exists(self.state.learned_net)):
            raise CaffeError(
                f"{self.path}: the weights of this state, {weights_path}, are missing. Restore "
                "that file, or pass an earlier state to --resume"
            )
        solver.restore(self.path, self.state)
        if compute_net_checksum(solver.net) != self.run.weights_checksum:
            raise CaffeError(
                f"{self.path}: {self.state.learned_net} is not the file that was written with it, "
                "or the net has changed. Restore that file, or start from it with --weights"
            )

    def _convert_regressors(self, net: Net, current_info: ModelInfo) -> None:
        trained_info = infer_trained_form(net, self.info, self.run.settings, current_info)
        if find_regressors_to_convert(net.graph, trained_info, current_info):
            weights = replace(net.get_weights(), info=trained_info)
            net.copy_from(convert_regressors(weights, net.graph, current_info))


def _find_state(
    path: Path, solver: SolverDefinition | None, cfg: Config | None
) -> tuple[Path, list[Path]]:
    if path.is_dir() or not (path.suffix or path.exists()):
        prefix = get_file_prefix(solver) if solver else ""
        infix = cfg.TRAIN.SNAPSHOT_INFIX if cfg else ""
        return select_state(path, escape_file_name(prefix), escape_file_name(infix))
    # A backup's name ends in a number, as in NAME.caffemodel.1.
    return path.with_name(re.sub(r"\.caffemodel(?=(\.\d+)?$)", ".solverstate", path.name)), []
