"""Fast R-CNN, the MATLAB release and the forks, through the command line."""

import json
import re
from pathlib import Path

import pytest

import caffe_lite as caffe
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.proposals import write_proposals
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import read_weights

from support import forks
from support.detectors import format_voc_object, write_voc
from support.paths import (
    MATLAB_MODELS_DIRECTORY,
    PY_FASTER_RCNN_ROOT,
    REPOSITORY_ROOT,
    TINY_MODEL_DIRECTORY,
    requires_py_faster_rcnn,
)
from support.recipes import (
    find_solver_file,
    parse_mean_ap,
    read_with_jittered_proposals,
    replace_in_file,
    write_recipe,
)

TINY_TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"


@pytest.fixture
def fast_rcnn_directory(tmp_path):
    return write_recipe(tmp_path / "model", "fast_rcnn")


@pytest.fixture
def evaluation_imdb(shapes_directory):
    return f"{shapes_directory}:test"


@pytest.fixture
def image_path(shapes_directory):
    return open_directory_split(shapes_directory, "test").examples[0].image_path


@pytest.fixture
def run_successfully(run_command):
    """A function that runs a command, asserts its success, and returns its stdout and stderr."""

    def run_and_check(*arguments):
        status, stdout, stderr = run_command(*arguments)
        assert status == 0, stderr
        return stdout + stderr

    return run_and_check


def test_fast_rcnn_learns_from_rpn_proposals(
    run_command,
    run_successfully,
    fast_rcnn_directory,
    shapes_directory,
    evaluation_imdb,
    trained_weights,
):
    rpn = "--def", TINY_TEST_NET, "--net", trained_weights, "--set", "TEST.RPN_POST_NMS_TOP_N", 100
    run_successfully("rpn-generate", "--imdb", shapes_directory, "--output", ".", *rpn)
    proposals = "--proposals", f"{trained_weights.stem}_rpn_proposals.npz"
    training = "--imdb", f"{shapes_directory}:trainval", "--output", ".", "--iters", 200
    validation = "--val", evaluation_imdb, "--metric", "voc07"
    solver = fast_rcnn_directory / "solver.prototxt"
    output = run_successfully("train", "--solver", solver, *training, *proposals, *validation)

    def evaluate_snapshot(*options):
        prototxt = fast_rcnn_directory / "test.prototxt"
        model = "--def", prototxt, "--net", "fast_rcnn_iter_200.caffemodel"
        data = "--imdb", evaluation_imdb, "--metric", "voc07"
        return parse_mean_ap(run_command("test", *model, *data, *options))

    mean_ap = evaluate_snapshot(*proposals)
    assert mean_ap > 0.6
    assert f"validation mAP = {mean_ap:.4f}" in output
    proposer = "--rpn-def", TINY_TEST_NET, "--rpn-net", trained_weights
    assert evaluate_snapshot(*proposer) > 0.6
    assert evaluate_snapshot(*proposer, "--set", "TEST.SCALES", [140, 160]) > 0.6


def test_train_reports_missing_or_unusable_proposals(
    run_command, fast_rcnn_directory, shapes_directory, evaluation_imdb
):
    def get_error(*options, model_directory=fast_rcnn_directory):
        solver = model_directory / "solver.prototxt"
        return run_command(
            "train", "--solver", solver, "--iters", 1, "--imdb", evaluation_imdb, *options
        )[2]

    assert re.search("selective_search_data.*--proposals", get_error(), re.DOTALL)

    omitted_example, *examples = read_with_jittered_proposals(shapes_directory, "test").examples
    boxes = [example.proposals for example in examples]
    scores = [example.proposals[:, 0] for example in examples]
    write_proposals("p.npz", examples, boxes, scores)
    assert omitted_example.image_path.name in get_error("--proposals", "p.npz")
    assert "takes no proposals" in get_error(
        "--proposals", "p.npz", model_directory=TINY_MODEL_DIRECTORY
    )
    assert "multiple" in get_error("--set", "TRAIN.IMS_PER_BATCH", 3, "TRAIN.PROPOSAL_METHOD", "gt")


def test_detect_requires_both_rpn_options_for_fast_rcnn(
    run_command, fast_rcnn_directory, image_path, trained_weights
):
    model = "--def", fast_rcnn_directory / "test.prototxt", "--net", trained_weights
    assert "--rpn-def and --rpn-net" in run_command("detect", image_path, *model)[2]
    assert (
        "go together" in run_command("detect", image_path, *model, "--rpn-net", trained_weights)[2]
    )


