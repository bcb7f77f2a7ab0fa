"""Users' Python layers. pycaffe/test_script_runner.py compares their common styles with Caffe."""

import re

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    list_captured_passes,
    make_net,
    randomize_blobs,
)
from support.paths import REPOSITORY_ROOT
from support.user_code import DOUBLE_LAYER_SOURCE

INPUTS = format_inputs(x=(2, 3, 4, 4))
NET = INPUTS + format_python_layer("custom.Double", "x", "y", "a: 1")
CONVOLUTION = "convolution_param { num_output: 3 kernel_size: 1 }"


def test_layer_sees_param_str_phase_and_settings_of_its_net(write_file):
    write_file("custom.py", DOUBLE_LAYER_SOURCE)
    cfg = caffe.Config()
    cfg.TEST.NMS = 0.125
    net = make_net(NET, caffe.TEST, cfg=cfg)
    net.forward()
    assert net.layers[0].observed == ("a: 1", "a: 1", caffe.TEST, 0.125)
    assert caffe.cfg.TEST.NMS == 0.3


def test_phase_string_is_both_config_key_and_number(write_file):
    lookup = "cfg[str(self.phase)].RPN_POST_NMS_TOP_N"
    write_file("custom.py", DOUBLE_LAYER_SOURCE.replace("cfg.TEST.NMS", lookup))
    net = make_net(NET, caffe.TRAIN)
    net.forward()
    phase, setting = net.layers[0].observed[2:]
    assert setting == 2000
    assert str(phase) == "0"
    assert str(phase) not in ("1", "TEST")


def make_net_around(doubling_layer):
    text = (
        INPUTS
        + format_layer("Convolution", "x", "a", CONVOLUTION)
        + format_layer("ReLU", "a", "a", name="relu")
        + doubling_layer
        + format_layer("Convolution", "b", "c", CONVOLUTION)
        + format_layer("Eltwise", "c a", "sum")
        + format_layer("Sigmoid", "sum", "y", "loss_weight: 1")
    )
    return make_net(text, keep=["x"])


@pytest.mark.parametrize("uses_gpu_arrays", [False, True])
def test_layers_around_python_layer_are_replayed(device, write_file, uses_gpu_arrays):
    source = DOUBLE_LAYER_SOURCE
    if uses_gpu_arrays and not device.on_host:
        source = source.replace(".data", ".gpu_data").replace(".diff", ".gpu_diff")
    write_file("custom.py", source)
    python_net = make_net_around(format_python_layer("custom.Double", "a", "b"))
    builtin_net = make_net_around(format_layer("Eltwise", "a a", "b"))
    for index in range(9):
        x = np.random.default_rng(index).standard_normal((2, 3, 4, 4 + index % 2))
        for net in (python_net, builtin_net):
            randomize_blobs(get_param_blobs(net), seed=index // 4, scale=0.3)
            net.clear_param_diffs()
            net.forward(x=x)
            net.backward()
        assert_close(python_net.blobs["y"].data, builtin_net.blobs["y"].data)
        for actual, expected in zip(get_param_blobs(python_net), get_param_blobs(builtin_net)):
            assert_close(actual.diff, expected.diff)
    assert len(set(list_captured_passes(python_net))) == (0 if device.on_host else 4)


BROKEN_SOURCES = {
    "python_2": ("print 'x'", r"importing custom failed: SyntaxError.*custom.py.*is Python 2"),
    "missing_import": ("import absent", r"No module named 'absent'.*custom.py\", line 1"),
    "wrong_base_class": ("class Double: pass", "no class 'Double' that derives from caffe.Layer"),
    "misspelled_class": ("class Doubled: pass", "Did you mean 'Doubled'"),
    "forward_raises": (
        DOUBLE_LAYER_SOURCE.replace("2 * bottom", "1 / 0 * bottom"),
        r"forward\(\) failed: Zero.*line 11",
    ),
    "negative_shape": (
        DOUBLE_LAYER_SOURCE.replace("*bottom[0].shape", "-1"),
        r"reshape\(\) failed: .*negative",
    ),
}


@pytest.mark.parametrize("defect", BROKEN_SOURCES)
def test_error_names_layer_and_line_of_user_code(write_file, defect):
    source, message = BROKEN_SOURCES[defect]
    write_file("custom.py", source)
    with pytest.raises(caffe.CaffeError, match=r"^net:2: layer 'y': ") as error_info:
        make_net(NET).forward()
    assert re.search(message, str(error_info.value), re.DOTALL)
    assert "importlib" not in str(error_info.value)


def test_example_in_docs_passes_gradient_check(device, write_file):
    page = (REPOSITORY_ROOT / "docs/python-layers.md").read_text()
    layer_source, prototxt, script = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    write_file("my_layers.py", layer_source)
    write_file("check.prototxt", prototxt)
    namespace = {}
    exec(script, namespace)
    assert len(namespace["errors"]) == 2
