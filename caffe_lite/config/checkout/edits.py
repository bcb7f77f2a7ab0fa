"""The location of a checkout's source files, and the record of one edit in them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe_lite.config import Config
from caffe_lite.config.checkout.constant_folding import Unresolved
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike, is_contained_path

CONFIG_FILE = Path("lib/fast_rcnn/config.py")
ANCHORS_FILE = Path("lib/rpn/generate_anchors.py")


@dataclass(frozen=True)
class Edit:
    """A difference from the stock source: a setting's value, or the reason that it has none."""

    origin: str
    """The file and line."""
    value: Any = None
    error: str | None = None


Edits = dict[str, Edit]
"""Edits by dotted key. An error that concerns a whole file has that file's name as its key."""


def find_checkout(paths: Iterable[PathLike]) -> Path | None:
    """Return the checkout around the first of `paths`, or the working directory, that has one."""
    for path in (*paths, "."):
        absolute_path = Path(os.path.abspath(path))
        for root in (absolute_path, *absolute_path.parents):
            if os.path.isfile(root / CONFIG_FILE) or os.path.isfile(root / ANCHORS_FILE):
                return root
    return None


def get_module_path(root: Path, module: str) -> Path:
    """Return the source file of `module`, such as rpn.proposal_layer, in the checkout `root`."""
    return root / "lib" / f"{module.replace('.', '/')}.py"


def make_edit(key: str, value: Any, origin: str) -> Edit:
    """Convert `value` to the form of `Config.to_flat_dict`, or record why `key` cannot take it."""
    if isinstance(value, Unresolved):
        return Edit(origin, error=f"{key} is {value.text}, which is not a constant")
    if key == "EXP_DIR" and not is_contained_path(str(value)):
        return Edit(origin, error=f"EXP_DIR must be a directory within output/, not {value!r}")
    cfg = Config()
    try:
        cfg.update({key: int(value) if isinstance(value, bool) else value}, origin)
    except CaffeError as error:
        return Edit(origin, error=str(error).removeprefix(f"{origin}: "))
    return Edit(origin, cfg.to_flat_dict()[key])
