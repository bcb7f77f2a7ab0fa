"""Importing users' modules, and providing the `caffe` and `fast_rcnn` modules that they import."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.module_search import is_user_module, locate_module, warn_if_shadowed

_OVERRIDING_ALIASES = {
    "caffe": "caffe_lite",
    "caffe.classifier": "caffe_lite.pycaffe.classifier",
    "caffe.draw": "caffe_lite.draw",
    "caffe.io": "caffe_lite.pycaffe.io",
    "caffe.net_spec": "caffe_lite.pycaffe.net_spec",
    "caffe.proto": "caffe_lite.proto",
    "caffe.proto.caffe_pb2": "caffe_lite.proto.caffe_pb2",
    "fast_rcnn.config": "caffe_lite.pycaffe.py_faster_rcnn.config",
    "fast_rcnn.nms_wrapper": "caffe_lite.pycaffe.py_faster_rcnn.nms_wrapper",
    "fast_rcnn.test": "caffe_lite.pycaffe.py_faster_rcnn.test",
}
"""These take precedence over the user's files, which need Python 2 or a compiled Caffe."""

_FALLBACK_ALIASES = {
    "_init_paths": None,
    "fast_rcnn": None,
    "fast_rcnn.bbox_transform": "caffe_lite.pycaffe.py_faster_rcnn.bbox_transform",
    "utils": None,
    "utils.timer": "caffe_lite.pycaffe.py_faster_rcnn.timer",
}
"""These apply only if the user has no such module. None gives an empty package."""


_directories_added_to_path: set[str] = set()


def use_own_modules(*names: str) -> None:
    """Use the user's modules or packages with these names instead of the built-in ones."""
    process_defaults.user_modules += names


def import_user_module(module: str, directories: Sequence[str]) -> ModuleType:
    """Import `module` from `sys.path`, or else from the first of `directories` that has it.

    Raises:
        ImportError: Another net has loaded a different file under the same module name.
    """
    install_module_aliases()
    importlib.invalidate_caches()
    location = locate_module(module, [*sys.path, *directories])
    if location and location.search_directory not in sys.path:
        sys.path.append(location.search_directory)  # The module may import its siblings.
        _directories_added_to_path.add(location.search_directory)
    elif location and location.search_directory in _directories_added_to_path:
        intended = locate_module(module, directories)
        if intended and intended != location:
            raise ImportError(
                f"another net has loaded {location.file} under that name; rename {intended.file}"
            )
    return importlib.import_module(module)


def format_porting_hint(error: Exception) -> str:
    """Return an extra message line if `error` is typical of code from Caffe's time, or else ""."""
    if isinstance(error, SyntaxError) or "'xrange'" in str(error):
        return "\nIf this code is Python 2, port it to Python 3"
    if "argument: 'Loader'" in str(error):
        return "\nUse yaml.safe_load in place of yaml.load"
    return ""


def install_module_aliases() -> None:
    """Make `caffe`, `fast_rcnn.config` and the other aliases importable in this process."""
    if _OVERRIDING_FINDER not in sys.meta_path:
        sys.meta_path[:] = [_OVERRIDING_FINDER, *sys.meta_path, _FALLBACK_FINDER]


class _AliasFinder:
    """A finder and loader that resolves a module name to one of caffe_lite's modules.

    It does not derive from the classes of `importlib.abc`, which is slow to import.
    """

    def __init__(self, aliases: Mapping[str, str | None], *, shadows_user_files: bool) -> None:
        self._aliases = aliases
        self._shadows_user_files = shadows_user_files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if is_user_module(name):
            return None
        if name in self._aliases:
            if self._shadows_user_files and name.startswith("fast_rcnn."):
                warn_if_shadowed(name)
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name.startswith("caffe."):  # Python would load a second copy of a caffe_lite module.
            raise ModuleNotFoundError(f"caffe_lite does not provide {name}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create a default module."""

    def exec_module(self, module: ModuleType) -> None:
        if target := self._aliases[module.__name__]:
            sys.modules[module.__name__] = importlib.import_module(target)
        else:
            module.__path__ = _DynamicPackagePath(module.__name__)


class _DynamicPackagePath(list[str]):
    """An empty package's `__path__`. It tracks `sys.path`, where the user's package may appear."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __iter__(self) -> Iterator[str]:
        return (os.path.join(directory, self._package) for directory in sys.path)


_OVERRIDING_FINDER = _AliasFinder(_OVERRIDING_ALIASES, shadows_user_files=True)
_FALLBACK_FINDER = _AliasFinder(_FALLBACK_ALIASES, shadows_user_files=False)
