"""The metrics file and best weights of a resumed run."""

import shutil
from pathlib import Path

import pytest

from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.hooks.base import Hook
from caffe_lite.detection.validation import Validation, ValidationResult, Validator
from caffe_lite.evaluation.metrics_log import read_metrics
from caffe_lite.proto.nets import NetDefinition

from support.detectors import create_tiny_trainer, write_single_class_voc
from support.paths import TINY_MODEL_DIRECTORY


class SimulatedCrashError(Exception):
    pass


class CrashHook(Hook):
    """Ends the loop after an iteration's validation, and before its snapshot."""

    def after_step(self, loop):
        raise SimulatedCrashError


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    """Trainers that validate at each iteration. `train_one_step` sets the score."""
    data_directory = write_single_class_voc(tmp_path / "data")
    test_net = NetDefinition.read(TINY_MODEL_DIRECTORY / "test.prototxt")
    monkeypatch.setattr(Validator, "evaluate", lambda *_: None)

    def create_with_defaults(*overrides, output="out", resume=None, validation_image_count=2):
        dataset = open_directory_split(data_directory, "trainval")
        del dataset.examples[validation_image_count:]
        return create_tiny_trainer(
            data_directory,
            tmp_path / output,
            *("TRAIN.SCALES", 64, "TRAIN.USE_FLIPPED", False, *overrides),
            resume=Checkpoint.read(tmp_path / resume) if resume else None,
            validation=Validation(dataset, test_net, interval=1),
        )

    return create_with_defaults


def train_one_step(trainer, score, crash=False):
    """Train one iteration whose mAP is `score`, and return whether it is the best so far."""
    trainer.validator.evaluate = lambda weights: ValidationResult({"mAP": score}, "")
    end_iteration = trainer.solver.iter + 1
    if crash:
        with pytest.raises(SimulatedCrashError):
            trainer.train(end_iteration, hooks=[CrashHook()])
    else:
        trainer.train(end_iteration)
    validation_rows = [row for row in trainer.metrics.rows if "mAP" in row]
    return "best_checksum" in validation_rows[-1]


@pytest.fixture
def best_content(make_trainer):
    """The best weights of a run in out/, which are those of the second of three iterations."""
    trainer = make_trainer()
    assert [train_one_step(trainer, score) for score in (0.5, 0.9, 0.6)] == [True, True, False]
    return trainer.best_path.read_bytes()


def test_resume_in_copied_directory_keeps_metrics_and_best(make_trainer, best_content, tmp_path):
    (tmp_path / "copy").mkdir()
    for path in sorted((tmp_path / "out").iterdir(), reverse=True):
        shutil.copy(path, tmp_path / "copy")
    trainer = make_trainer(output="copy", resume="copy")
    assert trainer.solver.iter == 3
    assert read_metrics(trainer.metrics.path) == read_metrics(tmp_path / "out/metrics.jsonl")
    assert not train_one_step(trainer, 0.8)
    assert trainer.best_path.read_bytes() == best_content
    assert not list(trainer.output.glob("*.1"))


def test_resume_into_another_directory_copies_best(make_trainer, best_content):
    trainer = make_trainer(output="other", resume="out")
    assert not train_one_step(trainer, 0.8)
    assert trainer.best_path.read_bytes() == best_content


def test_resume_recovers_best_that_another_run_renamed(make_trainer, best_content):
    train_one_step(make_trainer("RNG_SEED", 9), 0.1)
    trainer = make_trainer(resume="out/tiny_faster_rcnn_iter_3.solverstate")
    assert trainer.best_path.read_bytes() == best_content


def test_resume_from_earlier_state_restores_its_best(make_trainer, best_content, tmp_path):
    trainer = make_trainer(resume="out/tiny_faster_rcnn_iter_1.solverstate")
    first_snapshot = tmp_path / "out/tiny_faster_rcnn_iter_1.caffemodel"
    assert trainer.best_path.read_bytes() == first_snapshot.read_bytes()
    assert Path(f"{trainer.best_path}.1").read_bytes() == best_content


def test_resume_keeps_best_from_after_the_last_state(make_trainer, tmp_path):
    crashed = make_trainer()
    train_one_step(crashed, 0.5)
    train_one_step(crashed, 0.9, crash=True)
    assert not train_one_step(make_trainer(resume="out"), 0.8)
    assert read_metrics(tmp_path / "out/metrics.jsonl.1")[-1]["mAP"] == 0.9


def test_resume_does_not_compare_scores_on_other_validation_data(make_trainer, best_content):
    trainer = make_trainer(resume="out", validation_image_count=1)
    assert train_one_step(trainer, 0.2)
    assert Path(f"{trainer.best_path}.1").read_bytes() == best_content


def test_resume_keeps_best_without_checksums_if_metrics_were_not_copied(make_trainer):
    stopped = make_trainer()
    train_one_step(stopped, 0.9, crash=True)
    stopped.metrics.rows[:] = [{"iteration": 1, "mAP": 0.9}]  # A row of format version 3.
    stopped.snapshot()
    stopped.metrics.path.unlink()
    assert not train_one_step(make_trainer(resume="out"), 0.8)
