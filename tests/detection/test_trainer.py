"""Trainer: its loop, its hooks, and the weights that it starts from and writes."""

import logging
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.hooks.base import Hook
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import LayerWeights, Weights, read_weights

from support.detectors import (
    copy_tiny_model,
    create_tiny_trainer,
    format_voc_object,
    write_one_image_dataset,
    write_single_class_voc,
    write_voc,
)
from support.nets import assert_close
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import create_trainer, replace_in_file, write_recipe

TARGET_MEANS = [0.01, -0.02, 0.1, 0.05]
TARGET_STDS = [0.1, 0.1, 0.2, 0.2]
NONZERO_MEANS = "TRAIN.BBOX_NORMALIZE_MEANS", str(TARGET_MEANS)


@pytest.fixture
def make_trainer(tmp_path):
    data_directory = tmp_path / "data"
    write_one_image_dataset(data_directory)

    def create_with_defaults(*overrides, **options):
        output = tmp_path / "out"
        return create_tiny_trainer(
            data_directory, output, "TRAIN.SCALES", 64, *overrides, **options
        )

    return create_with_defaults


@pytest.fixture
def default_sigint_handler():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def read_blobs(path, layer_name):
    return next(layer.blobs for layer in read_weights(path).layers if layer.name == layer_name)


class RecordingHook(Hook):
    def __init__(self, name, events, stop_iteration=None):
        self.name = name
        self.events = events
        self.stop_iteration = stop_iteration

    @contextmanager
    def wrap_loop(self, loop):
        self.solver = loop.solver
        self.record_event("enter")
        yield
        self.record_event("exit")

    def before_step(self, loop):
        self.record_event("before_step")

    def after_step(self, loop):
        self.record_event("after_step")

    def should_stop(self):
        return self.solver.iter == self.stop_iteration

    def after_training(self, loop):
        self.record_event("after_training")

    def record_event(self, event):
        self.events.append(f"{self.name} {event} {self.solver.iter}")


def test_train_nests_hooks_around_the_loop(make_trainer):
    events = []
    hooks = [RecordingHook("inner", events), RecordingHook("outer", events, stop_iteration=1)]
    make_trainer().train(5, hooks=hooks)
    assert events == [
        "outer enter 0",
        "inner enter 0",
        "outer before_step 0",
        "inner before_step 0",
        "inner after_step 1",
        "outer after_step 1",
        "inner after_training 1",
        "outer after_training 1",
        "inner exit 1",
        "outer exit 1",
    ]


def test_train_ends_with_snapshot_when_should_continue_is_false(make_trainer):
    trainer = make_trainer()
    (path,) = trainer.train(5, lambda: trainer.solver.iter < 2)
    assert path.name == "tiny_faster_rcnn_iter_2.caffemodel"


def test_train_writes_snapshot_before_raising_keyboard_interrupt(
    make_trainer, default_sigint_handler
):
    def send_sigint():
        signal.raise_signal(signal.SIGINT)
        return True

    trainer = make_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.train(5, send_sigint)
    assert Checkpoint.read(trainer.output).state.iter == 1


def test_train_result_depends_only_on_seed(tmp_path):
    data_directory = write_single_class_voc(tmp_path / "data", "abc")

    def train_with_seed(seed):
        return create_tiny_trainer(data_directory, tmp_path, seed=seed).train(5)[-1].read_bytes()

    default_weights = train_with_seed(None)
    assert train_with_seed(3) == default_weights  # RNG_SEED is 3.
    assert train_with_seed(4) != default_weights


def test_snapshot_folds_renamed_regressor_without_changing_the_net(make_trainer, tmp_path):
    model = copy_tiny_model(tmp_path, train=[('"bbox_pred"', '"my_boxes"')])
    trainer = make_trainer(*NONZERO_MEANS, solver=model / "solver.prototxt")
    path = trainer.train(2)[-1]

    params = trainer.solver.net.params
    stds = np.tile(TARGET_STDS, 4)
    means = np.tile(TARGET_MEANS, 4)
    stored_weights, stored_bias = read_blobs(path, "my_boxes")
    assert_close(stored_weights, params["my_boxes"][0].data * stds[:, None], 1e-6)
    assert_close(stored_bias, params["my_boxes"][1].data * stds + means, 1e-6)
    stored_rpn_weights = read_blobs(path, "rpn_bbox_pred")[0]
    np.testing.assert_array_equal(stored_rpn_weights, params["rpn_bbox_pred"][0].data)
    assert read_weights(path).info.box_form == "folded"


def test_snapshot_does_not_fold_regressor_of_unnormalized_targets(make_trainer):
    trainer = make_trainer("TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED", "False")
    stored_weights = read_blobs(trainer.train(1)[-1], "bbox_pred")[0]
    np.testing.assert_array_equal(stored_weights, trainer.solver.net.params["bbox_pred"][0].data)


