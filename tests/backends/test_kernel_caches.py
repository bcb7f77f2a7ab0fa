"""Kernel compilation where the default cache directory is not writable."""

import os

import pytest
from numba.core import caching

from caffe_lite.backends.cpu.jit import kernel
from caffe_lite.backends.cuda import libraries


def test_cpu_kernel_compiles_without_writable_cache(monkeypatch):
    def deny_access(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(caching.os, "makedirs", deny_access)
    assert kernel(lambda x: x + 1)(1) == 2


def test_load_cupy_caches_in_memory_without_writable_home(monkeypatch, tmp_path):
    pytest.importorskip("cupy")
    home = tmp_path / "home"
    home.touch()  # No directory can be created below a file.
    monkeypatch.setattr(os, "environ", {"HOME": str(home)})
    libraries.load_cupy()
    assert os.path.isdir(os.environ["CUPY_CACHE_DIR"])
    assert os.environ["CUPY_CACHE_IN_MEMORY"]
