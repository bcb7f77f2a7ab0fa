"""Fixtures that all tests share: devices, a dataset, trained weights and the command line."""

import functools
import gc
import importlib.util
import os

import pytest
import threadpoolctl
from filelock import FileLock

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.backends.cpu.jit import compiling_notice
from caffe_lite.backends.cuda import open_gpu
from caffe_lite.cli.main import main
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.errors import NoGpuError
from caffe_lite.runtime import defaults

from support.detectors import create_tiny_trainer
from support.emulation import open_emulated
from support.user_code import write_file as write_file


@functools.cache
def _open_backend(name, precision):
    if name == "cpu":
        return get_cpu_ops()
    ops = open_gpu(0, precision) if name.startswith("gpu") else open_emulated(precision)
    # Small blocks, so that small test nets take the paths that large images do.
    ops.forward_block_size = ops.backward_block_size = 1 << 13
    if name.endswith("fallback"):
        ops.cudnn = ops.cublaslt = ops.can_capture = None
    return ops


@functools.cache
def _get_gpu_status():
    """Return whether a GPU is present, working or not, and its name or the error."""
    try:
        return True, get_gpu_ops(0, "fp32").name
    except caffe.CaffeError as error:
        return not isinstance(error, NoGpuError), str(error)


def pytest_generate_tests(metafunc):
    """Run tests that take `device`, `cuda` or `open_cuda` on a real GPU too, if there is one.

    See the markers `fallback_only` and `with_fallback`.
    """
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    suffixes = [""]
    if "fallback_only" in marks:
        suffixes = [" fallback"]
    elif "with_fallback" in marks:
        suffixes = ["", " fallback"]
    gpus = [f"emulated{suffix}" for suffix in suffixes]
    if _get_gpu_status()[0]:
        gpus += [pytest.param(f"gpu{suffix}", marks=pytest.mark.gpu) for suffix in suffixes]
    for fixture, names in (("device", ["cpu", *gpus]), ("cuda", gpus), ("open_cuda", gpus)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


def pytest_configure():
    compiling_notice.is_logged = True  # Otherwise a test's output would depend on Numba's cache.
    # The backend keeps its threads. BLAS's threads would only spin against the other test process.
    get_cpu_ops()
    threadpoolctl.threadpool_limits(1, "blas")
    os.fsync = lambda descriptor: None  # It takes milliseconds, for thousands of files.


def pytest_collection_finish():
    # Otherwise every full collection would scan all imported modules and test items again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_report_header():
    return f"GPU: {_get_gpu_status()[1]}"


@pytest.fixture
def device(request, monkeypatch):
    """Each backend in turn, made the process-wide device."""
    ops = _open_backend(request.param, "fp32")
    if not ops.on_host:
        monkeypatch.setattr(defaults, "get_gpu_ops", lambda *_: ops)
        caffe.set_mode_gpu()
    return ops


@pytest.fixture
def cuda(request):
    """Each CUDA backend in turn, for comparing with the CPU."""
    return _open_backend(request.param, "fp32")


@pytest.fixture
def open_cuda(request):
    """A function that opens each CUDA backend in turn, at the precision that it is passed."""
    return functools.partial(_open_backend, request.param)


@pytest.fixture
def open_emulated_gpu():
    """A function that opens the emulated backend, with every fast path, at a precision."""
    for name in ("cudnn", "nvmath"):
        if not importlib.util.find_spec(name):
            pytest.skip("install the emulation extra")
    return functools.partial(_open_backend, "emulated")


@pytest.fixture(autouse=True)
def reset_process_state():
    yield
    vars(defaults.process_defaults).update(vars(defaults.ProcessDefaults()))
    caffe.cfg.__init__()


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """A small copy of the demo set."""
    directory = tmp_path_factory.mktemp("data") / "shapes"
    write_shapes_dataset(directory, train_count=200, test_count=30)
    return directory


@pytest.fixture(scope="session")
def trained_weights(shapes_directory, tmp_path_factory):
    """The tiny net's weights after a short run."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "trained"
    with FileLock(f"{directory}.lock"):  # One run serves all test processes.
        snapshots = list(directory.glob("*_1000.caffemodel"))
        if not snapshots:
            trainer = create_tiny_trainer(shapes_directory, directory, device=get_cpu_ops())
            snapshots = trainer.train(1000)
    return snapshots[-1]


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run_main
