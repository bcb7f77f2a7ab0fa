"""The options file that resolves ambiguities in a dataset's annotations."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_type_hints

from caffe_lite.config.yaml_files import read_entries
from caffe_lite.errors import CaffeError

OPTIONS_FILE = "label_options.yml"


class LabelOptionsError(CaffeError):
    """An invalid options file. Unlike an invalid annotation file, it fails the entire dataset."""


@dataclass(frozen=True)
class LabelOptions:
    """The keys of label_options.yml. A value of "auto" is inferred from the data."""

    box_orientation: Literal["auto", "upright", "stored"] = "auto"
    box_scale: Literal["auto", "annotation", "image"] = "auto"
    iscrowd: Literal["auto", "crowd", "object"] = "auto"
    class_case: Literal["auto", "distinct", "merged"] = "auto"


def find_label_options(directory: Path) -> LabelOptions:
    """Read the label_options.yml in `directory`, or else in its nearest ancestor that has one."""
    directory = Path(os.path.abspath(directory))
    for candidate in (directory, *directory.parents):
        if os.path.isfile(candidate / OPTIONS_FILE):
            try:
                return _read_options(candidate / OPTIONS_FILE)
            except CaffeError as error:
                raise LabelOptionsError(str(error)) from None
    return LabelOptions()


def _read_options(path: Path) -> LabelOptions:
    choices = {key: get_args(hint) for key, hint in get_type_hints(LabelOptions).items()}
    values = {}
    for origin, key, value in read_entries(path):
        if key not in choices:
            raise CaffeError(f"{origin}: unknown key '{key}'; expected one of {', '.join(choices)}")
        if value not in choices[key]:
            raise CaffeError(
                f"{origin}: {key} must be one of {', '.join(choices[key])}, not {value!r:.80}"
            )
        values[key] = value
    return LabelOptions(**values)
