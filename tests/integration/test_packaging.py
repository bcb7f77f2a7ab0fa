"""The built wheel, used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.paths import REPOSITORY_ROOT

pytest.importorskip("build")


def build_wheel(directory):
    source = directory / "source"
    for name in ("caffe_lite", "layers", "models"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY_ROOT / name, source / name, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory]
    subprocess.run([*command, source], check=True, capture_output=True)
    return next(directory.glob("*.whl"))


def copy_kernel_cache(site_directory):
    """Reuse the compiled kernels, except the optimizer's, so that the demo compiles only those."""
    cache_path = "caffe_lite/backends/cpu/kernels/__pycache__"
    if (REPOSITORY_ROOT / cache_path).is_dir():
        ignore = shutil.ignore_patterns("*.pyc", "*.tmp.*", "optimizer.*")
        shutil.copytree(REPOSITORY_ROOT / cache_path, site_directory / cache_path, ignore=ignore)


@pytest.mark.usefixtures("trained_weights")  # Training fills the kernel cache.
def test_wheel_runs_demo_without_checkout(tmp_path):
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        names = wheel.namelist()
        wheel.extractall(site_directory)
    assert {name.split("/")[0].split("-")[0] for name in names} == {"caffe_lite"}
    assert "caffe_lite/backends/cuda/kernels/common.cuh" in names

    copy_kernel_cache(site_directory)
    command = [sys.executable, "-m", "caffe_lite", "demo", "--iters", "20", "--cpu"]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert f"Training {site_directory / 'caffe_lite' / '_models'}" in output
    assert "Mean AP = " in output
    assert output.count("Compiling CPU kernels") == 1
    assert (tmp_path / "output/demo/detections/detections.json").exists()
