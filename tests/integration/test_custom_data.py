"""Common mistakes in training on a custom dataset, and how the commands respond to them."""

import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.proto.weights import read_weights

from support.detectors import (
    copy_tiny_model,
    create_tiny_trainer,
    format_voc_object,
    get_train_arguments,
    write_single_class_voc,
    write_voc,
)
from support.nets import format_layer
from support.paths import PY_FASTER_RCNN_ROOT, TINY_MODEL_DIRECTORY, requires_py_faster_rcnn

TINY_SOLVER = TINY_MODEL_DIRECTORY / "solver.prototxt"
TINY_TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"
INITIAL_SNAPSHOT = "tiny_faster_rcnn_iter_0.caffemodel"


@pytest.fixture
def data_directory(tmp_path):
    return write_single_class_voc(tmp_path / "data")


@pytest.fixture
def sparse_directory(tmp_path):
    """One image with an object, and two without."""
    images = {"a": format_voc_object("x", (5, 5, 40, 40)), "b": "", "c": ""}
    return write_voc(tmp_path / "sparse", images)


def test_train_needs_only_solver_and_directory(run_command, data_directory):
    arguments = "--solver", TINY_SOLVER, "--imdb", data_directory, "--iters", 1, "--output", "."
    assert run_command("train", *arguments)[0] == 0
    assert read_weights("tiny_faster_rcnn_iter_1.caffemodel").info.box_form == "folded"


def test_train_reinitializes_heads_of_another_shape_only_on_request(
    run_command, trained_weights, tmp_path
):
    images = {name: format_voc_object(name, (5, 5, 40, 40)) for name in "abcd"}
    five_class_edits = [
        ("'num_classes': 4", "'num_classes': 5"),
        ("num_output: 4\n", "num_output: 5\n"),
        ("num_output: 16\n", "num_output: 20\n"),
    ]
    model = copy_tiny_model(tmp_path, train=five_class_edits)
    arguments = get_train_arguments(write_voc(tmp_path / "data", images), model)
    command = "train", *arguments, "--weights", trained_weights

    status, _, stderr = run_command(*command)
    assert status == 1
    assert "Add --reinit" in stderr
    assert re.findall(r"train.prototxt:\d+: layer '(\w+)'", stderr) == ["cls_score", "bbox_pred"]

    assert run_command(*command, "--reinit", "--iters", 0, "--output", ".")[0] == 0
    weights = read_weights(INITIAL_SNAPSHOT)
    assert weights.info.classes == list("abcd")
    expected_conv1 = read_weights(trained_weights).layers[1].blobs[0]
    np.testing.assert_array_equal(weights.layers[1].blobs[0], expected_conv1)


def test_inspect_reports_all_unknown_names_at_once(run_command, tmp_path):
    typos = [
        ("num_output: 32", "num_outptu: 32"),
        ('type: "ROIPooling"', 'type: "PSROIPooling"'),
        ("roi_pooling_param", "psroi_pooling_param"),
        ('type: "Softmax"\n  bottom: "cls_score"', 'type: "Sofmax"\n  bottom: "cls_score"'),
    ]
    path = copy_tiny_model(tmp_path, test=typos) / "test.prototxt"
    status, _, stderr = run_command("inspect", path)
    assert status == 1
    assert len(stderr.splitlines()) == 4
    errors = re.findall(r"test.prototxt:(\d+): layer '(\w+)': unknown [\w ]+ '(\w+)'", stderr)
    assert [layer for _, layer, _ in errors] == ["conv2", "roi_pool5", "roi_pool5", "cls_prob"]
    lines = path.read_text().split("\n")
    for line_number, _, unknown_name in errors:
        assert unknown_name in lines[int(line_number) - 1]


def test_trainer_rejects_layers_with_different_anchors(data_directory, tmp_path):
    model = copy_tiny_model(tmp_path)
    path = model / "train.prototxt"
    path.write_text(path.read_text().replace("[2, 3, 4]", "[2, 4, 8]", 1))
    with pytest.raises(caffe.CaffeError, match="Give both the same"):
        create_tiny_trainer(data_directory, tmp_path, solver=model / "solver.prototxt")


