"""The truncated SVD of a net's InnerProduct layers, and the `compress` command."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.authoring.svd_compression import compress_net, compute_truncated_svd
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import LayerWeights, read_weights, write_weights

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.paths import TINY_MODEL_DIRECTORY


def format_fc(name, bottom, num_output, settings="", layer_fields=""):
    fields = f"inner_product_param {{ num_output: {num_output} {settings} }} {layer_fields}"
    return format_layer("InnerProduct", bottom, name, fields)


INPUT = format_inputs(x=(2, 3, 2, 2))
NET = INPUT + "# comment\n" + format_fc("fc6", "x", 8) + format_fc("fc7", "fc6", 10)
LOWER_FACTOR = format_fc("fc6_L", "x", 3, "bias_term: false")
COMPRESSED_NET = (
    INPUT + LOWER_FACTOR + format_fc("fc6_U", "fc6_L", 8) + format_fc("fc7", "fc6_U", 10)
)
V1_NET = INPUT + "".join(
    f'layers {{ name: "{name}" type: INNER_PRODUCT bottom: "{bottom}" top: "{name}" '
    f"inner_product_param {{ num_output: {num_output} }} }}\n"
    for name, bottom, num_output in (("fc6", "x", 8), ("fc7", "fc6", 10))
)
SHARED_PARAM_NET = NET.replace("8  }", '8 } param { name: "w" }') + format_fc(
    "twin", "x", 8, layer_fields='param { name: "w" }'
)
MODEL_INFO = ModelInfo(
    ["cat"], "folded", [0.0] * 4, [0.1] * 4, {"TEST.NMS": 0.4}, {"anchors": ["3"]}
)


@pytest.fixture(autouse=True)
def stored_weights(tmp_path, monkeypatch):
    """NET's weights in w.caffemodel, with legacy 4-D blobs in fc6 and two unused layers."""
    monkeypatch.chdir(tmp_path)
    net = make_net(NET)
    randomize_blobs(get_param_blobs(net))
    weights = net.get_weights()
    weights.info = MODEL_INFO
    weights.layers += [LayerWeights(name, "", [np.ones(3)]) for name in ("unused", "fc6_L")]
    weights.layers[0].blobs = [np.array(blob, ndmin=4) for blob in weights.layers[0].blobs]
    write_weights("w.caffemodel", weights)
    Path("net").write_text(NET)
    Path("compressed").write_text(COMPRESSED_NET)


def compute_fc7(prototxt, weights_path):
    net = caffe.Net(prototxt, weights_path, caffe.TEST)
    randomize_blobs([net.blobs["x"]])
    return net.forward()["fc7"]


def approximate_by_full_svd(matrix, rank):
    """Return the best approximation of that rank, and the fraction of the energy that it keeps."""
    left, singular_values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    energies = singular_values**2
    approximation = left[:, :rank] * singular_values[:rank] @ right[:rank]
    return approximation, energies[:rank].sum() / energies.sum()


@pytest.mark.parametrize("rank", [1, 12, 30])
@pytest.mark.parametrize("shape", [(30, 5000), (70, 30)])
def test_compute_truncated_svd_matches_full_svd_for_ill_conditioned_matrix(shape, rank):
    left, _, right = np.linalg.svd(np.random.default_rng(0).random(shape), full_matrices=False)
    matrix = (left * np.geomspace(1, 1e-9, 30) @ right).astype(np.float32)
    factors = compute_truncated_svd(matrix, rank)
    expected_matrix, expected_energy = approximate_by_full_svd(matrix, rank)
    assert_close(factors.left @ factors.right, expected_matrix, 1e-6)
    assert factors.energy == pytest.approx(expected_energy)


def test_compress_net_keeps_detections_and_other_lines_at_full_rank():
    prototxt = TINY_MODEL_DIRECTORY / "test.prototxt"
    net = caffe.Net(prototxt, caffe.TEST)
    randomize_blobs(get_param_blobs(net), scale=0.03)
    net.save("tiny.caffemodel")
    ranks = {name: min(net.params[name][0].shape) for name in ("fc6", "fc7")}
    prototxt_path, weights_path = compress_net(prototxt, "tiny.caffemodel", ranks, "out")
    assert weights_path == Path("out/tiny_svd_fc6_128_fc7_128.caffemodel")

    caffe.cfg.TEST.SCALES = (96,)
    image = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    expected = caffe.Detector(prototxt, "tiny.caffemodel").detect(image)
    actual = caffe.Detector(prototxt_path, weights_path).detect(image)
    assert expected
    assert [item.label for item in actual] == [item.label for item in expected]
    assert_close([item.score for item in actual], [item.score for item in expected])
    assert_close([item.box for item in actual], [item.box for item in expected])
    new_lines = prototxt_path.read_text().splitlines()
    removed_lines = set(prototxt.read_text().splitlines()).difference(new_lines)
    assert removed_lines == {'  name: "fc6"', '  name: "fc7"'}


