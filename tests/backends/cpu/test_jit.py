"""Cached kernels agree with the Python code that lays out their arrays."""

import shutil
import subprocess
import sys

import pytest
from numba import config
from numba.core import codegen

from caffe_lite.backends.cpu import jit

KERNEL_SOURCE = """
from kernels.constants import WIDTH
from jit import kernel

@kernel
def get_width():
    return WIDTH
"""


def test_kernel_is_recompiled_when_imported_constant_changes(tmp_path):
    shutil.copy(jit.__file__, tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/caller.py").write_text(KERNEL_SOURCE)
    command = [sys.executable, "-c", "from kernels import caller; print(caller.get_width())"]
    for width in (64, 128):
        (tmp_path / "kernels/constants.py").write_text(f"WIDTH = {width}")
        assert int(subprocess.check_output(command, cwd=tmp_path)) == width


@pytest.mark.parametrize(
    ("configured_features", "expected"),
    [(None, "+avx512f"), ("", "")],
    ids=["default", "NUMBA_CPU_NAME=generic"],
)
def test_get_cpu_features_prefers_numba_setting_to_host(configured_features, expected, monkeypatch):
    monkeypatch.setattr(codegen, "get_host_cpu_features", lambda: "+avx512f")
    monkeypatch.setattr(config, "CPU_FEATURES", configured_features)
    assert jit.get_cpu_features() == expected