def test_proposal_method_is_restored_for_resuming_but_not_for_testing(
    run_command, run_successfully, fast_rcnn_directory, evaluation_imdb
):
    train = "train", "--solver", fast_rcnn_directory / "solver.prototxt", "--imdb", evaluation_imdb
    methods = "TRAIN.PROPOSAL_METHOD", "gt", "TEST.PROPOSAL_METHOD", "gt"
    run_successfully(*train, "--iters", 1, "--set", *methods, "TEST.SCALES", [96, 128, 160])
    output = run_successfully(*train, "--iters", 2, "--resume")
    assert "by 'gt'" in output
    assert "warning" not in output

    weights_path = "output/default/shapes_test/fast_rcnn_iter_2.caffemodel"
    model = "--def", fast_rcnn_directory / "test.prototxt", "--net", weights_path
    assert "--proposals" in run_command("test", *model, "--imdb", evaluation_imdb)[2]
    rpn_cfg = configure(NetDefinition.read(TINY_TEST_NET), caffe.TEST, read_weights(weights_path))
    assert rpn_cfg.TEST.SCALES == (128,)


def test_rpn_generate_covers_unlabeled_test_split(
    run_successfully, fast_rcnn_directory, trained_weights, tmp_path
):
    write_voc(tmp_path / "data", {"a": format_voc_object("circle", (5, 5, 40, 40))})
    write_voc(tmp_path / "data", {"b": ""}, "test")
    (tmp_path / "data/Annotations/b.xml").unlink()
    generate = "rpn-generate", "--def", TINY_TEST_NET, "--net", trained_weights, "--output", "."
    run_successfully(*generate, "--imdb", "data")
    run_successfully(*generate, "--imdb", "data:trainval")  # This renames the first file.
    first_file = f"{trained_weights.stem}_rpn_proposals.npz.1"
    model = "--def", fast_rcnn_directory / "test.prototxt", "--net", trained_weights
    run_successfully("test", *model, "--imdb", "data:test", "--proposals", first_file)


@requires_py_faster_rcnn
def test_py_faster_rcnn_fast_rcnn_net_trains_and_is_evaluated(
    run_command, run_successfully, tmp_path
):
    directory = PY_FASTER_RCNN_ROOT / "models/pascal_voc/VGG_CNN_M_1024/fast_rcnn"
    annotations = {
        "a": format_voc_object("bolt", (5, 5, 40, 40)),
        "b": format_voc_object("bolt", (30, 10, 70, 50)),
    }
    write_voc(tmp_path / "data", annotations)
    write_voc(
        tmp_path / "data", {"c": format_voc_object("bolt", (20, 5, 60, 45))}, "test", size=(64, 80)
    )
    options = "--output", ".", "--set", "TRAIN.SCALES", 120
    options += "TRAIN.PROPOSAL_METHOD", "gt", "TEST.PROPOSAL_METHOD", "gt"
    training = "--init", "msra", "--iters", 2, "--imdb", "data:trainval"
    run_successfully("train", "--solver", directory / "solver.prototxt", *training, *options)

    # Every RoI is a bolt, so training must raise that class's bias from 0 and lower all others.
    weights_path = "vgg_cnn_m_1024_fast_rcnn_iter_2.caffemodel"
    weights = read_weights(weights_path)
    bias = {layer.name: layer.blobs for layer in weights.layers}["cls_score"][1]
    assert (bias > 0).nonzero()[0].tolist() == [1]

    model = "--def", directory / "test.prototxt", "--net", weights_path
    assert parse_mean_ap(run_command("test", *model, "--imdb", "data:test", *options)) == 1


def test_matlab_rpn_and_fast_rcnn_learn_and_detect(
    run_command, run_successfully, shapes_directory, evaluation_imdb, image_path, tmp_path
):
    rpn_directory = write_recipe(tmp_path / "rpn_model", "matlab_rpn")
    rpn_solver = find_solver_file(rpn_directory)
    replace_in_file(rpn_solver, "base_lr", "max_iter: 200\nbase_lr")
    data = "--imdb", f"{shapes_directory}:trainval", "--output", "."
    validation = "--val", evaluation_imdb, "--val-every", 100
    validation += "--set", "TEST.RPN_POST_NMS_TOP_N", 20
    output = run_successfully("train", "--solver", rpn_solver, *data, *validation)
    rows = map(json.loads, Path("metrics.jsonl").read_text().splitlines())
    validation_rows = [row for row in rows if "recall" in row]
    assert [row["iteration"] for row in validation_rows] == [100, 200]
    assert validation_rows[-1]["recall_at"]["0.5"] > 0.9
    assert "validation average recall" in output
    assert "Validation recall" in Path("report.html").read_text()

    rpn_prototxt = rpn_directory / "test.prototxt"
    rpn = "--def", rpn_prototxt, "--net", "rpn_best.caffemodel"
    run_successfully("rpn-generate", *rpn, *data, "--set", "TEST.RPN_POST_NMS_TOP_N", 100)
    head_directory = write_recipe(tmp_path / "head", "matlab_fast_rcnn")
    training = "--proposals", "rpn_best_rpn_proposals.npz", "--iters", 300
    run_successfully("train", "--solver", find_solver_file(head_directory), *data, *training)

    model = "--def", head_directory / "test.prototxt", "--net", "fast_rcnn_iter_300.caffemodel"
    model += "--rpn-def", rpn_prototxt, "--rpn-net", "rpn_best.caffemodel"
    assert parse_mean_ap(run_command("test", *model, "--imdb", evaluation_imdb)) > 0.6
    assert re.search(r"\d (circle|square|triangle)", run_successfully("detect", image_path, *model))


