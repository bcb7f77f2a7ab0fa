"""The hook that names the images on which training failed."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.detectors import create_tiny_trainer, write_single_class_voc


@pytest.fixture
def make_trainer(tmp_path):
    data_directory = write_single_class_voc(tmp_path / "data", "abcdef")
    return lambda: create_tiny_trainer(data_directory, tmp_path / "out", "TRAIN.SCALES", 64)


def test_non_finite_loss_names_image_and_blob_and_writes_no_snapshot(device, make_trainer):
    trainer = make_trainer()
    trainer.solver.step(3)
    trainer.solver.net.params["cls_score"][0].data[0, 0] = np.nan
    with pytest.raises(caffe.NonFiniteLossError, match="at iteration 3") as raised:
        trainer.train(6)
    assert str(trainer.data_loader.get_sample(3).example.image_path) in str(raised.value)
    assert "first bad blob is 'cls_score'" in str(raised.value)
    assert not list(trainer.output.glob("*iter*"))


def raise_failure(*arguments):
    raise caffe.CaffeError("simulated failure")


def test_error_in_iteration_names_image(make_trainer, monkeypatch):
    trainer = make_trainer()
    monkeypatch.setattr(trainer.solver.net, "run_backward", raise_failure)
    image_name = trainer.data_loader.get_sample(0).example.image_path.name
    with pytest.raises(caffe.CaffeError, match=f"failure\n  while training on .*{image_name}$"):
        trainer.train(1)


def test_error_in_hook_names_no_image(make_trainer):
    with pytest.raises(caffe.CaffeError, match=r"^simulated failure$"):
        make_trainer().train(1, raise_failure)
