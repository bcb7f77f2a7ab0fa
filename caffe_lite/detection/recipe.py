"""The settings for a net and its weights, merged from all sources so that --cfg is optional."""

import logging
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from caffe_lite.config import Config, format_setting, get_default_values
from caffe_lite.config.checkout.edits import CONFIG_FILE, Edits
from caffe_lite.detection.architectures.checkout_settings import (
    log_ignored_edits,
    read_net_edits,
    resolve_edits,
)
from caffe_lite.detection.architectures.implied_settings import (
    HYPERPARAMETER_KEYS,
    infer_implied_settings,
)
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.detection.architectures.registry import identify_architecture
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights

log = logging.getLogger("caffe_lite")

SettingValues = dict[str, Any]
"""Values by dotted key, in the form of `Config.to_flat_dict`."""

_PREPROCESSING_KEYS = (
    "TEST.SCALES",
    "TEST.MAX_SIZE",
    "TEST.SCALE_MULTIPLE_OF",
    "PIXEL_MEANS",
    "PIXEL_STDS",
    "PIXEL_RANGE",
    "ANTIALIAS",
    "MATLAB_BOXES",
)
_STORED_PREFIXES = (
    *_PREPROCESSING_KEYS,
    "TEST.",
    "TRAIN.SCALE",
    "TRAIN.MAX_SIZE",
    "EXP_DIR",
    "ANCHOR_",
)
"""The prefixes of the keys that a snapshot stores."""
_UNSTORED_KEYS = (
    "TEST.PROPOSAL_METHOD",  # It belongs to the data: a stored `gt` would inflate every score.
    "TEST.AGNOSTIC",  # This key and the next belong to the test net.
    "TEST.HAS_ATTRIBUTES",
)
_UNLOGGED_KEYS = ("EXP_DIR", "TEST.HAS_RPN", "TEST.PROPOSAL_METHOD")
_CHECKOUT_KEYS_ENTRY = "checkout_keys"
"""Among the stored settings, the list of the TEST keys whose values came from a checkout.
It is absent if training ignored checkouts: with USE_CHECKOUT False, or before format version 4."""
_BATCH_KEYS = ("TRAIN.IMS_PER_BATCH", "TRAIN.BATCH_SIZE")
"""Where a net implies these, py-faster-rcnn's YAML files set them too, overriding config.py."""


def configure(
    definition: NetDefinition | SolverDefinition,
    phase: int,
    weights: Weights | None = None,
    base: Config | None = None,
    cfg_file: PathLike | None = None,
    overrides: Sequence[str] = (),
    recipe: Mapping[str, Any] | None = None,
    *,
    use_checkout: bool = True,
) -> Config:
    """Return the settings for running a net in `phase`.

    Each source overrides those before it:

    1. The defaults.
    2. The settings that the net implies.
    3. The settings that `weights` store.
    4. `recipe`, the calling command's own values by dotted key.
    5. If `use_checkout`, the edits in the py-faster-rcnn checkout around the net.
    6. The user's: the solver's `cfg` file, the assigned values of `base`, the YAML file
       `cfg_file`, and the KEY VALUE pairs in `overrides`.

    The result's `get_explicit_keys` are those from sources 4 and 6.
    """
    net = definition.net if isinstance(definition, SolverDefinition) else definition
    uses_py_faster_rcnn_config = identify_architecture(net, phase).uses_py_faster_rcnn_config
    tested_weights = weights if weights and phase == TEST else Weights([])

    solver_settings = _read_solver_settings(definition)
    file_settings = _read_settings_file(cfg_file)
    override_settings = _parse_overrides(overrides)
    base = base or Config()
    requested_keys = {*solver_settings, *base.get_assigned_values(), *file_settings}
    requested_keys.update(override_settings)
    skips_edits = ignores_checkout(tested_weights.info) and "USE_CHECKOUT" not in requested_keys
    base_settings = _get_base_settings(base, tested_weights.info, skips_edits)
    user_sources = [solver_settings, base_settings, file_settings, override_settings]
    user_settings = {key: value for source in user_sources for key, value in source.items()}

    implied = _get_implied_settings(net, phase, weights)
    if uses_py_faster_rcnn_config and "TRAIN.HAS_RPN" in file_settings:
        # Only py-faster-rcnn needs that key, so the file is a complete recipe over the defaults.
        implied |= {key: get_default_values()[key] for key in HYPERPARAMETER_KEYS if key in implied}
    stored = _get_stored_settings(net, phase, weights) if weights else {}
    recipe_settings = _convert_settings(recipe or {}).get_assigned_values()

    edits: Edits = {}
    if use_checkout and uses_py_faster_rcnn_config and user_settings.get("USE_CHECKOUT", True):
        edits = _read_applicable_edits(definition, phase, implied, tested_weights.info)
    if skips_edits:
        keys = [key for key in edits if not key.startswith("TRAIN.") and key not in user_settings]
        log_ignored_edits(keys, tested_weights.origin)
        edits = {}
    checkout_settings = resolve_edits(edits, user_settings)

    cfg = _merge_sources(
        implied,
        [stored, recipe_settings, checkout_settings, *user_sources],
        pinned_keys=_convert_settings(checkout_settings).get_changed_values(),
    )
    values = cfg.to_flat_dict()
    cfg.update_from_checkout(
        {key: edit.value for key, edit in edits.items() if values[key] == edit.value}
    )
    inferred_keys = {*implied, *stored}.difference(recipe_settings).union(checkout_settings)
    cfg.mark_implied(inferred_keys.difference(user_settings))
    return cfg


