"""The settings that a user has edited in the py-faster-rcnn checkout around a net or a script."""

import logging
import sys
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from caffe_lite.config import Config, format_setting
from caffe_lite.config.checkout.anchors import ANCHOR_MODULES, read_anchor_edits
from caffe_lite.config.checkout.config_file import read_config_file
from caffe_lite.config.checkout.edits import CONFIG_FILE, Edit, Edits, find_checkout
from caffe_lite.config.checkout.formulas import LAYER_MODULES, find_edited_formulas
from caffe_lite.config.yaml_files import parse_param_str
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TRAIN
from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.module_search import is_user_module

log = logging.getLogger("caffe_lite")

_CONFIGURED_TYPES = ("Python", "Proposal", "ROIPooling", "ROIAlign", "PSROIPooling")
"""A net without any of these layer types does not depend on py-faster-rcnn's settings."""


def read_net_edits(
    definition: NetDefinition, phase: int, solver_paths: Sequence[PathLike] = ()
) -> Edits:
    """Return the edits in the checkout around the net, its solver or the working directory."""
    specs = [spec for spec, _ in definition.select_layers(phase)]
    if not any(spec.type in _CONFIGURED_TYPES for spec in specs):
        return {}
    param_strs = {
        python.module: parse_param_str(python.param_str)
        for python in (spec.python_param for spec in specs)
        if python.module in LAYER_MODULES and not is_user_module(python.module)
    }
    edits = read_checkout_edits([definition.location.path, *solver_paths], param_strs)
    return {
        key: edit
        for key, edit in edits.items()
        if phase == TRAIN or not (edit.error and key.startswith("TRAIN."))
    }


def read_checkout_edits(
    paths: Sequence[PathLike], param_strs: dict[str, dict[str, Any]] | None = None
) -> Edits:
    """Return the edits in the checkout around `paths`; with `param_strs`, also of the layers."""
    if not (root := find_checkout(paths)):
        return {}
    try:
        cfg, edits = read_config_file(root)
        if process_defaults.is_pycaffe_script and is_user_module("fast_rcnn.config"):
            edits = {}  # The script executes that file, and `sync_script_config` reads the result.
        layers = param_strs or {}
        anchor_layers = {module: layers[module] for module in layers if module in ANCHOR_MODULES}
        edits |= find_edited_formulas(root, layers)
        return edits | read_anchor_edits(root, cfg, anchor_layers)
    except CaffeError as error:
        return {CONFIG_FILE.name: Edit(str(root), error=str(error).removeprefix(f"{root}/"))}
    except RecursionError:
        return {CONFIG_FILE.name: Edit(str(root), error="a source file is nested too deeply")}


def resolve_edits(edits: Edits, overridden_keys: Collection[str]) -> dict[str, Any]:
    """Log and return the edits' values, or raise a CaffeError that lists those without one.

    Edits of `overridden_keys` are neither logged nor returned, and need no value.
    """
    edits = {key: edit for key, edit in edits.items() if key not in overridden_keys}
    if errors := [f"  {edit.origin}: {edit.error}" for edit in edits.values() if edit.error]:
        heading = "these edits of the py-faster-rcnn checkout cannot be applied:"
        advice = (
            "Write each as a literal, or give its value with --set KEY VALUE. To ignore the "
            "checkout's source files, --set USE_CHECKOUT False"
        )
        raise CaffeError("\n".join([heading, *errors, advice]))
    for key, edit in edits.items():
        _log_once(f"Using {key} {format_setting(edit.value)} from {edit.origin}")
    return {key: edit.value for key, edit in edits.items()}


def log_ignored_edits(keys: Collection[str], snapshot_path: str) -> None:
    """Log that the edits of `keys` do not apply to a snapshot that was trained without them."""
    if keys:
        _log_once(
            f"{snapshot_path} was trained without the checkout's edits, and runs as it was trained "
            f"(ignored: {format_list(keys)}). To apply them, --set USE_CHECKOUT True"
        )


def apply_checkout_edits(cfg: Config, definition: NetDefinition, phase: int) -> None:
    """Apply the net's checkout to the keys of `cfg` that have not been set."""
    if cfg.USE_CHECKOUT and (edits := read_net_edits(definition, phase)):
        cfg.update_from_checkout(resolve_edits(edits, cfg.get_assigned_values()))


def sync_script_config(cfg: Config) -> None:
    """Copy the known keys into `cfg` from the script's own `fast_rcnn.config`, if it has one."""
    script_cfg = getattr(sys.modules.get("fast_rcnn.config"), "cfg", cfg)
    if script_cfg is cfg:
        return
    script_values = dict(script_cfg)
    for section in ("TRAIN", "TEST"):
        for key, value in dict(script_values.get(section, {})).items():
            script_values[f"{section}.{key}"] = value
    changed_values = {
        key: script_values[key]
        for key, current in cfg.to_flat_dict().items()
        if key in script_values and np.array(script_values[key]).tolist() != current
    }
    cfg.update(changed_values, "fast_rcnn.config")


@cache
def _log_once(message: str) -> None:
    log.info("%s", message)
