"""py-faster-rcnn's 38 nets, and the bundled versions of them in models/."""

import json
import runpy

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.recipe import configure
from caffe_lite.inspection.summary import summarize_net
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

from support.paths import (
    GOLDEN_DIRECTORY,
    PY_FASTER_RCNN_ROOT,
    REPOSITORY_ROOT,
    requires_py_faster_rcnn,
)

BUNDLED_MODELS = REPOSITORY_ROOT / "models"
REFERENCE_MODELS = PY_FASTER_RCNN_ROOT / "models"
GOLDEN_NETS = json.loads((GOLDEN_DIRECTORY / "shapes.json").read_text())
END_TO_END_NETS = [name for name in GOLDEN_NETS if "end2end" in name]
STAGE_NETS = [name for name in GOLDEN_NETS if "end2end" not in name]
# py-faster-rcnn's Python layers give these blobs placeholder shapes that no forward pass has.
PLACEHOLDER_BLOBS = {"gt_boxes", "labels", "scores"}


def get_phase(name):
    return getattr(caffe, GOLDEN_NETS[name]["phase"])


def drop_split_entries(pairs):
    """Return a dict without the layers and blobs that Caffe inserts for fan-out."""
    return {name: value for name, value in pairs if "_split" not in name}


def assert_matches_golden_net(models_directory, name, cfg):
    golden = GOLDEN_NETS[name]
    net = caffe.Net(models_directory / name, get_phase(name), cfg=cfg)
    assert (net.inputs, net.outputs) == (golden["inputs"], golden["outputs"])
    layers = [(layer.name, layer.type) for layer in net.layers]
    assert layers == list(drop_split_entries(golden["layers"]).items())
    loss_weights = {blob: weight for blob, weight in net.blob_loss_weights.items() if weight}
    assert loss_weights == golden["loss_weights"]
    params = [[layer, [list(blob.shape) for blob in blobs]] for layer, blobs in net.params.items()]
    assert params == golden["params"]
    expected_shapes = drop_split_entries(golden["blobs"])
    assert list(net.blobs) == list(expected_shapes)
    for blob in expected_shapes.keys() - PLACEHOLDER_BLOBS:
        assert list(net.blobs[blob].shape) == expected_shapes[blob], blob

    if "blobs_after_forward" in golden:
        shapes = summarize_net(net.graph, {"data": (1, 3, 224, 320)}).blobs
        roi_count = 1 if "rois" in net.inputs else None
        for blob, shape in drop_split_entries(golden["blobs_after_forward"]).items():
            assert list(shapes[blob]) == [roi_count if size == "R" else size for size in shape], (
                blob
            )


def load_graph(models_directory, name):
    definition = NetDefinition.read(models_directory / name)
    graph = Graph(definition, Context(get_phase(name), caffe.Config()))
    graph.infer_shapes()
    return graph


def describe_layer_behavior(node):
    """Return a layer's scalar attributes and bottoms and, in training, its rates and fillers."""
    layer = node.layer
    description = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple)
    }
    description["bottoms"] = list(layer.spec.bottom)
    if layer.context.phase == caffe.TRAIN:
        description["rates"] = [(param.lr_mult, param.decay_mult) for param in layer.spec.param]
        description["fillers"] = [(param.filler.type, param.filler.std) for param in node.params]
    return description


def get_lr_mults(graph):
    return {
        node.layer.name: [param.lr_mult for param in node.layer.spec.param]
        for node in graph.nodes
        if node.params
    }


def read_solver_fields(path):
    message = SolverDefinition.read(path).message
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def assert_same_solvers_as_reference(net_name):
    reference_paths = list((REFERENCE_MODELS / net_name).parent.glob("*solver*"))
    assert reference_paths
    for reference_path in reference_paths:
        bundled_path = BUNDLED_MODELS / reference_path.relative_to(REFERENCE_MODELS)
        assert read_solver_fields(bundled_path) == read_solver_fields(reference_path)