def infer_phase(definition: NetDefinition) -> int:
    """Return TRAIN for a net that has a loss or a target layer, or else TEST."""
    return TRAIN if NetOutline(definition, TRAIN).has_training_layers else TEST


def get_settings_to_store(cfg: Config) -> SettingValues:
    """Return the settings that a snapshot records, as defaults for testing or further training."""
    settings = {key: value for key, value in cfg.get_assigned_values().items() if _is_stored(key)}
    if cfg.USE_CHECKOUT:
        checkout_keys = [key for key in cfg.get_checkout_keys() if key.startswith("TEST.")]
        settings[_CHECKOUT_KEYS_ENTRY] = checkout_keys
    return settings


def ignores_checkout(info: ModelInfo) -> bool:
    """Return whether `info` describes a snapshot whose training did not read checkouts."""
    return _is_snapshot(info) and _CHECKOUT_KEYS_ENTRY not in info.settings


def log_stored_settings(cfg: Config, weights: Weights | None) -> None:
    """Log the settings that `weights` store and that `cfg` uses."""
    stored = weights.info.settings if weights else {}
    values = cfg.to_flat_dict()
    descriptions = [
        f"{key} {format_setting(value)}"
        for key, value in stored.items()
        if key in values and values[key] == value and key not in _UNLOGGED_KEYS
    ]
    if descriptions:
        log.info("Settings that the weights were trained with: %s", ", ".join(descriptions))


def warn_of_changed_preprocessing(definition: NetDefinition, weights: Weights, cfg: Config) -> None:
    """Warn of each setting in `cfg` that preprocesses images otherwise than `weights` expect."""
    if not weights.info.classes:  # Only the trainer's snapshots record their settings.
        return
    implied = _get_implied_settings(definition, TEST, weights)
    stored = _get_stored_settings(definition, TEST, weights)
    expected = _merge_sources(implied, [stored]).to_flat_dict()
    actual = cfg.to_flat_dict()
    for key in _PREPROCESSING_KEYS:
        if actual[key] != expected[key]:
            log.warning(
                "%s is %s, but the weights were made for %s",
                key,
                format_setting(actual[key]),
                format_setting(expected[key]),
            )


def _convert_settings(settings: Mapping[str, Any], origin: str = "config") -> Config:
    cfg = Config()
    cfg.update(settings, origin)
    return cfg


def _read_settings_file(path: PathLike | None) -> SettingValues:
    if path is None:
        return {}
    cfg = Config()
    cfg.update_from_file(path)
    return cfg.get_assigned_values()


def _read_solver_settings(definition: NetDefinition | SolverDefinition) -> SettingValues:
    if isinstance(definition, SolverDefinition) and definition.message.cfg:
        return _read_settings_file(definition.resolve_path(definition.message.cfg))
    return {}


def _parse_overrides(overrides: Sequence[str]) -> SettingValues:
    cfg = Config()
    cfg.update_from_list(overrides)
    return cfg.get_assigned_values()


