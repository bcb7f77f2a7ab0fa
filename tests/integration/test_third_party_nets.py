"""Third-party prototxts and trained models, which are skipped unless they are beside the checkout.

These tests analyze the forks' nets. `python -m benchmarks accuracy forks` also trains them.
"""

import math

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.training.checks.class_counts import check_class_counts
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

from support.nets import get_param_blobs, randomize_blobs
from support.paths import MATLAB_MODELS_DIRECTORY, PY_FASTER_RCNN_ROOT

FORKS_DIRECTORY = PY_FASTER_RCNN_ROOT.parent / "wild"
TRAINED_MODELS_DIRECTORY = PY_FASTER_RCNN_ROOT.parent / "trained"
ROI_COUNT = 7
DEFAULT_TRAIN_SETTINGS = {
    "AGNOSTIC": False,
    "BATCH_SIZE": 128,
    "SCALE_MULTIPLE_OF": 1,
    "USE_OHEM": False,
}
# The first values of each output under OpenCV 4.14, from the README beside the models.
OPENCV_OUTPUTS = {
    "mtcnn/det1": {"conv4-2": [0.35517, 0.11072, -0.06833, 0.04769]},
    "mtcnn/det2": {"conv5-2": [-0.05465, -0.06212, -0.09719, 0.30488]},
    "mtcnn/det3": {"conv6-2": [-0.00426, -0.09470, -0.09883, 0.09329], "prob1": [0.99857, 0.00143]},
    "ultraface/RFB-320": {
        "scores": [0.93719, 0.06281, 0.93650, 0.06350],
        "boxes": [1.26711, -0.58788, -2.66889, -2.73364],
    },
    "squeezenet/SqueezeNet": {"pool_final": [0.99918, 0.86126, 0.00042, 0.01445]},
}

requires_forks = pytest.mark.skipif(
    not FORKS_DIRECTORY.is_dir(), reason="the forks' nets are not beside the checkout"
)
requires_trained_models = pytest.mark.skipif(
    not TRAINED_MODELS_DIRECTORY.is_dir(), reason="the trained models are not beside the checkout"
)


def build_fork_graph(pattern, phase, lenient=False):
    [path] = FORKS_DIRECTORY.glob(pattern)
    definition = NetDefinition.read(path)
    return Graph(definition, Context(phase, configure(definition, phase)), lenient=lenient)


@requires_forks
@pytest.mark.parametrize(
    ("pattern", "class_count", "regressor_names", "implied_settings"),
    [
        ("Yuwen*/**/train*", 21, ["rfcn_bbox"], {"AGNOSTIC": True, "BATCH_SIZE": -1}),
        ("Eniac*/**/train*", 21, ["bbox_pred"], {}),
        ("sanghoon*/**/train*", 21, ["bbox_pred"], {"SCALE_MULTIPLE_OF": 32}),
        ("soeaver*/**/faster_voc_res*", 21, ["bbox_pred"], {}),
        ("soeaver*/**/faster_voc_mob*", 21, ["bbox_pred"], {}),
        ("playerkk*/**/train*", 2, ["bbox_pred"], {}),
        ("abhi*/**/train*", 21, ["bbox_pred", "bbox_pred_readonly"], {"USE_OHEM": True}),
    ],
)
def test_training_net_implies_classes_regressors_and_settings(
    pattern, class_count, regressor_names, implied_settings
):
    graph = build_fork_graph(pattern, caffe.TRAIN)
    graph.infer_shapes()
    assert check_class_counts(graph, ["cat"]) == class_count
    regressors = analyze_graph(graph).find_foldable_box_regressors()
    assert [node.layer.name for node in regressors] == regressor_names
    settings = {key: graph.context.cfg.TRAIN[key] for key in DEFAULT_TRAIN_SETTINGS}
    assert settings == DEFAULT_TRAIN_SETTINGS | implied_settings


