"""A py-faster-rcnn checkout's edits in nets, scripts, training and resumed runs."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.config import Config
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.proto.weights import read_weights

from support.checkouts import (
    configure_training,
    write_anchors,
    write_checkout,
    write_config,
    write_module,
)
from support.detectors import format_voc_object, write_voc
from support.paths import REPOSITORY_ROOT


@pytest.fixture
def model_directory(tmp_path):
    return write_checkout(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], 0.5), (["USE_CHECKOUT", "True"], 0.6), (["TRAIN.FG_THRESH", "0.6"], 0.6)],
)
def test_restore_defaults_ignores_edits_for_state_trained_without_checkout_unless_requested(
    model_directory, tmp_path, overrides, expected
):
    write_config(tmp_path, "__C.TRAIN.FG_THRESH = 0.6")
    checkpoint = Checkpoint.read(REPOSITORY_ROOT / "tests/stored/v2")
    cfg = checkpoint.restore_defaults(configure_training(model_directory, overrides=overrides))
    assert expected == cfg.TRAIN.FG_THRESH


@pytest.mark.parametrize(("overrides", "expected"), [([], 0.2), (["TRAIN.BG_THRESH_LO", "0"], 0)])
def test_restore_defaults_keeps_recorded_hyperparameter_unless_explicit(
    model_directory, overrides, expected
):
    checkpoint = Checkpoint.read(REPOSITORY_ROOT / "tests/stored/v2")
    checkpoint.run.settings["TRAIN.BG_THRESH_LO"] = 0.2
    cfg = configure_training(model_directory, base=checkpoint.get_settings(), overrides=overrides)
    assert expected == checkpoint.restore_defaults(cfg).TRAIN.BG_THRESH_LO


def test_run_gives_script_the_edits_of_its_checkout(tmp_path):
    write_config(tmp_path, "__C.TEST.NMS = 0.125")
    script = write_module(
        tmp_path, "script", "from fast_rcnn.config import cfg\nprint(cfg.TEST.NMS)"
    )
    command = [sys.executable, "-m", "caffe_lite", "run", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "0.125\n"


def test_net_uses_checkout_anchors_only_with_process_wide_cfg(model_directory, tmp_path):
    write_anchors(tmp_path, "base_size=8, ratios=[1], scales=[2, 3, 4]")
    net = caffe.Net(model_directory / "test.prototxt", caffe.TEST)
    anchors = next(
        node.layer.base_anchors for node in net.graph.nodes if node.layer.name == "proposal"
    )
    np.testing.assert_array_equal(anchors[:, 2] - anchors[:, 0] + 1, [16, 24, 32])
    assert caffe.cfg.get_assigned_values() == {}
    with pytest.raises(caffe.CaffeError, match="make 9 anchors"):
        caffe.Net(model_directory / "test.prototxt", caffe.TEST, cfg=Config())


def test_train_writes_weights_that_keep_settings_without_checkout(
    model_directory, tmp_path, run_command
):
    write_config(tmp_path, "__C.TRAIN.SCALES = __C.TEST.SCALES = (96,)")
    write_anchors(tmp_path, "base_size=8, ratios=[1], scales=[2, 3, 4]")
    data = write_voc(tmp_path / "data", {"a": format_voc_object("part", (10, 10, 30, 30))})
    options = "--imdb", data, "--iters", 0, "--output", "out", "--cpu"
    status, output, _ = run_command(
        "train", "--solver", model_directory / "solver.prototxt", *options
    )
    assert status == 0
    assert f"Using TRAIN.SCALES [96] from {tmp_path}" in output
    shutil.rmtree(tmp_path / "lib")
    weights = read_weights(next((tmp_path / "out").glob("*.caffemodel")))
    cfg = caffe.Detector(model_directory / "test.prototxt", weights).net.cfg
    assert (cfg.TEST.SCALES, cfg.ANCHOR_BASE_SIZE, cfg.ANCHOR_SCALES) == ((96,), 8, (2, 3, 4))