def _get_base_settings(base: Config, tested_info: ModelInfo, skips_edits: bool) -> SettingValues:
    """Return the values of `base`, without the checkout's edits that must not reach the weights."""
    settings = base.get_assigned_values()
    for key in base.get_checkout_keys():
        if skips_edits or _is_fixed_by_training(key, tested_info):
            settings.pop(key, None)
    return settings


def _get_implied_settings(net: NetDefinition, phase: int, weights: Weights | None) -> SettingValues:
    implied = infer_implied_settings(net, phase)
    if weights and weights.info.classes and "PIXEL_MEANS" in implied:
        # A trainer's snapshot that stores no means was trained with the default ones.
        implied["PIXEL_MEANS"] = get_default_values()["PIXEL_MEANS"]
    return implied


def _get_stored_settings(net: NetDefinition, phase: int, weights: Weights) -> SettingValues:
    settings = {key: value for key, value in weights.info.settings.items() if _is_stored(key)}
    cfg = _convert_settings(settings, weights.origin)
    if NetOutline(net, phase).has_rpn:  # An RPN cannot use a Fast R-CNN net's image pyramid.
        cfg.TEST.SCALES = (statistics.median_high(cfg.TEST.SCALES),)
    return cfg.get_assigned_values()


def _read_applicable_edits(
    definition: NetDefinition | SolverDefinition,
    phase: int,
    implied: SettingValues,
    tested_info: ModelInfo,
) -> Edits:
    """Return the checkout's edits, except those that the net or the tested weights override."""
    if isinstance(definition, SolverDefinition):
        edits = read_net_edits(definition.net, phase, [definition.location.path])
    else:
        edits = read_net_edits(definition, phase)
    implied_batch_keys = implied.keys() & _BATCH_KEYS
    return {
        key: edit
        for key, edit in edits.items()
        if key not in implied_batch_keys and not _is_fixed_by_training(key, tested_info)
    }


def _merge_sources(
    implied: SettingValues, sources: Iterable[SettingValues], pinned_keys: Collection[str] = ()
) -> Config:
    """Apply `sources` in order over `implied`.

    A source that changes only the size of training images sets the test size too, unless that is
    among `pinned_keys`.
    """
    cfg = _convert_settings(implied)
    for source in sources:
        test_sizes = _derive_test_sizes(source, cfg)
        cfg.update({key: size for key, size in test_sizes.items() if key not in pinned_keys})
        cfg.update(source)
    return cfg


def _derive_test_sizes(source: SettingValues, cfg: Config) -> SettingValues:
    """Return the TEST sizes that correspond to the TRAIN sizes that `source` changes in `cfg`."""
    sizes: SettingValues = {}
    scales = source.get("TRAIN.SCALES")
    if scales is not None and scales != list(cfg.TRAIN.SCALES):
        sizes["TEST.SCALES"] = [statistics.median_high(scales)]
    for name in ("MAX_SIZE", "SCALE_MULTIPLE_OF"):
        value = source.get(f"TRAIN.{name}")
        if value is not None and value != cfg.TRAIN[name]:
            sizes[f"TEST.{name}"] = value
    return sizes


def _is_fixed_by_training(key: str, info: ModelInfo) -> bool:
    """Return whether a checkout's edit of `key` would contradict how the weights were trained.

    A TEST key that the weights store from a YAML file or --set overrides the checkout, as it did
    in training. One that they store from a checkout follows a later edit.
    """
    if not _is_snapshot(info):
        return False
    if key.startswith("TEST."):
        checkout_keys = info.settings.get(_CHECKOUT_KEYS_ENTRY)
        is_from_checkout = isinstance(checkout_keys, list) and key in checkout_keys
        return key in info.settings and not is_from_checkout
    is_edited_formula = key.endswith(".py") and key != CONFIG_FILE.name
    return _is_stored(key) or is_edited_formula


def _is_snapshot(info: ModelInfo) -> bool:
    """Return whether the trainer wrote the weights, which then record their settings."""
    return bool(info.classes or info.settings)


def _is_stored(key: str) -> bool:
    return key.startswith(_STORED_PREFIXES) and key not in _UNSTORED_KEYS