def test_trainer_logs_anchor_coverage(shapes_directory, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        create_tiny_trainer(shapes_directory, tmp_path, "TRAIN.USE_FLIPPED", True)
    assert re.search(r"anchors cover (9\d|100)\.\d% at IoU 0.5", caplog.text)


def test_train_shows_memory_use_and_explains_out_of_memory(
    run_command, data_directory, monkeypatch
):
    def run_out_of_memory(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(type(get_cpu_ops()), "roi_pool_forward", run_out_of_memory)
    status, stdout, stderr = run_command("train", *get_train_arguments(data_directory), "--cpu")
    assert re.search(r"\nconv1 .* 1x16x80x160 .* 821.0 kB ", stdout)
    assert "take up to" in stdout
    assert status == 1
    assert "layer 'roi_pool5': out of memory" in stderr
    assert "TRAIN.BATCH_SIZE" in stderr


def test_trainer_names_and_trains_on_image_too_narrow_for_any_anchor(device, tmp_path, caplog):
    images = {"wide": format_voc_object("x", (5, 2, 60, 19))}
    trainer = create_tiny_trainer(write_voc(tmp_path / "data", images, size=(20, 400)), tmp_path)
    assert re.search(r"no anchor fits .*wide.jpg", caplog.text)
    trainer.train(2)
    losses = trainer.metrics.rows[-1]["losses"]
    assert losses["rpn_cls_loss"] == 0
    assert losses["rpn_loss_bbox"] == 0
    assert losses["loss_cls"] > 0


def test_trainer_leaves_out_images_without_objects(sparse_directory, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        trainer = create_tiny_trainer(sparse_directory, tmp_path)
    assert len(trainer.data_loader.examples) == 1
    assert "Left out 2 images with no objects (--set TRAIN.USE_EMPTY_IMAGES" in caplog.text


def test_trainer_uses_images_without_objects_as_negatives(device, sparse_directory, tmp_path):
    overrides = "TRAIN.USE_EMPTY_IMAGES", True, "TRAIN.USE_FLIPPED", False, "TRAIN.SCALES", 80
    trainer = create_tiny_trainer(sparse_directory, tmp_path, *overrides)
    has_box_loss = {}
    for iteration in range(3):
        trainer.train(iteration + 1)
        losses = trainer.metrics.rows[-1]["losses"]
        assert losses["rpn_cls_loss"] > 0
        assert losses["loss_cls"] > 0
        image_id = trainer.data_loader.get_sample(iteration).example.id
        has_box_loss[image_id] = losses["loss_bbox"] + losses["rpn_loss_bbox"] > 0
    assert has_box_loss == {"a": True, "b": False, "c": False}


@pytest.mark.parametrize(
    ("settings", "expects_warning"),
    [("batch_norm_param { use_global_stats: true }", False), ("", True)],
)
def test_train_warns_about_batch_norm_without_global_stats(
    run_command, data_directory, tmp_path, settings, expects_warning
):
    relu = 'layer {\n  name: "relu3"'
    batch_norm = format_layer("BatchNorm", "conv3", "conv3", settings, "bn3")
    model = copy_tiny_model(tmp_path, train=[(relu, batch_norm + relu)])
    _, stdout, _ = run_command("train", *get_train_arguments(data_directory, model), "--iters", 0)
    has_warning = bool(re.search(r"train.prototxt:\d+: these BatchNorm .*: bn3", stdout))
    assert has_warning == expects_warning


@requires_py_faster_rcnn
def test_train_accepts_unmodified_resnet_of_a_fork(run_command, data_directory):
    net_path = min((PY_FASTER_RCNN_ROOT.parent / "wild").glob("Eniac*/**/train.prototxt"))
    Path("solver.prototxt").write_text(f'net: "{net_path}" base_lr: 0 lr_policy: "fixed"')
    status, stdout, stderr = run_command(
        *("train", "--solver", "solver.prototxt", "--imdb", data_directory, "--cpu"),
        *("--init", "msra", "--iters", 1, "--set", "TRAIN.BATCH_SIZE", 2, "TRAIN.SCALES", 200),
    )
    assert (status, stderr) == (0, "")
    assert "BatchNorm layers" not in stdout
    shutil.rmtree("output")  # The snapshot takes hundreds of megabytes.


def train_at_small_scales(run_command, data_directory, *overrides):
    run_command(
        *(
            "train",
            "--solver",
            TINY_SOLVER,
            "--imdb",
            data_directory,
            "--iters",
            0,
            "--output",
            ".",
        ),
        *("--set", "TRAIN.SCALES", "[100, 120, 140]", "TRAIN.MAX_SIZE", 200, *overrides),
    )


@pytest.mark.parametrize(("overrides", "expected_scale"), [((), 120), (("TEST.SCALES", 600), 600)])
def test_detector_defaults_to_image_size_of_training(
    run_command, data_directory, overrides, expected_scale
):
    train_at_small_scales(run_command, data_directory, *overrides)
    test_cfg = caffe.Detector(TINY_TEST_NET, INITIAL_SNAPSHOT).net.cfg.TEST
    assert (expected_scale,) == test_cfg.SCALES
    assert test_cfg.MAX_SIZE == 200


def test_detect_warns_about_input_settings_that_differ_from_training(run_command, data_directory):
    train_at_small_scales(run_command, data_directory)
    image_path = data_directory / "JPEGImages/a.jpg"
    command = "detect", "--def", TINY_TEST_NET, "--net", INITIAL_SNAPSHOT, image_path
    assert "warning" not in run_command(*command)[1]
    _, stdout, _ = run_command(*command, "--set", "TEST.SCALES", 300, "PIXEL_MEANS", "0,0,0")
    assert "TEST.SCALES is [300], but the weights were made for [120]" in stdout
    assert "warning: PIXEL_MEANS is" in stdout


def test_snapshot_records_both_poolers_of_a_net(data_directory, tmp_path):
    settings = "roi_align_param { pooled_h: 2 pooled_w: 2 }"
    second_pooler = format_layer("ROIAlign", "conv5 rois", "aligned", settings)
    second_pooler += format_layer("Silence", "aligned", "")
    first_pooler = 'layer {\n  name: "roi_pool5"'
    edits = [(first_pooler, second_pooler + first_pooler)]
    model = copy_tiny_model(tmp_path, train=edits, test=edits)
    trainer = create_tiny_trainer(data_directory, tmp_path, solver=model / "solver.prototxt")
    detector = caffe.Detector(model / "test.prototxt", trainer.train(1)[-1])
    assert len(detector.net.info.geometry["RoI features"]) == 2
