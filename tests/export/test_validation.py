"""The errors for nets that cannot be exported."""

import pytest

import caffe_lite as caffe
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.export import to_onnx, trained_net
from caffe_lite.export.validation import should_export_detector

from support.exports import ZF_DIRECTORY
from support.nets import format_inputs, format_layer, format_python_layer, make_net
from support.paths import TINY_MODEL_DIRECTORY


def format_shared_fc(top, param_name):
    settings = "inner_product_param { num_output: 2 bias_term: false }"
    return format_layer("InnerProduct", "x", top, f'param {{ name: "{param_name}" }} {settings}')


def test_should_export_detector_reports_all_unsupported_layers_without_importing_them(tmp_path):
    random_data = 'dummy_data_param { shape {} data_filler { type: "uniform" } }'
    (tmp_path / "net.prototxt").write_text(
        format_inputs(x=(2, 3))
        + format_python_layer("custom.Layer", "x", "a", "")
        + format_layer("Dropout", "a", "b", "phase: TRAIN")
        + format_layer("DummyData", "", "c", random_data)
        + format_layer("Unheard", "b", "d")
        + format_layer("SoftmaxWithLoss", "d c", "e")
    )
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    with pytest.raises(caffe.CaffeError) as error_info:
        should_export_detector(tmp_path / "net.prototxt", UserSettings(), bare=False)
    expected_messages = [
        "net.prototxt:2: layer 'a': custom.Layer is Python code",
        "net.prototxt:3: layer 'b': Dropout can be exported only in phase TEST",
        "net.prototxt:4: layer 'c': random data",
        "net.prototxt:5: layer 'd': unknown layer type",
        "net.prototxt:6: layer 'e': SoftmaxWithLoss is for training",
    ]
    for line, expected in zip(str(error_info.value).splitlines(), expected_messages, strict=True):
        assert expected in line


def test_to_onnx_rejects_built_net_with_custom_layer(tmp_path):
    (tmp_path / "unexportable.py").write_text(
        "import caffe\n"
        "class Copy(caffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)\n"
    )
    text = format_inputs(x=(2,)) + format_python_layer("unexportable.Copy", "x", "y", "")
    (tmp_path / "net").write_text(text)
    net = caffe.Net(tmp_path / "net", caffe.TEST)
    with pytest.raises(caffe.CaffeError, match=r"net:2: layer 'y': unexportable.Copy is Python"):
        to_onnx(net)


def test_trained_net_rejects_training_net():
    with pytest.raises(caffe.CaffeError, match=r"(?s)RoIDataLayer is for.*SmoothL1Loss is for"):
        trained_net(TINY_MODEL_DIRECTORY / "train.prototxt", ZF_DIRECTORY / "weights.caffemodel")


def test_trained_net_rejects_layers_without_stored_or_shared_weights(tmp_path):
    text = format_inputs(x=(1, 3)) + format_shared_fc("a", "w")
    make_net(text).save(tmp_path / "weights")
    text += format_shared_fc("b", "w") + format_shared_fc("c", "u") + format_shared_fc("d", "v")
    (tmp_path / "net").write_text(text)
    with pytest.raises(caffe.CaffeError) as error_info:
        trained_net(tmp_path / "net", tmp_path / "weights")
    reported_layers = [line.split(": ")[1] for line in str(error_info.value).splitlines()]
    assert reported_layers == ["layer 'c'", "layer 'd'"]
