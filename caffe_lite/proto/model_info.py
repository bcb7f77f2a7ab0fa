"""The JSON record that caffe_lite stores in a caffemodel. See docs/formats.md."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import msgspec
import numpy as np

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import MAX_NESTING_DEPTH
from caffe_lite.fileio.paths import PathLike, is_contained_path

INFO_VERSION = 4


@dataclass
class ModelInfo:
    """What a caffemodel records about its training. The field names are the stored JSON keys."""

    classes: list[str] = field(default_factory=list)
    """The class names, without the background."""
    box_form: Literal["folded", "normalized"] | None = None
    """Whether the box regressor predicts raw ("folded") or normalized deltas, if that is known."""
    box_means: list[float] = field(default_factory=list)
    box_stds: list[float] = field(default_factory=list)
    """The statistics of normalized deltas: four values each, or four for each class."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that testing inherits from training, by dotted key."""
    geometry: dict[str, list[str]] = field(default_factory=dict)
    """Descriptions of the anchors and the RoI pooling, which a test net must match."""
    rpn_means: list[float] = field(default_factory=list)
    rpn_stds: list[float] = field(default_factory=list)
    """Four values each if the RPN predicts normalized deltas, and otherwise empty."""
    training_images: list[str] = field(default_factory=list, repr=False)
    """The image fingerprints of each training set so far. See evaluation/training_images.py."""

    def set_box_form(self, statistics: tuple[Any, Any] | None) -> None:
        """Record the (means, stds) that normalize the head's box targets, or None if none do."""
        self.box_form = "normalized" if statistics else "folded"
        means, stds = statistics or ((), ())
        self.box_means = np.ravel(means).tolist()
        self.box_stds = np.ravel(stds).tolist()

    def add_geometry(self, component: str, description: str) -> None:
        """Add `description` to `geometry[component]`, unless it is there already."""
        descriptions = self.geometry.get(component, [])
        if description not in descriptions:
            # Shallow copies of this record share the dict, so it is replaced and not modified.
            self.geometry = self.geometry | {component: [*descriptions, description]}

    def to_json(self) -> str:
        """Serialize the record in the current format version."""
        return json.dumps({"version": INFO_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str, path: PathLike) -> "ModelInfo":
        """Parse the record stored in the file `path`. An empty text gives the defaults.

        Raises:
            CaffeError: The record is damaged, or has a later format version.
        """
        try:
            values = parse_json_record(text or "{}")
            if values.pop("version", INFO_VERSION) > INFO_VERSION:
                raise CaffeError(f"{path}: written by a newer caffe_lite; upgrade to read it")
            # msgspec would ignore these, so a damaged key would silently lose its value.
            if unknown_keys := values.keys() - {member.name for member in fields(cls)}:
                raise ValueError(f"unknown key {min(unknown_keys)!a:.80}")
            info = msgspec.convert(values, cls)
            info._validate_values()
        except (ValueError, TypeError) as error:
            raise CaffeError(
                f"{path}: the record of classes and settings is damaged: {error!s:.200}"
            ) from None
        if not is_contained_path(str(info.settings.get("EXP_DIR", ""))):
            del info.settings["EXP_DIR"]  # A weights file must not redirect the output elsewhere.
        return info

    def _validate_values(self) -> None:
        "".join(self.classes).encode(errors="surrogateescape")  # Class names become file names.
        for means, stds in ((self.box_means, self.box_stds), (self.rpn_means, self.rpn_stds)):
            if len(means) != len(stds) or len(stds) % 4:
                raise ValueError(f"{len(means)} means and {len(stds)} stds are not matching boxes")


def parse_json_record(text: str) -> dict[str, Any]:
    """Parse a stored JSON object, for `msgspec.convert` to validate.

    This uses the json module because msgspec's parser rejects NaN and lone surrogates.

    Raises:
        ValueError: The text is not a JSON object, or is nested too deeply to be copied safely.
    """
    nesting_error = ValueError(f"the JSON is nested more than {MAX_NESTING_DEPTH} levels deep")
    try:
        record = json.loads(text)
    except RecursionError:
        raise nesting_error from None
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, got {type(record).__name__}")
    containers: list[Any] = [record]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
            if isinstance(value, list | dict)
        ]
    if containers:
        raise nesting_error
    return record