def test_compress_net_takes_ranks_from_compressed_net_and_keeps_model_info(caplog):
    with caplog.at_level(logging.INFO, "caffe_lite"):
        compress_net("net", "w.caffemodel", "compressed")
    original_matrix, original_bias = read_weights("w.caffemodel").layers[0].blobs
    compressed = read_weights("w_svd_fc6_3.caffemodel")
    blobs = {layer.name: layer.blobs for layer in compressed.layers}
    (lower,) = blobs["fc6_L"]
    upper, bias = blobs["fc6_U"]
    expected_matrix, expected_energy = approximate_by_full_svd(original_matrix[0, 0], 3)
    assert_close(upper @ lower, expected_matrix)
    assert_close(bias, original_bias.ravel())
    assert blobs.keys() == {"fc6_L", "fc6_U", "fc7", "unused"}
    assert compressed.info == MODEL_INFO
    assert f"keeps {expected_energy:.1%} of the energy; 96 param" in caplog.text
    assert "194 parameters become 158" in caplog.text
    assert not list(Path().glob("*.prototxt"))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(NET, id="standard"),
        pytest.param(NET.replace('"', "'").replace(" } ", " } # ends\n"), id="comments"),
        pytest.param(NET.replace("# comment", "").replace("\n", " "), id="single line"),
        pytest.param(NET.replace("num_output: 8", "num_output: 8 axis: -3"), id="negative axis"),
        pytest.param(
            NET.replace("8  }", '8 } param { name: "w" } exclude { phase: TRAIN }'), id="rules"
        ),
        pytest.param(V1_NET, id="V1 layers"),
        pytest.param(
            NET.replace(
                "# comment\n", format_fc("fc6", "x", 5, layer_fields="include { phase: TRAIN }")
            ),
            id="same name in other phase",
        ),
    ],
)
def test_compress_net_writes_equivalent_net_at_full_rank(text):
    Path("variant").write_text(text)
    prototxt_path, weights_path = compress_net("variant", "w.caffemodel", {"fc6": 8, "fc7": 8})
    assert_close(compute_fc7(prototxt_path, weights_path), compute_fc7("net", "w.caffemodel"))
    if "axis" not in text:  # Changing the axis needs more than a line edit, so comments are lost.
        assert prototxt_path.read_text().count("#") == text.count("#")


@pytest.mark.parametrize(
    ("text", "ranks", "message"),
    [
        (NET, {"fc6": -1}, "from 1 to 8, not -1"),
        (INPUT + format_fc("fc6", "x", 8), {"fc7": 2}, "no InnerProduct layer 'fc7'.* are: fc6"),
        (NET + format_layer("SmoothL1Loss", "fc7 fc7", "loss"), {"fc6": 2}, "is a training net"),
        (NET + format_fc("fc8", "fc7", 2), {"fc6": 2}, "'fc8': w.caffemodel has no weights"),
        (NET.replace("10", "9"), {"fc6": 2}, r"'fc7': weight shape mismatch.* \(9, 8\)"),
        (NET.replace("10", "10 transpose: true"), {"fc7": 2}, "'fc7': .*transpose"),
        (SHARED_PARAM_NET, {"fc6": 2}, "shares a param with layer 'twin'"),
        (NET + format_layer("ReLU", "fc7", "fc6_L"), {"fc6": 2}, "need the name 'fc6_L'"),
    ],
    ids=["rank", "no layer", "loss", "no weights", "shape", "transpose", "shared", "name in use"],
)
def test_compress_net_rejects_incompressible_net_and_writes_nothing(text, ranks, message):
    Path("net").write_text(text)
    with pytest.raises(caffe.CaffeError, match=message):
        compress_net("net", "w.caffemodel", ranks)
    assert not list(Path().glob("*_svd*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NET, "compresses no layer"),
        (INPUT + LOWER_FACTOR, "'fc6_U' must follow"),
        (COMPRESSED_NET.replace("false", "true"), "add bias_term: false"),
        (COMPRESSED_NET.replace("false", "false transpose: true"), "transpose"),
        (COMPRESSED_NET.replace("10", "9"), "once compressed, holds"),
    ],
    ids=["no factors", "one factor", "bias", "transpose", "shape"],
)
def test_compress_net_rejects_invalid_compressed_net_and_writes_nothing(text, message):
    Path("compressed").write_text(text)
    with pytest.raises(caffe.CaffeError, match=message):
        compress_net("net", "w.caffemodel", "compressed")
    assert not list(Path().glob("*_svd*"))


def test_compress_net_rejects_non_finite_weights():
    weights = read_weights("w.caffemodel")
    weights.layers[0].blobs[0] = np.full((8, 12), np.nan)
    write_weights("w.caffemodel", weights)
    with pytest.raises(caffe.CaffeError, match="layer 'fc6' hold NaN"):
        compress_net("net", "w.caffemodel", "compressed")


def test_compress_command_backs_up_existing_outputs(run_command):
    paths = [Path("out", f"w_svd_fc7_2.{suffix}") for suffix in ("prototxt", "caffemodel")]
    Path("out").mkdir()
    for path in paths:
        path.write_text("earlier")
    options = ("--fc6", 0, "--fc7", 2, "--output", "out")
    assert run_command("compress", "--def", "net", "--net", "w.caffemodel", *options)[0] == 0
    assert [Path(f"{path}.1").read_text() for path in paths] == ["earlier", "earlier"]
    assert compute_fc7(*paths).shape == (2, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "net:3: layer 'fc6': .* 8 x 12, so the rank must be from 1 to 8, not 1024"),
        ("--fc6 0 --fc7 0", "nothing to compress"),
        ("--def-svd compressed --fc6 3", "leave out --fc6"),
        ("--def-svd net", "compresses no layer"),
    ],
)
def test_compress_command_rejects_invalid_ranks(run_command, options, message):
    stderr = run_command("compress", "--def", "net", "--net", "w.caffemodel", *options.split())[2]
    assert re.search(message, stderr)
    assert not list(Path().glob("*_svd*"))