@requires_py_faster_rcnn
@pytest.mark.parametrize("name", GOLDEN_NETS)
def test_py_faster_rcnn_net_has_golden_names_and_shapes(name):
    cfg = caffe.Config()
    if cfg_file := GOLDEN_NETS[name]["cfg_file"]:
        cfg.update_from_file(PY_FASTER_RCNN_ROOT / cfg_file)
    for section, values in GOLDEN_NETS[name]["cfg_overrides"].items():
        cfg.update({f"{section}.{key}": value for key, value in values.items()})
    assert_matches_golden_net(REFERENCE_MODELS, name, cfg)


@pytest.mark.parametrize("name", END_TO_END_NETS)
def test_bundled_end_to_end_net_has_golden_names_and_shapes(name):
    assert len(END_TO_END_NETS) == 10
    cfg = configure(NetDefinition.read(BUNDLED_MODELS / name), get_phase(name))
    assert_matches_golden_net(BUNDLED_MODELS, name, cfg)


@requires_py_faster_rcnn
@pytest.mark.parametrize("name", END_TO_END_NETS)
def test_bundled_end_to_end_net_has_settings_of_py_faster_rcnn(name):
    actual = list(map(describe_layer_behavior, load_graph(BUNDLED_MODELS, name).nodes))
    expected = list(map(describe_layer_behavior, load_graph(REFERENCE_MODELS, name).nodes))
    assert actual == expected
    assert_same_solvers_as_reference(name)


@pytest.mark.parametrize("name", STAGE_NETS)
def test_bundled_stage_net_has_golden_params_inputs_and_outputs(name):
    golden = GOLDEN_NETS[name]
    graph = load_graph(BUNDLED_MODELS, name)
    param_shapes = {
        node.layer.name: [list(param.shape) for param in node.params]
        for node in graph.nodes
        if node.params
    }
    assert param_shapes == dict(golden["params"])
    assert (graph.inputs, graph.outputs) == (golden["inputs"], golden["outputs"])


@requires_py_faster_rcnn
@pytest.mark.parametrize("name", [name for name in STAGE_NETS if "train" in name])
def test_bundled_stage_net_has_learning_rates_of_py_faster_rcnn(name):
    expected_lr_mults = get_lr_mults(load_graph(REFERENCE_MODELS, name))
    assert get_lr_mults(load_graph(BUNDLED_MODELS, name)) == expected_lr_mults
    assert_same_solvers_as_reference(name)


@requires_py_faster_rcnn
def test_configure_infers_py_faster_rcnn_config_from_end_to_end_net():
    expected_cfg = caffe.Config()
    expected_cfg.update_from_file(PY_FASTER_RCNN_ROOT / "experiments/cfgs/faster_rcnn_end2end.yml")
    definition = NetDefinition.read(
        BUNDLED_MODELS / "pascal_voc/ZF/faster_rcnn_end2end/train.prototxt"
    )
    assert configure(definition, caffe.TRAIN).to_flat_dict() == expected_cfg.to_flat_dict()


def test_bundled_zf_net_runs_forward_at_full_width():
    net = caffe.Net(BUNDLED_MODELS / "pascal_voc/ZF/faster_rcnn_end2end/test.prototxt", caffe.TEST)
    outputs = net.forward(data=np.zeros((1, 3, 224, 320)), im_info=[[224, 320, 1]])
    roi_count = len(net.blobs["rois"].data)
    assert roi_count > 0
    assert outputs["bbox_pred"].shape == (roi_count, 84)
    assert outputs["cls_prob"] == pytest.approx(1 / 21)


def test_bundled_prototxts_equal_generator_output():
    generate_files = runpy.run_path(str(BUNDLED_MODELS / "generate.py"))["generate_files"]
    texts = dict(generate_files())
    assert texts.keys() == {*BUNDLED_MODELS.rglob("*.prototxt"), *BUNDLED_MODELS.rglob("*.pt")}
    for path, text in texts.items():
        assert path.read_text() == text, "run `python models/generate.py`"
