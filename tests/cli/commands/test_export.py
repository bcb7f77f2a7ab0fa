"""The `export` command."""

import onnx
import pytest

from caffe_lite.export import trained_net

from support.exports import FAST_RCNN_DIRECTORY, ZF_DIRECTORY, load_golden_model, read_golden_image
from support.onnx_models import (
    assert_same_detections,
    assert_same_outputs,
    get_tensor_shapes,
    load_onnx_model,
)
from support.paths import TINY_MODEL_DIRECTORY


def get_model_arguments(directory):
    return "--def", directory / "net.prototxt", "--net", directory / "weights.caffemodel"


EXPORT_ZF = (
    *("export", *get_model_arguments(ZF_DIRECTORY), "--output", "new/zf.onnx", "--blobs", "fc7"),
    *("--cfg", ZF_DIRECTORY / "cfg.yml", "--set", "TEST.RPN_NMS_THRESH", 0.3),
)


def test_export_writes_detector_with_limits_and_extra_blobs(run_command):
    status, stdout, _ = run_command(*EXPORT_ZF, "--threshold", 0.2, "--num_dets", 5)
    assert status == 0
    assert "Input image: uint8 (height, width, 3)" in stdout
    image = read_golden_image((131, 260))
    outputs = load_onnx_model(onnx.load("new/zf.onnx"))(image=image)
    assert list(outputs) == ["boxes", "scores", "class_ids", "roi_indices", "fc7"]
    assert_same_detections(outputs, load_golden_model(ZF_DIRECTORY).detect(image, 0.2, 5))


def test_export_writes_only_net_with_bare(run_command):
    assert run_command(*EXPORT_ZF, "--bare")[0] == 0
    model = onnx.load("new/zf.onnx")
    assert list(get_tensor_shapes(model.graph.output)) == ["bbox_pred", "cls_prob", "fc7"]
    assert get_tensor_shapes(model.graph.input)["data"] == (1, 3, "data_height", "data_width")
    data = read_golden_image((70, 90)).transpose(2, 0, 1)[None] - 120.0
    net = load_golden_model(ZF_DIRECTORY, trained_net)
    assert_same_outputs(load_onnx_model(model), net, data=data, im_info=[[70, 90, 1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "TEST.SCALES", "[100,200]"], "TEST.SCALES holds 2 scales"),
        (["--blobs", "fc77"], "has no blob 'fc77'. Did you mean 'fc7'?"),
        (["--bare", "--threshold", "0"], "--threshold applies only to a complete detector"),
        (["--output", "."], "is a directory"),
        (["--output", FAST_RCNN_DIRECTORY / "net.prototxt"], "is one of the inputs"),
    ],
)
def test_export_rejects_invalid_option_and_writes_nothing(run_command, tmp_path, options, message):
    model_arguments = get_model_arguments(FAST_RCNN_DIRECTORY)
    status, _, stderr = run_command("export", *model_arguments, "--output", "out.onnx", *options)
    assert status == 1
    assert message in stderr
    assert not list(tmp_path.iterdir())


def test_export_reports_unsupported_layers_before_reading_weights(run_command):
    prototxt = TINY_MODEL_DIRECTORY / "train.prototxt"
    status, _, stderr = run_command("export", "--def", prototxt, "--net", "missing.caffemodel")
    assert status == 1
    assert "RoIDataLayer is for training" in stderr
