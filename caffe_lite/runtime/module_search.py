"""Finding the modules of users' Python layers, without running any of their code."""

import importlib.util
import logging
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import NamedTuple

from caffe_lite.runtime.defaults import process_defaults

log = logging.getLogger("caffe_lite")


class ModuleLocation(NamedTuple):
    """A module's file, and the directory of the search path under which it lies."""

    file: str
    search_directory: str


def is_user_module(module: str) -> bool:
    """Return whether `use_own_modules` has named `module` or a package that contains it."""
    return any(f"{module}.".startswith(f"{name}.") for name in process_defaults.user_modules)


def list_module_directories(prototxt_path: str) -> list[str]:
    """Return the directories to search after `sys.path`. py-faster-rcnn's layers are in lib/."""
    return [os.path.abspath(path) for path in (os.path.dirname(prototxt_path), ".", "lib")]


def locate_module(module: str, directories: Sequence[str]) -> ModuleLocation | None:
    """Find a module's file without importing its parent packages, which would run their code."""
    for directory in directories:
        spec = None
        search_path = [directory]
        for component in module.split("."):
            spec = PathFinder.find_spec(component, search_path)
            search_path = list(spec.submodule_search_locations or ()) if spec else []
        if spec and spec.origin:
            return ModuleLocation(spec.origin, directory)
    return None


def is_importable(module: str, directories: Sequence[str]) -> bool:
    """Return whether `module` exists on `sys.path` or in `directories`, without running it."""
    if module in sys.modules or locate_module(module, [*sys.path, *directories]):
        return True
    # An editable install has its own finder. Asking for the top-level package imports nothing.
    package = module.partition(".")[0]
    if not package.isidentifier() or package in sys.modules:
        return False
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and not locate_module(package, sys.path))


def warn_if_shadowed(module: str, directories: Sequence[str] = ()) -> None:
    """Warn, once, if the user has a file for a module whose built-in version is being used."""
    if location := locate_module(module, [*sys.path, *directories]):
        _warn_about_shadowed_file(module, location.file)


@cache
def _warn_about_shadowed_file(module: str, path: str) -> None:
    log.warning(
        "the built-in %(module)s is used, not %(path)s. To use that file, give --own %(module)s, "
        "or call caffe_lite.use_own_modules(%(module)r)",
        {"module": module, "path": path},
    )
