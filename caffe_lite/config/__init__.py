"""py-faster-rcnn's settings as a typed value. docs/configuration.md describes each key."""

import copy
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, Self

import numpy as np

from caffe_lite.config.settings import (
    IMAGE_MEANS_KEY,
    KEY_ALIASES,
    KEYS_BY_MATLAB_NAME,
    SECTION_NAMES,
    Section,
    Settings,
)
from caffe_lite.config.values import RequirementError, convert_image_means, convert_value
from caffe_lite.config.yaml_files import Entry, read_entries
from caffe_lite.errors import CaffeError, format_suggestion
from caffe_lite.fileio.paths import PathLike

_get_layer_settings = attrgetter(
    "MATLAB_BOXES", *(f"{name}.{key}" for name in SECTION_NAMES for key in Settings()[name])
)


@dataclass(slots=True, eq=False)
class Config(Settings):
    """All settings, with a record of where their values came from.

    A *dotted key*, such as "TRAIN.SCALES", names one setting. The `update` methods validate and
    convert values, and change nothing if they raise CaffeError. Attribute assignment does not.
    """

    _assigned_keys: set[str] = field(default_factory=set, repr=False)
    _checkout_values: dict[str, Any] = field(default_factory=dict, repr=False)
    _implied_values: dict[str, Any] = field(default_factory=dict, repr=False)

    def copy(self) -> Self:
        """Return a deep copy."""
        return copy.deepcopy(self)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting by dotted key, as numbers, strings and lists that JSON can hold."""
        return {
            key: np.array(section[name]).tolist()
            for key, (section, name) in self._locate_keys().items()
        }

    def compute_fingerprint(self) -> bytes:
        """Return a value that changes with any setting that a layer reads during a pass."""
        return pickle.dumps(_get_layer_settings(self))

    def get_changed_values(self) -> dict[str, Any]:
        """Return the part of `to_flat_dict` that differs from the defaults."""
        defaults = get_default_values()
        return {key: value for key, value in self.to_flat_dict().items() if value != defaults[key]}

    def get_assigned_values(self) -> dict[str, Any]:
        """Return the values that an `update` method set, even to the default, and other changes."""
        values = self.to_flat_dict()
        defaults = get_default_values()
        assigned = {key: value for key, value in values.items() if key in self._assigned_keys}
        return assigned | {key: value for key, value in values.items() if value != defaults[key]}

    def get_explicit_keys(self) -> set[str]:
        """Return the keys that the user set: the assigned ones that are not marked as implied."""
        values = self.get_assigned_values()
        return {key for key, value in values.items() if self._implied_values.get(key) != value}

    def get_checkout_keys(self) -> list[str]:
        """Return the keys that still have the values given to `update_from_checkout`."""
        values = self.to_flat_dict()
        return [key for key, value in values.items() if self._checkout_values.get(key) == value]

    def mark_implied(self, keys: Iterable[str]) -> None:
        """Record that the present values of `keys` were not specified by the user."""
        values = self.to_flat_dict()
        self._implied_values = {key: values[key] for key in keys}

    def update(self, settings: Mapping[str, Any], origin: str = "config") -> None:
        """Apply `settings`, by dotted key. `origin` names their source in error messages."""
        self._apply_entries(Entry(origin, key, value) for key, value in settings.items())

    def update_from_checkout(self, settings: Mapping[str, Any]) -> None:
        """Apply the values from a checkout's source files, given in the form of `to_flat_dict`."""
        self.update(settings)
        self._checkout_values |= settings

    def update_from_file(self, path: PathLike) -> None:
        """Apply a YAML file in py-faster-rcnn's format."""
        self._apply_entries(read_entries(path))

    def update_from_list(self, arguments: Sequence[Any]) -> None:
        """Apply alternating keys and values, as `--set` takes them."""
        if len(arguments) % 2:
            text = " ".join(map(str, arguments))
            raise CaffeError(f"--set takes KEY VALUE pairs, but got an odd number: {text}")
        pairs = zip(arguments[::2], arguments[1::2])
        self._apply_entries(Entry("--set", key, value) for key, value in pairs)

    def _locate_keys(self) -> dict[str, tuple[Section, str]]:
        """Return the section and the attribute name of each dotted key."""
        locations: dict[str, tuple[Section, str]] = {}
        for name in self:
            if name in SECTION_NAMES:
                locations |= {f"{name}.{key}": (self[name], key) for key in self[name]}
            else:
                locations[name] = (self, name)
        return locations

    def _apply_entries(self, entries: Iterable[Entry]) -> None:
        locations = self._locate_keys()
        converted = {}
        for origin, written_key, value in entries:
            key = KEY_ALIASES.get(written_key, written_key)
            try:
                if key == IMAGE_MEANS_KEY:
                    converted["PIXEL_MEANS"] = convert_image_means(value)
                elif key in locations:
                    converted[key] = convert_value(*locations[key], value)
                else:
                    hint = _suggest_key(key, [*locations, IMAGE_MEANS_KEY])
                    raise CaffeError(f"{origin}: {key} is not a valid config key.{hint}")
            except RequirementError as error:
                raise CaffeError(f"{origin}: {key} must be {error}, not {value!r:.200}") from None
        for key, value in converted.items():
            section, name = locations[key]
            section[name] = value
        self._assigned_keys.update(converted)


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    if key in KEYS_BY_MATLAB_NAME:
        return f" For the MATLAB release's RPN setting, use {KEYS_BY_MATLAB_NAME[key]}."
    return format_suggestion(key, valid_keys)


@cache
def get_default_values() -> dict[str, Any]:
    """Return `to_flat_dict` of the defaults. Callers share the result, and must not modify it."""
    return Config().to_flat_dict()


def format_setting(value: Any) -> str:
    """Return a value from `Config.to_flat_dict` as text that is short enough for a message."""
    if np.ndim(value) == 3 and np.size(value) > 3:
        return f"a mean image of {len(value[0])}x{len(value)} pixels"
    return str(value)


cfg = Config()
"""The process-wide settings. A net that is given no others takes a copy of these."""


def cfg_from_file(path: PathLike) -> None:
    """Apply a YAML file to the process-wide `cfg`."""
    cfg.update_from_file(path)


def cfg_from_list(arguments: Sequence[Any]) -> None:
    """Apply alternating keys and values to the process-wide `cfg`."""
    cfg.update_from_list(arguments)
