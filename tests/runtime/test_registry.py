"""Building a layer: every field of its block is either used or reported."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.training.weights.weight_init import fill_zero_layers

from support.nets import format_inputs, format_layer, make_net

INPUTS = format_inputs(x=(2, 3, 4, 4), rois=(1, 5))


def test_build_layer_ignores_unknown_engine(write_file):
    text = INPUTS + format_layer("ReLU", "x", "y", "relu_param { engine: MKL2017 }")
    assert caffe.Net(write_file("net.prototxt", text), caffe.TEST).outputs == ["rois", "y"]


def test_build_layer_reports_v1_type_of_fork_once(write_file):
    text = INPUTS + 'layers { name: "p" type: ROI_POOLING bottom: "x" top: "y" }'
    single_line = r"^net.prototxt:3: layer 'p': type has no value .*$"
    with pytest.raises(caffe.CaffeError, match=single_line):
        caffe.Net(write_file("net.prototxt", text), caffe.TEST)


def test_build_layer_only_warns_about_block_that_caffe_ignores_too(caplog):
    settings = "loss_param { ignore_label: 1 } relu_param { engine: CUDNN }"
    make_net(INPUTS + format_layer("Softmax", "x", "y", settings))
    assert caplog.messages == [
        "net:3: layer 'y': a Softmax layer does not read loss_param, here or in Caffe"
    ]


def test_layer_phase_overrides_net_phase(device):
    net = make_net(INPUTS + format_layer("Dropout", "x", "y", "phase: TEST"), caffe.TRAIN)
    assert (net.forward(x=np.ones((2, 3, 4, 4)))["y"] == 1).all()


def test_net_rejects_v0_layer_format_by_name():
    with pytest.raises(caffe.CaffeError, match=r"net:1: layer 'a': .* V0"):
        make_net('layers { layer { name: "a" type: "relu" } bottom: "x" top: "y" }')


@pytest.mark.parametrize(
    ("layer_type", "bottoms", "settings", "message"),
    [
        ("SmoothL1Loss", "x x x", "smooth_l1_loss_param { sigma: 3 }", "MATLAB release's"),
        (
            "SoftmaxWithLoss",
            "x x",
            "loss_param { normalization: 3 pre_fixed_normalizer: 8 }",
            "by name",
        ),
        (
            "ROIPooling",
            "x rois",
            "roi_pooling_param { pooled_h: 1 pooled_w: 1 spatial_scale: 0 }",
            "1 / stride",
        ),
        (
            "Proposal",
            "x x x",
            "proposal_param { ratio: 1 scale: 8 nms_thresh: 1.5 }",
            "from 0 to 1",
        ),
        ("Concat", "x smaller", "", "set SCALE_MULTIPLE_OF"),
        ("ImageData", "", "", "use an Input layer"),
    ],
)
def test_build_layer_rejects_mixed_dialects_and_invalid_values(
    layer_type, bottoms, settings, message
):
    text = INPUTS + format_inputs(smaller=(2, 3, 3, 4))
    with pytest.raises(caffe.CaffeError, match=f"net:4: layer 'y': .*{message}"):
        make_net(text + format_layer(layer_type, bottoms, "y", settings))


def test_training_rejects_frozen_batch_norm_without_statistics():
    frozen = "batch_norm_param { use_global_stats: true }"
    net = make_net(INPUTS + format_layer("BatchNorm", "x", "y", frozen))
    with pytest.raises(caffe.CaffeError, match=r"no statistics.*--init msra"):
        fill_zero_layers(net, None)
