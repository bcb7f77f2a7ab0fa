"""The precedence of the sources of settings."""

import pytest

import caffe_lite as caffe
from caffe_lite.config import Config
from caffe_lite.detection.architectures.checkout_settings import apply_checkout_edits
from caffe_lite.detection.recipe import get_settings_to_store, infer_phase
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights, read_weights

from support.checkouts import (
    configure_testing,
    configure_training,
    make_snapshot,
    write_anchors,
    write_checkout,
    write_config,
)
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY


@pytest.fixture
def model_directory(tmp_path):
    return write_checkout(tmp_path)


def test_configure_applies_overrides_over_file_over_stored_settings(tmp_path):
    stored = {"TEST.MAX_SIZE": 1, "TEST.NMS": 0.1, "TEST.RPN_MIN_SIZE": 1}
    (tmp_path / "cfg.yml").write_text("TEST: {NMS: 0.2, RPN_MIN_SIZE: 2}")
    cfg = configure_testing(
        TINY_MODEL_DIRECTORY,
        Weights([], ModelInfo(settings=stored)),
        cfg_file=tmp_path / "cfg.yml",
        overrides=["TEST.RPN_MIN_SIZE", "16"],
    )
    assert cfg.get_changed_values() == {"TEST.HAS_RPN": True, "TEST.MAX_SIZE": 1, "TEST.NMS": 0.2}


def test_configure_marks_only_user_settings_as_explicit(model_directory, tmp_path):
    write_config(tmp_path, "__C.TEST.NMS = 0.1")
    weights = make_snapshot({"TEST.MAX_SIZE": 500, "TEST.MAX_DETECTIONS": 300, "checkout_keys": []})
    cfg = configure_testing(model_directory, weights, overrides=["TEST.MAX_DETECTIONS", "300"])
    assert cfg.get_explicit_keys() == {"TEST.MAX_DETECTIONS"}
    cfg.TEST.MAX_SIZE = 600
    assert cfg.get_explicit_keys() == {"TEST.MAX_DETECTIONS", "TEST.MAX_SIZE"}


@pytest.mark.parametrize(("name", "phase"), [("train", caffe.TRAIN), ("test", caffe.TEST)])
def test_infer_phase_distinguishes_training_net_from_test_net(name, phase):
    assert infer_phase(NetDefinition.read(TINY_MODEL_DIRECTORY / f"{name}.prototxt")) == phase


def test_configure_applies_yaml_and_overrides_over_config_py(model_directory, tmp_path):
    write_config(tmp_path, "__C.RNG_SEED = unknown\n__C.TEST.NMS = .1\n__C.TEST.SCALES = (900,)")
    path = tmp_path / "cfg.yml"
    path.write_text("TEST: {NMS: 0.3}\nTRAIN: {SCALES: [200]}")
    cfg = configure_training(model_directory, cfg_file=path, overrides=["RNG_SEED", "5"])
    assert (cfg.RNG_SEED, cfg.TEST.NMS, cfg.TEST.SCALES) == (5, 0.3, (900,))


def test_configure_prefers_checkout_of_net_to_working_directory(
    model_directory, tmp_path, monkeypatch
):
    write_config(tmp_path, "__C.TEST.NMS = 0.1")
    write_config(tmp_path / "other", "__C.TEST.NMS = 0.2")
    monkeypatch.chdir(tmp_path / "other" / "lib")
    assert configure_testing(model_directory).TEST.NMS == 0.1
    assert configure_testing(TINY_MODEL_DIRECTORY).TEST.NMS == 0.2


def test_configure_keeps_input_settings_of_snapshot_when_testing(model_directory, tmp_path):
    write_config(tmp_path, "__C.PIXEL_MEANS = (1, 2, 3)\n__C.TEST.NMS = 0.1")
    write_anchors(tmp_path, "base_size=8")
    assert configure_testing(
        model_directory, make_snapshot({"checkout_keys": []})
    ).get_changed_values() == {
        "TEST.HAS_RPN": True,
        "TEST.NMS": 0.1,
    }
    assert configure_testing(model_directory, Weights([])).ANCHOR_BASE_SIZE == 8


def test_configure_keeps_pixel_means_of_snapshot_over_checkout_edits_in_base(
    model_directory, tmp_path
):
    write_config(tmp_path, "__C.PIXEL_MEANS = (1, 2, 3)")
    base = Config()
    apply_checkout_edits(base, NetDefinition.read(model_directory / "test.prototxt"), caffe.TEST)
    assert base.PIXEL_MEANS.ravel().tolist() == [1, 2, 3]
    cfg = configure_testing(model_directory, make_snapshot({"PIXEL_MEANS": [4, 5, 6]}), base)
    assert cfg.PIXEL_MEANS.ravel().tolist() == [4, 5, 6]


def test_configure_ignores_edits_for_snapshot_trained_without_checkout_unless_requested(
    model_directory, tmp_path
):
    write_config(tmp_path, "__C.TEST.NMS = 0.1\n__C.TEST.SCALES = (900,)")
    weights = read_weights(next((REPOSITORY_ROOT / "tests/stored/v3").glob("*.caffemodel")))
    assert configure_testing(model_directory, weights).TEST.NMS == 0.3
    assert (
        configure_testing(model_directory, weights, overrides=["USE_CHECKOUT", "True"]).TEST.NMS
        == 0.1
    )


def test_configure_follows_later_edit_only_of_keys_stored_from_checkout(model_directory, tmp_path):
    write_config(tmp_path, "__C.TEST.NMS = 0.1\n__C.TEST.MAX_SIZE = 100")
    stored = get_settings_to_store(
        configure_training(model_directory, overrides=["TEST.MAX_SIZE", "150"])
    )
    write_config(tmp_path, "__C.TEST.NMS = 0.2\n__C.TEST.MAX_SIZE = 200")
    cfg = configure_testing(model_directory, make_snapshot(stored))
    assert (cfg.TEST.NMS, cfg.TEST.MAX_SIZE) == (0.2, 150)
