"""Tests of command dispatch, of the scripts, and of the handling of standard output."""

import pkgutil
import runpy
import subprocess
import sys

import pytest

from caffe_lite.cli import commands
from caffe_lite.cli.main import COMMAND_SUMMARIES, main

from support.detectors import get_train_arguments
from support.paths import REPOSITORY_ROOT

HEAVY_MODULES = {"cupy", "cv2", "h5py", "jinja2", "numba", "scipy", "tqdm"}


def list_imported_modules(*arguments):
    """Run the program in a new process, and return the names of the modules that it imported."""
    code = (
        "import atexit, sys; from caffe_lite.cli.main import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); sys.exit(main())"
    )
    command = [sys.executable, "-c", code, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_command_summaries_list_every_command_module():
    module_names = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert {name.replace("-", "_") for name in COMMAND_SUMMARIES} == module_names


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_command_prints_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: caffe-lite {command} ")


def test_help_imports_no_command_and_no_heavy_module():
    assert not list_imported_modules("--help") & {*HEAVY_MODULES, "caffe_lite.cli.commands"}


def test_inspect_imports_no_heavy_module_solver_or_dataset():
    prototxt = "models/pascal_voc/VGG16/faster_rcnn_end2end/train.prototxt"
    unneeded_modules = {*HEAVY_MODULES, "caffe_lite.solver.solver", "caffe_lite.datasets"}
    assert not list_imported_modules("inspect", prototxt) & unneeded_modules


@pytest.mark.parametrize(("script", "flag"), [("reval", "--matlab"), ("eval_recall", "--rpn-file")])
def test_script_accepts_flags_of_py_faster_rcnn(monkeypatch, capsys, script, flag):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(REPOSITORY_ROOT / f"scripts/{script}.py", run_name="__main__")
    assert flag in capsys.readouterr().out


def test_training_continues_after_reader_closes_standard_output(shapes_directory, tmp_path):
    command = [sys.executable, "-m", "caffe_lite", "train", *get_train_arguments(shapes_directory)]
    command += ["--iters", "3", "--output", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert (tmp_path / "tiny_faster_rcnn_iter_3.caffemodel").exists()
