"""The fakes of CuPy and cuDNN offer only what the real libraries have."""

import inspect

import pytest

from caffe_lite.backends.cuda import libraries

from support import fake_cupy, fake_driver

pytestmark = pytest.mark.usefixtures("open_emulated_gpu")


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def test_fake_cupy_has_only_real_attributes():
    cupy = pytest.importorskip("cupy")
    pairs = [
        (fake_cupy.cupy, cupy),
        (fake_cupy.cupy.cuda, cupy.cuda),
        (fake_cupy.cupy.cuda.runtime, cupy.cuda.runtime),
        (fake_cupy.DeviceArray, cupy.ndarray),
        (fake_cupy.RawModule, cupy.RawModule),
        (fake_driver.Pointer, cupy.cuda.MemoryPointer),
        (fake_driver.Event, cupy.cuda.Event),
        (fake_driver.Graph, cupy.cuda.Graph),
        (fake_driver.MemoryPool, cupy.cuda.MemoryPool),
        (fake_driver.Stream, cupy.cuda.Stream),
    ]
    for fake, real in pairs:
        public_names = [name for name in vars(fake) if not name.startswith("_")]
        assert [name for name in public_names if not hasattr(real, name)] == []


@pytest.mark.parametrize("name", ["Event", "Stream", "using_allocator"])
def test_fake_cupy_has_only_real_parameters(name):
    cupy = pytest.importorskip("cupy")
    fake_names = get_parameter_names(getattr(fake_cupy.cupy.cuda, name))
    assert set(fake_names) <= set(get_parameter_names(getattr(cupy.cuda, name)))


def test_fake_cudnn_has_real_signatures():
    from support import fake_cudnn

    real = libraries.load_cudnn()
    fake_names = get_parameter_names(fake_cudnn._Graph.execute_plan_at_index)
    assert fake_names[1:] == get_parameter_names(real.pygraph.execute_plan_at_index)[1:5]
    assert real.set_stream.__doc__.startswith("set_stream(handle: int, stream: int)")
    assert real.create_handle.__doc__.startswith("create_handle() -> int")
    assert "handle: Optional[int]" in real.pygraph.__init__.__doc__