@pytest.mark.parametrize("has_model_info", [True, False])
def test_trainer_unfolds_regressor_of_initial_weights(
    make_trainer, trained_weights, caplog, has_model_info
):
    weights = read_weights(trained_weights)
    classes = weights.info.classes
    if not has_model_info:
        weights.info = ModelInfo()
    with caplog.at_level(logging.INFO):
        path = make_trainer(*NONZERO_MEANS, weights=weights, classes=classes).train(0)[-1]
    expected_blobs = read_blobs(trained_weights, "bbox_pred")
    for actual, expected in zip(read_blobs(path, "bbox_pred"), expected_blobs, strict=True):
        assert_close(actual, expected, 1e-6)
    assert ("taken as folded" in caplog.text) != has_model_info


def test_weights_saved_in_training_form_give_the_same_boxes(
    make_trainer, shapes_directory, trained_weights, tmp_path
):
    def predict_boxes(weights_path):
        detector = caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", weights_path)
        return detector.score_rois(shapes_directory / "JPEGImages/000201.jpg")[1]

    weights = read_weights(trained_weights)
    trainer = make_trainer(*NONZERO_MEANS, "TEST.SCALES", 160, weights=weights)
    path = tmp_path / "unfolded.caffemodel"
    trainer.solver.net.save(path)
    assert read_weights(path).info.box_form == "normalized"
    assert_close(predict_boxes(path), predict_boxes(trained_weights))


@pytest.mark.parametrize(
    ("data_classes", "expected_classes"),
    [
        (["Triangle"], ["circle", "square", "triangle"]),
        (["arrow", "circle", "square"], ["circle", "square", "arrow"]),
        (["arrow", "square"], ["arrow", "square"]),
    ],
)
def test_trainer_keeps_class_indices_of_initial_weights(
    trained_weights, tmp_path, data_classes, expected_classes
):
    objects = "".join(format_voc_object(name, (5, 5, 40, 40)) for name in data_classes)
    data_directory = write_voc(tmp_path / "data", {"a": objects})
    trainer = create_tiny_trainer(data_directory, tmp_path, weights=read_weights(trained_weights))
    assert trainer.classes == expected_classes
    labels = trainer.data_loader(0).gt_boxes[:, 4].astype(int)
    assert [trainer.classes[label - 1] for label in labels] == list(map(str.lower, data_classes))


def test_trainer_rejects_solver_whose_weights_were_not_passed(tmp_path):
    model = write_recipe(tmp_path / "model", "end2end")
    replace_in_file(model / "solver.prototxt", "base_lr", "weights: 'old.caffemodel' base_lr")
    with pytest.raises(caffe.CaffeError, match="Trainer does not load this field"):
        create_trainer(model, write_one_image_dataset(tmp_path / "data"))


def test_trainer_rejects_mismatched_weights_before_measuring_targets(tmp_path, caplog):
    weights = Weights([LayerWeights("conv1", "Convolution", [np.zeros((2, 2)), np.zeros(2)])])
    model = write_recipe(tmp_path / "model", "matlab_rpn")
    with caplog.at_level(logging.INFO), pytest.raises(caffe.CaffeError, match="Add --reinit"):
        create_trainer(model, write_one_image_dataset(tmp_path / "data"), weights=weights)
    assert "Measuring the box targets" not in caplog.text


def test_trainer_requires_dataset_for_builtin_data_layer(tmp_path):
    with pytest.raises(caffe.CaffeError, match="needs a dataset"):
        create_trainer(write_recipe(tmp_path, "end2end"), None)


def test_trainer_without_dataset_trains_on_custom_data_layer(write_file, tmp_path):
    write_file(
        "constant_data.py",
        """
        import caffe

        class Ones(caffe.Layer):
            def reshape(self, bottom, top):
                for blob in top:
                    blob.reshape(1, 1)

            def forward(self, bottom, top):
                for blob in top:
                    blob.data[...] = 1
        """,
    )
    (tmp_path / "train.prototxt").write_text(
        """
        layer { name: "data" type: "Python" top: "x" top: "y"
                python_param { module: "constant_data" layer: "Ones" } }
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc"
                inner_product_param { num_output: 1 weight_filler { type: "gaussian" } } }
        layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "y" top: "loss" }
        """
    )
    solver_text = 'net: "train.prototxt" base_lr: 0.25 lr_policy: "fixed" max_iter: 20'
    (tmp_path / "solver.prototxt").write_text(solver_text)
    trainer = create_trainer(tmp_path, None)
    weights, bias = read_blobs(trainer.train()[-1], "fc")
    assert weights.item() + bias.item() == pytest.approx(1, abs=1e-4)
