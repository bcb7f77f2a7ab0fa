"""The hooks that write snapshots, and their checks of the free disk space."""

import shutil

import pytest

from caffe_lite.detection.training.hooks import snapshot
from caffe_lite.errors import CaffeError

from support.detectors import create_tiny_trainer, write_single_class_voc

DISK_BYTES = 10**9


@pytest.fixture
def make_trainer(tmp_path):
    data_directory = write_single_class_voc(tmp_path / "data", "abcdef")

    def create_with_defaults(*overrides, **options):
        overrides = "TRAIN.SCALES", 64, "TRAIN.USE_FLIPPED", False, *overrides
        return create_tiny_trainer(data_directory, tmp_path / "out", *overrides, **options)

    return create_with_defaults


def set_free_space(monkeypatch, free_bytes, total_bytes=DISK_BYTES):
    usage = total_bytes, total_bytes - free_bytes, free_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_snapshot_hook_writes_at_intervals_and_at_the_end(make_trainer):
    paths = make_trainer("TRAIN.SNAPSHOT_ITERS", 2, "TRAIN.SNAPSHOT_INFIX", "a").train(5)
    expected = [f"tiny_faster_rcnn_a_iter_{iteration}.caffemodel" for iteration in (2, 4, 5)]
    assert [path.name for path in paths] == expected


def test_snapshot_hook_renames_snapshot_of_another_run(make_trainer):
    (path,) = make_trainer().train(2)
    first_content = path.read_bytes()
    assert make_trainer(seed=9).train(2) == [path]
    assert path.read_bytes() != first_content
    assert path.with_suffix(".caffemodel.1").read_bytes() == first_content


def test_snapshot_hook_saves_progress_after_unreadable_image(make_trainer):
    trainer = make_trainer()
    image_path = trainer.data_loader.get_sample(2).example.image_path
    image_path.write_bytes(image_path.read_bytes()[:2000])
    with pytest.raises(CaffeError, match=f"{image_path.name}: cannot be decoded"):
        trainer.train(6)
    assert [path.name for path in trainer.snapshots] == ["tiny_faster_rcnn_iter_2.caffemodel"]


def test_snapshot_hook_ignores_disk_that_reports_no_size(make_trainer, monkeypatch):
    set_free_space(monkeypatch, 0, total_bytes=0)
    assert make_trainer().train(1)


def test_trainer_leaves_output_unchanged_if_no_snapshot_fits(make_trainer, monkeypatch):
    output = make_trainer().train(1)[-1].parent
    expected_contents = {path: path.read_bytes() for path in output.iterdir()}
    set_free_space(monkeypatch, 2_000_000)
    with pytest.raises(CaffeError, match=r"2 MB free, and a snapshot takes 2\.2 MB"):
        make_trainer()
    assert {path: path.read_bytes() for path in output.iterdir()} == expected_contents


def test_snapshot_hook_warns_if_only_some_snapshots_fit(make_trainer, monkeypatch, caplog):
    set_free_space(monkeypatch, 5_000_000)
    make_trainer("TRAIN.SNAPSHOT_ITERS", 1).train(3)
    assert "stop after 2 of its 3" in caplog.text


def test_snapshot_hook_stops_once_the_next_snapshot_cannot_fit(make_trainer, monkeypatch):
    def get_disk_usage(path):
        return DISK_BYTES, 0, 0 if trainer.snapshots else DISK_BYTES

    trainer = make_trainer("TRAIN.SNAPSHOT_ITERS", 2)
    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    with pytest.raises(CaffeError, match=" 0 MB free"):
        trainer.train(6)
    assert trainer.solver.iter == 2


def test_recovery_hook_keeps_only_the_latest_temporary_snapshot(make_trainer, monkeypatch):
    def record_states():
        paths = sorted(trainer.output.glob("*.solverstate"))
        saved_iterations.append([path.stem.rpartition("_")[2] for path in paths])

    monkeypatch.setattr(snapshot, "RECOVERY_INTERVAL_SECONDS", -1)
    trainer = make_trainer("TRAIN.SNAPSHOT_ITERS", 3)
    saved_iterations = []
    trainer.train(5, hooks=[trainer.create_recovery_hook(record_states)])
    assert saved_iterations == [["1"], ["2"], ["3"], ["3", "4"], ["3", "5"]]