def test_train_lists_class_count_lines_of_matlab_prototxts(run_command, evaluation_imdb, tmp_path):
    solver = find_solver_file(write_recipe(tmp_path / "head", "matlab_fast_rcnn", class_count=3))
    options = "--imdb", evaluation_imdb, "--iters", 1, "--set", "TRAIN.PROPOSAL_METHOD", "gt"
    stderr = run_command("train", "--solver", solver, *options)[2]
    assert re.findall(r"(\w+)\.prototxt:\d+: layer '(\w+)'", stderr) == [
        (stem, name) for stem in ("train_val", "test") for name in ("cls_score", "bbox_pred")
    ]


def test_train_rejects_metric_for_matlab_rpn(run_command, evaluation_imdb, tmp_path):
    solver = find_solver_file(write_recipe(tmp_path / "rpn_model", "matlab_rpn"))
    options = "--imdb", evaluation_imdb, "--iters", 1, "--val", evaluation_imdb, "--metric", "coco"
    assert "by its recall" in run_command("train", "--solver", solver, *options)[2]


@pytest.mark.parametrize("stage", ["rpn", "fast_rcnn"])
def test_inspect_accepts_bundled_matlab_vgg16_files(run_successfully, stage):
    for path in (REPOSITORY_ROOT / "models" / f"{stage}_prototxts/VGG16").iterdir():
        assert "conv5_3" in run_successfully("inspect", path)


@requires_py_faster_rcnn
def test_matlab_release_zf_nets_train_and_detect(run_successfully, evaluation_imdb, image_path):
    rpn_directory = MATLAB_MODELS_DIRECTORY / "rpn_prototxts/ZF"
    head_directory = MATLAB_MODELS_DIRECTORY / "fast_rcnn_prototxts/ZF"
    options = "--imdb", evaluation_imdb, "--output", ".", "--set", "TRAIN.SCALES", 200
    rpn_solver = rpn_directory / "solver_60k80k.prototxt"
    run_successfully("train", "--solver", rpn_solver, "--iters", 2, *options)
    Path("head").write_text(
        f'net: "{head_directory}/train_val.prototxt" base_lr: 1e-4 lr_policy: "fixed" max_iter: 2'
    )
    options += "TRAIN.PROPOSAL_METHOD", "gt"
    output = run_successfully("train", "--solver", "head", "--init", "msra", *options)
    assert "accuarcy" in output  # That release spells its blob so.

    head = "--def", head_directory / "test.prototxt", "--net", "head_iter_2.caffemodel"
    rpn_weights = "solver_60k80k_iter_2.caffemodel"
    rpn = "--rpn-def", rpn_directory / "test.prototxt", "--rpn-net", rpn_weights
    run_successfully("detect", image_path, *head, *rpn)


@pytest.mark.parametrize("make_nets", [forks.make_rfcn_nets, forks.make_pvanet_nets])
def test_train_test_and_time_accept_fork(run_successfully, evaluation_imdb, tmp_path, make_nets):
    directory = forks.write_model(tmp_path / "model", make_nets())
    solver = directory / "solver.prototxt"
    replace_in_file(solver, "base_lr", "test_iter: 1 test_interval: 1 base_lr")
    data = "--imdb", evaluation_imdb, "--cpu"
    output = run_successfully(
        "train", "--solver", solver, *data, "--iters", 1, "--output", directory
    )
    assert "validated with --val" in output
    prototxt = directory / "test.prototxt"
    run_successfully(
        "test", "--def", prototxt, "--net", directory / "tiny_iter_1.caffemodel", *data
    )
    for path in (solver, prototxt):
        run_successfully("time", path, "--iterations", 1, "--cpu")
