import pytest

from caffe_lite.backends.cuda import open_gpu

from support.emulation import emulate_cuda


@pytest.fixture
def open_fresh_gpu(open_emulated_gpu, tmp_path):
    """A function that opens a new emulated GPU, with the fast paths' cache in `tmp_path`."""
    with emulate_cuda(tmp_path):
        yield lambda precision="fp32": open_gpu(0, precision)
