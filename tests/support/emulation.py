"""Substitution of the fakes for the libraries that the CUDA backend loads."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from caffe_lite.backends.cuda import libraries, open_gpu

from support import fake_cupy


def _make_fake_loader(name, *arguments):
    """Import lazily, so that a missing library disables its fast path as it would for a user."""
    return lambda: importlib.import_module(f"support.fake_{name}").load(*arguments)


_LOADERS = {
    "load_cupy": lambda: fake_cupy.cupy,
    "load_cublaslt": _make_fake_loader("cublaslt"),
    "load_cudnn": _make_fake_loader("cudnn", libraries.load_cudnn),
}


@contextlib.contextmanager
def emulate_cuda(cache_directory):
    """Make `open_gpu` open the emulation, with the fast paths' results in `cache_directory`."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the CPU needs g++")
    with (
        mock.patch.multiple(libraries, **_LOADERS),
        mock.patch.dict("os.environ", XDG_CACHE_HOME=str(cache_directory)),
    ):
        yield


def get_sanitizer_environment():
    """Return the environment in which the kernels run under AddressSanitizer and UBSan."""
    names = ("libasan.so", "libstdc++.so")
    paths = [subprocess.check_output(["g++", f"-print-file-name={n}"], text=True) for n in names]
    wheels = importlib.util.find_spec("nvidia").submodule_search_locations
    return os.environ | {
        # The sanitizer's dlopen loses the search path of cuDNN's sublibraries.
        "LD_LIBRARY_PATH": ":".join(str(f) for root in wheels for f in Path(root).glob("*/lib")),
        "EMULATOR_FLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "ASAN_OPTIONS": "detect_leaks=0",
        "LD_PRELOAD": " ".join(path.strip() for path in paths),
    }


def open_emulated(precision):
    with tempfile.TemporaryDirectory() as cache_directory, emulate_cuda(cache_directory):
        return open_gpu(0, precision)
