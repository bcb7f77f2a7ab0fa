"""Zero-copy reading and writing of large fields, compared with the protobuf library."""

import numpy as np
import pytest

from caffe_lite.errors import CaffeError
from caffe_lite.proto.schema import NetParameter
from caffe_lite.proto.weights import LayerWeights, Weights, read_weights, write_weights

SHAPES = [(300, 100), (), (0, 3), (5,), (40_000,)]
ARRAYS = [np.random.default_rng(0).random(shape, np.float32) for shape in SHAPES]


@pytest.fixture(scope="module", params=["data", "double_data"])
def library_content(request):
    """Two layers with the blobs ARRAYS, as the protobuf library serializes them."""
    net = NetParameter(name="net", force_backward=True)
    for name in ("a", "b"):
        layer = net.layer.add(name=name, loss_weight=[0.5], phase=1)
        for array in ARRAYS:
            layer.blobs.add(shape={"dim": array.shape}, **{request.param: array.ravel().tolist()})
    return net.SerializeToString()


def test_library_parses_written_weights(tmp_path):
    path = tmp_path / "w.caffemodel"
    transposed = ARRAYS[0].T
    layers = [
        LayerWeights("a", "Type", ARRAYS, diffs=[-array for array in ARRAYS]),
        LayerWeights("b", "Type", [transposed]),
    ]
    write_weights(path, Weights(layers))

    layer_a, layer_b = NetParameter.FromString(path.read_bytes()).layer
    for blob, array in zip([*layer_a.blobs, *layer_b.blobs], [*ARRAYS, transposed], strict=True):
        assert tuple(blob.shape.dim) == array.shape
        assert blob.data == array.ravel().tolist()
    assert layer_a.blobs[0].diff == (-ARRAYS[0]).ravel().tolist()
    assert not layer_b.blobs[0].diff


def test_read_weights_parses_library_output(library_content, tmp_path):
    path = tmp_path / "w.caffemodel"
    path.write_bytes(library_content)
    layers = read_weights(path).layers
    assert [layer.name for layer in layers] == ["a", "b"]
    for layer in layers:
        for actual, expected in zip(layer.blobs, ARRAYS, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("end", [100_000, -70_000, -1])
def test_read_weights_rejects_truncated_large_file(library_content, tmp_path, end):
    path = tmp_path / "w.caffemodel"
    path.write_bytes(library_content[:end])
    with pytest.raises(CaffeError, match="the file is truncated"):
        read_weights(path)
