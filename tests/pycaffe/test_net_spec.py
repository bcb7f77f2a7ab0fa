"""NetSpec. The tour in test_script_runner.py compares its output with Caffe's."""

import pytest

import caffe_lite as caffe


def test_to_proto_accepts_net_deeper_than_recursion_limit():
    top = caffe.layers.Input()
    for _ in range(1200):
        top = caffe.layers.ReLU(top)
    assert top.to_proto().layer[-1].name == "ReLU1200"


def test_to_proto_suggests_field_for_misspelled_keyword():
    with pytest.raises(caffe.CaffeError, match=r"no 'num_outputs'\. Did you mean 'num_output'"):
        caffe.layers.Deconvolution(caffe.layers.Input(), num_outputs=3).to_proto()
