"""Compilation of the kernels, and the checks on their arguments."""

import numpy as np
import pytest

from caffe_lite.backends.cuda.launcher import COMPILER_OPTIONS, parse_signatures, read_kernel_source


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_kernel_source_compiles_with_nvrtc(architecture):
    pytest.importorskip("cupy", reason="install the emulation extra")
    # CuPy's public compiler needs a driver, and these two private names do not.
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda.compiler import _NVRTCProgram

    source = read_kernel_source()
    flags = (
        *assemble_cupy_compiler_options(COMPILER_OPTIONS),
        "-ftz=true",
        f"-arch=sm_{architecture}",
        "--device-as-default-execution-space",
    )
    cubin = _NVRTCProgram(source, "kernels.cu", method="cubin").compile(flags)[0]
    signatures = parse_signatures(source)
    assert len(signatures) == source.count("\nKERNEL ")
    assert [name for name in signatures if f".text.{name}\0".encode() not in cubin] == []


def test_launch_rejects_strided_host_or_mistyped_array(cuda):
    matrix = cuda.empty((4, 4))
    for invalid in (matrix.T, np.zeros((4, 4), np.float32), cuda.empty((4, 4), np.int32)):
        with pytest.raises(TypeError, match="relu_mask: mask_source must be a contiguous float32"):
            cuda.apply_relu_mask(invalid, matrix, matrix, 0)


def test_launch_rejects_pitched_array_with_strided_rows(cuda):
    matrix = cuda.empty((4, 4))
    with pytest.raises(TypeError, match="gather_rows: rows must be"):
        cuda.gather_rows(matrix.T, cuda.empty((4,), np.int32), matrix)
