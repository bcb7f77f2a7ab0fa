"""Checkpoint: reading a trainer's solver state, and restoring its run."""

import logging
import re
import shutil

import numpy as np
import pytest

from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.snapshot_files import get_folded_weights
from caffe_lite.errors import CaffeError
from caffe_lite.proto.solver_states import read_solver_state, write_solver_state

from support.detectors import (
    create_tiny_trainer,
    format_voc_object,
    write_single_class_voc,
    write_voc,
)


@pytest.fixture
def make_trainer(tmp_path):
    default_directory = write_single_class_voc(tmp_path / "data")
    output = tmp_path / "out"

    def create_with_defaults(*overrides, resume=False, data_directory=default_directory):
        overrides = "TRAIN.SCALES", 64, "TRAIN.USE_FLIPPED", False, *overrides
        checkpoint = Checkpoint.read(output) if resume else None
        return create_tiny_trainer(data_directory, output, *overrides, resume=checkpoint)

    return create_with_defaults


def test_read_rejects_directory_without_state(tmp_path):
    with pytest.raises(CaffeError, match=r"there is no \.solverstate here"):
        Checkpoint.read(tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "value"),
    [("seconds", '"x"'), ("ranks", "[]"), pytest.param("seconds", "[" * 10**5, id="deep-nesting")],
)
def test_read_rejects_damaged_run_record(make_trainer, key, value):
    path = make_trainer().train(0)[-1].with_suffix(".solverstate")
    state = read_solver_state(path)
    state.run = re.sub(rf'"{key}": [\d.]+', f'"{key}": {value}', state.run, count=1)
    write_solver_state(path, state)
    with pytest.raises(CaffeError, match="record of the run is damaged"):
        Checkpoint.read(path)


def test_restore_warns_about_changed_settings_and_data(make_trainer, tmp_path, caplog):
    make_trainer().train(1)
    more_images = write_single_class_voc(tmp_path / "more", "abc")
    with caplog.at_level(logging.WARNING):
        make_trainer("TRAIN.BATCH_SIZE", 7, resume=True, data_directory=more_images)
    assert "TRAIN.BATCH_SIZE was 64 and is 7; the images or boxes differ" in caplog.text


def test_restore_rejects_changed_settings_among_several_runs(make_trainer):
    make_trainer().train(2)
    make_trainer("TRAIN.BATCH_SIZE", 7).train(1)
    with pytest.raises(CaffeError, match=r"BATCH_SIZE was 7.*\n.*iter_1\S+\n.*iter_2\S+$"):
        make_trainer(resume=True)


def test_restore_rejects_data_with_new_class(make_trainer, tmp_path):
    make_trainer().train(0)
    cats = write_voc(tmp_path / "cats", {"a": format_voc_object("cat", (5, 5, 40, 40))})
    with pytest.raises(CaffeError, match="did not have the classes cat"):
        make_trainer(resume=True, data_directory=cats)


def test_restore_rejects_missing_weights(make_trainer):
    make_trainer().train(0)[-1].unlink()
    with pytest.raises(CaffeError, match=r"out/\S+iter_0.caffemodel, are missing"):
        make_trainer(resume=True)


def test_restore_rejects_weights_of_another_iteration(make_trainer):
    first_path, second_path = make_trainer("TRAIN.SNAPSHOT_ITERS", 1).train(2)
    shutil.copy(first_path, second_path)
    with pytest.raises(CaffeError, match="is not the file that was written with it"):
        make_trainer(resume=True)


def test_restore_with_other_target_stds_predicts_the_same_boxes(make_trainer):
    stopped = make_trainer()
    stopped.train(1)
    resumed = make_trainer("TRAIN.BBOX_NORMALIZE_STDS", "[0.5, 0.5, 1, 1]", resume=True)
    expected_layers = get_folded_weights(stopped.solver.net).layers
    actual_layers = get_folded_weights(resumed.solver.net).layers
    for expected_layer, actual_layer in zip(expected_layers, actual_layers, strict=True):
        for expected_blob, actual_blob in zip(expected_layer.blobs, actual_layer.blobs):
            np.testing.assert_allclose(actual_blob, expected_blob, rtol=1e-6)
