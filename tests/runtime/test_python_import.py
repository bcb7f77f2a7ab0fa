"""Finding and importing the modules of users' layers."""

import os
import sys

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import format_inputs, format_python_layer
from support.user_code import DOUBLE_LAYER_SOURCE

INPUTS = format_inputs(x=(2, 3, 4, 4))
NET = INPUTS + format_python_layer("custom.Double", "x", "y")


@pytest.fixture
def shadowed_net(write_file):
    """A net with a built-in Python layer, for which the user has a module too."""
    write_file("lib/rpn/__init__.py", "")
    write_file("lib/rpn/proposal_layer.py", DOUBLE_LAYER_SOURCE.replace("Double", "ProposalLayer"))
    inputs = format_inputs(scores=(1, 18, 2, 2), deltas=(1, 36, 2, 2), im_info=(1, 3))
    proposal = format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "scores deltas im_info", "rois", "feat_stride: 16"
    )
    return write_file("net.prototxt", inputs + proposal)


@pytest.mark.parametrize("directory", [".", "lib", "nets"])
def test_module_is_found_in_search_directory(write_file, directory):
    write_file(f"{directory}/custom.py", DOUBLE_LAYER_SOURCE)
    net = caffe.Net(write_file("nets/net.prototxt", NET), caffe.TEST)
    output = net.forward(x=np.ones((1, 3, 2, 2)))["y"]
    np.testing.assert_array_equal(output, np.full((1, 3, 2, 2), 2))


def test_second_module_with_same_name_is_rejected(write_file):
    for directory in ("a", "b"):
        write_file(f"{directory}/custom.py", DOUBLE_LAYER_SOURCE)
        write_file(f"{directory}/net.prototxt", NET)
    caffe.Net("a/net.prototxt", caffe.TEST)
    with pytest.raises(caffe.CaffeError, match=r"has loaded .*a/custom.py .*rename .*b/custom.py"):
        caffe.Net("b/net.prototxt", caffe.TEST)


def test_builtin_layer_shadows_user_module_with_warning(shadowed_net, caplog):
    assert caffe.Net(shadowed_net, caffe.TEST).blobs["rois"].shape == (1, 5)
    assert "rpn" not in sys.modules
    assert "rpn/proposal_layer.py. To use that file, give --own rpn.proposal_layer" in caplog.text


def test_use_own_modules_selects_user_package(shadowed_net):
    caffe.use_own_modules("rpn")
    assert caffe.Net(shadowed_net, caffe.TEST).blobs["rois"].shape == (1, 18, 2, 2)


def test_inspect_imports_user_code_only_with_flag(write_file, run_command):
    write_file("package/__init__.py", "open('imported', 'w').close()")
    write_file("package/custom.py", DOUBLE_LAYER_SOURCE)
    write_file("net.prototxt", INPUTS + format_python_layer("package.custom.Double", "x", "y"))
    status, stdout, _ = run_command("inspect", "net.prototxt")
    assert status == 0
    assert "y 2x3x4x4" not in stdout
    assert not os.path.exists("imported")
    _, stdout, _ = run_command("inspect", "net.prototxt", "--import-layers")
    assert "y 2x3x4x4" in stdout
