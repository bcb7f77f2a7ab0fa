"""Running a pycaffe script unchanged, with `caffe` and py-faster-rcnn's modules provided."""

import logging
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caffe_lite import config
from caffe_lite.detection.architectures.checkout_settings import read_checkout_edits, resolve_edits
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.python_import import (
    format_porting_hint,
    install_module_aliases,
    use_own_modules,
)

log = logging.getLogger("caffe_lite")

_GLOG_LEVELS = {"0": logging.INFO, "1": logging.WARNING}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class ScriptError(Exception):
    """An exception that a script did not handle. The message is its formatted traceback."""


def run_script(path: str, arguments: Sequence[str]) -> None:
    """Run the script at `path` as `__main__`, with `arguments` in `sys.argv`.

    This permanently changes the process: its module aliases, `sys.path`, settings and log.

    Raises:
        CaffeError: The script cannot be read.
        ScriptError: The script has raised an exception.
    """
    read_bytes(path)  # A missing file must not look like an exception of the script.
    # Like Caffe's, the log goes to standard error and obeys glog's variable.
    log.handlers = [logging.StreamHandler()]
    glog_level = os.environ.get("GLOG_minloglevel", "0")  # noqa: SIM112
    log.setLevel(_GLOG_LEVELS.get(glog_level, logging.ERROR))
    sys.argv = _prepare_process((), [path, *arguments])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:
        raise ScriptError(_format_traceback(error, path)) from error


def _prepare_process(user_modules: tuple[str, ...], argv: list[str]) -> list[str]:
    use_own_modules(*user_modules)
    process_defaults.is_pycaffe_script = True
    install_module_aliases()
    # A net reports the edits that have no value, unless the script has set those keys by then.
    edits = read_checkout_edits(argv[:1])
    valid_edits = {key: edit for key, edit in edits.items() if not edit.error}
    config.cfg.update_from_checkout(resolve_edits(valid_edits, ()))
    return _PreparingArgv(argv)


class _PreparingArgv(list[str]):
    """A `sys.argv` that prepares the process in which it is unpickled.

    A spawned multiprocessing worker unpickles `sys.argv` before it imports the script, which is
    the only opportunity to install the module aliases there.
    """

    def __reduce__(self) -> Any:
        return _prepare_process, (process_defaults.user_modules, list(self))


def _format_traceback(error: Exception, script_path: str) -> str:
    """Format `error` from the script's first frame on, with a porting hint if one applies."""
    summary = traceback.TracebackException.from_exception(error)
    filenames = [frame.filename for frame in summary.stack]
    first_index = filenames.index(script_path) if script_path in filenames else len(filenames)
    frames = summary.stack[first_index:]
    if isinstance(error, CaffeError):  # The message is complete without caffe_lite's frames.
        frames = [
            frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE_DIRECTORY)
        ]
    summary.stack[:] = frames
    return "".join(summary.format()).rstrip() + format_porting_hint(error)
