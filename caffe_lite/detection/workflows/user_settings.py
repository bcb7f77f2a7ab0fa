"""The settings that a user gives to a command with --cfg and --set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe_lite.config import Config
from caffe_lite.detection.architectures.checkout_settings import read_checkout_edits, resolve_edits
from caffe_lite.detection.recipe import configure, log_stored_settings
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights


@dataclass(frozen=True)
class UserSettings:
    """A YAML file of settings, and the KEY VALUE pairs that override it."""

    cfg_file: PathLike | None = None
    overrides: Sequence[str] = ()

    def read(self) -> Config:
        """Return these settings over the defaults, without anything that a net implies."""
        cfg = Config()
        if self.cfg_file:
            cfg.update_from_file(self.cfg_file)
        cfg.update_from_list(self.overrides)
        return cfg

    def read_over_checkout(self) -> Config:
        """Return these settings over the edited config.py of the working directory's checkout.

        This serves commands that have no net yet, so the checkout's TRAIN settings are left out.
        """
        cfg = self.read()
        if cfg.USE_CHECKOUT:
            all_edits = read_checkout_edits([])
            edits = {key: edit for key, edit in all_edits.items() if not key.startswith("TRAIN.")}
            cfg.update(resolve_edits(edits, cfg.get_assigned_values()))
        return cfg

    def configure(
        self,
        definition: NetDefinition | SolverDefinition,
        phase: int,
        weights: Weights | None = None,
        *,
        base: Config | None = None,
        recipe: Mapping[str, Any] | None = None,
    ) -> Config:
        """Return a net's settings with these on top, and log those that come from `weights`.

        The arguments are those of `recipe.configure`.
        """
        cfg = configure(definition, phase, weights, base, self.cfg_file, self.overrides, recipe)
        if weights:
            log_stored_settings(cfg, weights)
        return cfg


def get_experiment_directory(cfg: Config, dataset_name: str) -> Path:
    """Return py-faster-rcnn's default output directory, ROOT_DIR/output/EXP_DIR/`dataset_name`."""
    return Path(cfg.ROOT_DIR, "output", cfg.EXP_DIR, dataset_name)