@requires_forks
@pytest.mark.parametrize(
    ("pattern", "class_count", "delta_count", "size_multiple"),
    [
        ("Yuwen*/**/test*", 21, 8, 1),
        ("Eniac*/**/*test.pt", 21, 84, 1),
        ("sanghoon*/**/test.pt", 21, 84, 32),
        ("soeaver*/**/deploy*", 21, 84, 1),
        ("pete*/**/test*", 1601, 6404, 1),
        ("playerkk*/**/test*", 2, 8, 1),
    ],
)
def test_test_net_is_recognized_as_detector(pattern, class_count, delta_count, size_multiple):
    graph = build_fork_graph(pattern, caffe.TEST)
    blobs = analyze_graph(graph).outputs
    shapes = graph.infer_shapes(row_count=ROI_COUNT)
    assert blobs.image.name == "data"
    assert blobs.im_info.name == "im_info"
    assert math.prod(shapes[blobs.probabilities]) == ROI_COUNT * class_count
    assert math.prod(shapes[blobs.deltas]) == ROI_COUNT * delta_count
    assert size_multiple == graph.context.cfg.TEST.SCALE_MULTIPLE_OF


@requires_forks
def test_ssh_net_builds_but_is_no_two_stage_detector():
    graph = build_fork_graph("*SSH/**/test*", caffe.TEST)
    shapes = graph.infer_shapes(row_count=ROI_COUNT)
    assert shapes[graph.latest_values["ssh_boxes"]] == (3 * ROI_COUNT, 5)
    assert graph.context.cfg.TEST.SCALE_MULTIPLE_OF == 1  # SSH crops the map that it upsamples.
    with pytest.raises(caffe.CaffeError, match=r"not a two-stage.*ssh_boxes, ssh_cls_prob"):
        _ = analyze_graph(graph).outputs


@requires_forks
@pytest.mark.parametrize(
    ("pattern", "reason"), [("make*/**/light*/*", "JSON"), ("make*/**/fpn*/*", "shared library")]
)
def test_net_with_unsupported_layer_has_shapes_only_if_lenient(pattern, reason):
    with pytest.raises(caffe.CaffeError, match=rf"\.proto:\d+: layer 'proposal': .*{reason}"):
        build_fork_graph(pattern, caffe.TEST)
    graph = build_fork_graph(pattern, caffe.TEST, lenient=True)
    shapes = graph.infer_shapes(row_count=ROI_COUNT)
    assert shapes[graph.latest_values["rois"]][:2] == (ROI_COUNT, 5)


@requires_forks
@pytest.mark.parametrize(("file_name", "phase"), [("train_val", caffe.TRAIN), ("test", caffe.TEST)])
@pytest.mark.parametrize("directory", ["rpn_prototxts", "fast_rcnn_prototxts"])
def test_matlab_release_net_runs_forward_and_backward(directory, file_name, phase):
    net = caffe.Net(MATLAB_MODELS_DIRECTORY / directory / "ZF" / f"{file_name}.prototxt", phase)
    randomize_blobs([net.blobs["data"]])
    for name in set(net.inputs) - {"data", "rois"}:
        net.blobs[name].data[...] = 1
    outputs = net.forward()
    net.backward()
    assert all(np.isfinite(output).all() for output in outputs.values())
    if phase == caffe.TRAIN:
        *_, classifier_bias, _, regressor_bias = get_param_blobs(net)
        assert outputs["loss_cls"] > 0
        assert outputs["loss_bbox"] > 0
        assert classifier_bias.diff.any()
        assert regressor_bias.diff.any()


@requires_trained_models
@pytest.mark.parametrize("model", OPENCV_OUTPUTS)
def test_trained_model_matches_opencv(model):
    [prototxt_path] = TRAINED_MODELS_DIRECTORY.glob(f"{model}*.prototxt")
    net = caffe.Net(prototxt_path, TRAINED_MODELS_DIRECTORY / f"{model}.caffemodel", caffe.TEST)
    image = net.blobs[net.inputs[0]]
    image.reshape(1, *image.shape[1:])
    amplitude = 100 if "squeezenet" in model else 1
    image.data[...] = amplitude * np.sin(np.arange(image.count) * 0.1).reshape(image.shape)
    outputs = net.forward()
    for name, expected in OPENCV_OUTPUTS[model].items():
        assert outputs[name].ravel()[:4] == pytest.approx(expected, abs=2e-5)
