"""The extra that `make` installs for the NVIDIA cards of a machine."""

import os
import re
import shutil
import subprocess

import pytest

from support.paths import REPOSITORY_ROOT

FAKE_NVIDIA_SMI = """#!/bin/sh
case "$*" in
  *compute_cap*) printf '%s\\n' {capabilities} ;;
  *) echo '| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: {version} |' ;;
esac
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("version", "capabilities", "expected_target"),
    [
        ("13.0", "9.0", ".[cuda13]"),
        ("13.0", "7.5", ".[cuda13]"),
        ("13.1", "12.0", ".[cuda13]"),
        ("13.0", "7.0", ".[cuda12]"),
        ("13.0", "8.6 6.1", ".[cuda12]"),
        ("12.4", "8.6", ".[cuda12]"),
        ("11.4", "3.7", "."),
    ],
)
def test_make_chooses_extra_by_driver_and_compute_capability(
    tmp_path, version, capabilities, expected_target
):
    program = tmp_path / "nvidia-smi"
    program.write_text(FAKE_NVIDIA_SMI.format(version=version, capabilities=capabilities))
    program.chmod(0o755)
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path / 'venv'}"]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    recipe = subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, text=True)
    assert re.findall(r"--editable '(.*)'", recipe) == [expected_target]
