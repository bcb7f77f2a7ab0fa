"""Caffe's general layer types, compared with results recorded from BVLC Caffe 1.0."""

import numpy as np
import pytest

from caffe_lite.proto.schema import BlobProto
from caffe_lite.runtime.registry import load_entries
from caffe_lite.runtime.tensor import Tensor

from support.bvlc_cases import (
    CASES,
    INFOGAIN_MATRIX,
    LAYER_NAME,
    format_prototxt,
    get_bottom_shapes,
    read_recording,
    run_case,
)
from support.nets import (
    assert_close,
    format_layer,
    get_param_blobs,
    list_captured_passes,
    make_net,
    randomize_blobs,
)

RECORDING = read_recording()
for_each_case = pytest.mark.parametrize(
    ("case", "expected"),
    list(zip(CASES, RECORDING, strict=True)),
    ids=[case.layer_type for case in CASES],
)


def assert_matches_caffe(net, case, expected, *, check_fillers=True):
    """Run `case`. A run overwrites the params, so only the first can check the fillers."""
    start = 0 if check_fillers else len(net.params.get(LAYER_NAME, []))
    net.clear_param_diffs()
    actual = run_case(net, case)
    for actual_array, expected_array in zip(actual[start:], expected[start:], strict=True):
        assert_close(actual_array, expected_array, 2e-6)


def get_row_inputs(net, case):
    """Return the inputs that may have padding rows."""
    indices = net.layers[-1].row_bottoms(get_bottom_shapes(case))
    return [net.blobs[f"x{index}"] for index in indices]


@for_each_case
def test_fillers_tops_and_gradients_match_caffe(device, case, expected):
    assert_matches_caffe(make_net(format_prototxt(case)), case, expected)


@for_each_case
def test_results_match_caffe_with_padding_rows_and_replay(cuda, case, expected):
    net = make_net(format_prototxt(case), device=cuda)
    row_count = Tensor(net.context, (1,), is_activation=False, dtype=np.int32)
    for blob in get_row_inputs(net, case):
        row_count.assign_if_changed(blob.shape[:1])
        blob.resize((blob.num + 2, *blob.shape[1:]), row_count)
    for run_index in range(4):
        for blob in net.blobs.values():
            blob.values.clear()
        assert_matches_caffe(net, case, expected, check_fillers=run_index == 0)
    if cuda.can_capture:
        assert "forward" in list_captured_passes(net)


def test_results_match_caffe_in_place(device):
    entries = load_entries()
    for case, expected in zip(CASES, RECORDING):
        if len(case.bottoms) == 1 and entries[case.layer_type].layer_class.works_in_place:
            text = format_prototxt(case).replace("bottom: 'x0'", "bottom: 'y0'")
            text = text.replace("layer {", format_layer("Split", "x0", "y0") + "layer {")
            assert_matches_caffe(make_net(text), case, expected)


def test_bottoms_without_rows_give_no_loss_and_no_gradient(device):
    for case in CASES:
        net = make_net(format_prototxt(case))
        row_inputs = get_row_inputs(net, case)
        if not row_inputs:
            continue
        for blob in row_inputs:
            blob.reshape(0, *blob.shape[1:])
        randomize_blobs(get_param_blobs(net))
        top = net.forward()["y0"]
        if "Loss" in case.layer_type:
            assert top == 0, case
        else:
            assert len(top) == 0, case
        net.backward()
        assert not any(blob.diff.any() for blob in get_param_blobs(net)), case


def test_infogain_loss_matches_caffe_with_matrix_from_file(device, tmp_path):
    path = tmp_path / "H.binaryproto"
    path.write_bytes(BlobProto(data=np.ravel(INFOGAIN_MATRIX)).SerializeToString())
    index = [case.layer_type for case in CASES].index("InfogainLoss")
    case = CASES[index]._replace(
        settings_field="infogain_loss_param",
        settings=f"source: '{path}'",
        bottoms=CASES[index].bottoms[:2],
    )
    assert_matches_caffe(make_net(format_prototxt(case)), case, RECORDING[index])
