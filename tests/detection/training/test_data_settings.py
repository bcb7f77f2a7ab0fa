"""Defaults that `train` adapts to its data."""

import pytest

import caffe_lite as caffe
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.trainer import Trainer
from caffe_lite.detection.training import data_settings
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import read_weights

from support.paths import TINY_MODEL_DIRECTORY
from support.scenes import alternate_glyphs, draw_grid, write_scenes


def make_trainer(dataset, output_directory, *overrides, **options):
    solver = SolverDefinition.read(TINY_MODEL_DIRECTORY / "solver.prototxt")
    cfg = configure(solver, TRAIN, overrides=["TRAIN.SCALES", 160, *overrides])
    return Trainer(solver, dataset, cfg, output_directory, **options)


@pytest.fixture(scope="module")
def arrow_dataset(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("arrows") / "data", alternate_glyphs(a="<", b=">"))


def test_trainer_does_not_mirror_arrows_even_after_resuming(arrow_dataset, tmp_path):
    trainer = make_trainer(arrow_dataset, tmp_path)
    trainer.train(0)
    assert not trainer.solver.net.cfg.TRAIN.USE_FLIPPED
    resumed = make_trainer(arrow_dataset, tmp_path, resume=Checkpoint.read(tmp_path))
    assert not resumed.solver.net.cfg.TRAIN.USE_FLIPPED


def test_trainer_mirrors_arrows_when_the_setting_is_explicit(arrow_dataset, tmp_path):
    trainer = make_trainer(arrow_dataset, tmp_path, "TRAIN.USE_FLIPPED", True)
    assert trainer.solver.net.cfg.TRAIN.USE_FLIPPED


def test_trainer_stores_limits_for_dense_images_in_the_weights(tmp_path):
    dense_dataset = write_scenes(tmp_path / "data", draw_grid, 1, (352, 480))
    trainer = make_trainer(dense_dataset, tmp_path / "run", "TEST.RPN_POST_NMS_TOP_N", 700)
    settings = read_weights(trainer.train(0)[0]).info.settings
    assert settings["TEST.MAX_DETECTIONS"] == 400
    assert settings["TEST.RPN_POST_NMS_TOP_N"] == 700


def test_data_defaults_check_mirroring_once_per_instance(arrow_dataset, monkeypatch):
    checked_datasets = []
    monkeypatch.setattr(data_settings, "find_mirror_conflict", checked_datasets.append)
    defaults = data_settings.DataDefaults(arrow_dataset)
    defaults.adapt_settings(caffe.Config())
    defaults.adapt_settings(caffe.Config())
    assert len(checked_datasets) == 1
    data_settings.DataDefaults(arrow_dataset).adapt_settings(caffe.Config())
    assert len(checked_datasets) == 2
