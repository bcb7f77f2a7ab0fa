"""What `Detector` and `export` assume about weights without metadata."""

import re

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.weights import LayerWeights, Weights, write_weights

HEAD_PROTOTXT = """
input: "data" input_shape { dim: 1 dim: 3 dim: 32 dim: 32 }
input: "rois" input_shape { dim: 1 dim: 5 ROI_AXES }
layer { name: "pool" type: "ROIPooling" bottom: "data" bottom: "rois" top: "pool"
  roi_pooling_param { pooled_h: 1 pooled_w: 1 spatial_scale: 1 } }
layer { name: "score" type: "InnerProduct" bottom: "pool" top: "score"
  inner_product_param { num_output: 21 } }
layer { name: "boxes" type: "InnerProduct" bottom: "pool" top: "boxes"
  inner_product_param { num_output: 84 } }
layer { name: "prob" type: "Softmax" bottom: "score" top: "prob" }
"""


def write_net(directory, text=HEAD_PROTOTXT, roi_axes=""):
    path = directory / "test.prototxt"
    path.write_text(text.replace("ROI_AXES", roi_axes))
    return path


def make_weights(trained_class_count=20):
    """Return weights without metadata, whose regressor has learned that many object classes."""
    box_bias = np.zeros(84, np.float32)
    box_bias[4 : 4 + 4 * trained_class_count] = 0.01
    return Weights(
        [
            LayerWeights("score", "InnerProduct", [np.zeros((21, 3), "f"), np.zeros(21, "f")]),
            LayerWeights("boxes", "InnerProduct", [np.zeros((84, 3), "f"), box_bias]),
        ]
    )


@pytest.mark.parametrize(("trained_class_count", "expected"), [(20, "aeroplane"), (2, "class1")])
def test_detector_assumes_voc_names_only_if_every_class_was_trained(
    tmp_path, trained_class_count, expected
):
    detector = caffe.Detector(write_net(tmp_path), make_weights(trained_class_count))
    assert detector.classes[0] == expected


def test_detector_raises_for_4d_rois_when_the_convention_is_unknown(tmp_path):
    with pytest.raises(caffe.CaffeError, match=r"MATLAB_BOXES True .* MATLAB_BOXES False"):
        caffe.Detector(write_net(tmp_path, roi_axes="dim: 1 dim: 1"), make_weights())


@pytest.mark.parametrize("matlab_boxes", [True, False])
def test_detector_accepts_4d_rois_when_the_convention_is_set(tmp_path, matlab_boxes):
    cfg = caffe.Config()
    cfg.update({"MATLAB_BOXES": matlab_boxes})
    detector = caffe.Detector(write_net(tmp_path, roi_axes="dim: 1 dim: 1"), make_weights(), cfg)
    assert detector.net.cfg.MATLAB_BOXES is matlab_boxes


def test_detector_accepts_4d_rois_when_training_used_python_layers(tmp_path):
    weights = make_weights()
    weights.layers.append(LayerWeights("data", "Python", []))
    detector = caffe.Detector(write_net(tmp_path, roi_axes="dim: 1 dim: 1"), weights)
    assert not detector.net.cfg.MATLAB_BOXES


def test_export_requires_bare_for_a_detector_with_unidentified_inputs(run_command, tmp_path):
    write_weights("w.caffemodel", make_weights())
    extra_input = 'input: "depth" input_shape { dim: 1 dim: 1 dim: 32 dim: 32 }'
    arguments = (
        "export",
        "--def",
        write_net(tmp_path, HEAD_PROTOTXT + extra_input),
        "--net",
        "w.caffemodel",
    )
    assert "add --bare" in run_command(*arguments)[2]
    assert run_command(*arguments, "--bare")[0] == 0


def test_export_writes_a_roi_feature_extractor_as_a_net(run_command, tmp_path):
    write_weights("w.caffemodel", make_weights())
    prototxt = write_net(tmp_path, re.sub(r'layer \{ name: "prob".*', "", HEAD_PROTOTXT))
    status, stdout, stderr = run_command("export", "--def", prototxt, "--net", "w.caffemodel")
    assert status == 0
    assert stderr == ""
    assert "Output score" in stdout
