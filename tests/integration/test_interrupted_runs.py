"""The files that remain after a kill or a full disk, and two runs that share a directory."""

import os
from pathlib import Path

import pytest
from filelock import FileLock

import caffe_lite as caffe
from caffe_lite.fileio.writing import append_text, write_file

from support.detectors import get_train_arguments, write_single_class_voc
from support.file_limits import limit_file_size
from support.paths import REPOSITORY_ROOT

PLAIN_SOLVER_TEXT = (REPOSITORY_ROOT / "tests/stored/v1/solver.prototxt").read_text()
STATE_NAME = "tiny_faster_rcnn_iter_1.solverstate"
WEIGHTS_NAME = "tiny_faster_rcnn_iter_1.caffemodel"


@pytest.fixture
def train(run_command, tmp_path):
    arguments = get_train_arguments(write_single_class_voc(tmp_path / "data"))
    command = "train", *arguments, "--cpu", "--set", "TRAIN.SCALES", 64, "--output", "out"
    return lambda *more_arguments: run_command(*command, *more_arguments)


@pytest.fixture
def solver_path(tmp_path, monkeypatch):
    """A path in the working directory, into which a plain solver writes its snapshots."""
    monkeypatch.chdir(tmp_path)
    return Path("solver.prototxt")


def read_files(directory, pattern="*_iter_*"):
    return {path.name: path.read_bytes() for path in Path(directory).glob(pattern)}


def test_state_is_beside_its_weights_at_every_step_of_replacing_a_snapshot(train, monkeypatch):
    # A kill would leave the directory as it is after one of the renames.
    def record_directory_after(function):
        def call_and_record(*arguments):
            function(*arguments)
            directory_states.append(read_files("out"))

        return call_and_record

    train("--iters", 1)
    first_run = read_files("out")
    directory_states = []
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, record_directory_after(getattr(os, name)))
    train("--iters", 1, "--set", "RNG_SEED", 9)

    second_run = directory_states[-1]
    assert second_run[WEIGHTS_NAME] != first_run[WEIGHTS_NAME]
    assert any(STATE_NAME not in files for files in directory_states)
    valid_pairs = [(run[STATE_NAME], run[WEIGHTS_NAME]) for run in (first_run, second_run)]
    for files in directory_states:
        assert set(first_run.values()) <= set(files.values())
        if STATE_NAME in files:
            assert (files[STATE_NAME], files[WEIGHTS_NAME]) in valid_pairs

    status, stdout, _ = train("--iters", 2, "--resume", f"out/{WEIGHTS_NAME}.1")
    assert status == 0
    assert f"{STATE_NAME}.1 at iteration 1" in stdout


def test_resume_from_earlier_snapshot_keeps_later_files(train):
    train("--iters", 2, "--set", "TRAIN.SNAPSHOT_ITERS", 1)
    Path("out/tiny_faster_rcnn_best.caffemodel").write_text("from --val")
    train("--iters", 3, "--resume")
    assert not read_files("out", "*.1")

    earlier_files = read_files("out", "[!.]*")
    assert train("--iters", 2, "--resume", f"out/{STATE_NAME}")[0] == 0
    assert set(earlier_files.values()) <= set(read_files("out", "*").values())
    assert Path("out/tiny_faster_rcnn_best.caffemodel.1").exists()


def test_full_disk_leaves_earlier_snapshots_resumable(train):
    train("--iters", 1)
    expected_files = read_files("out")
    with limit_file_size(300_000):
        status, _, stderr = train("--iters", 2, "--resume")
    assert status == 1
    assert "iter_2.caffemodel: cannot write this file" in stderr
    assert read_files("out") == expected_files
    assert not read_files("out", ".*.partial")
    assert "at iteration 1" in train("--iters", 2, "--resume")[1]


def test_train_rejects_unwritable_directory_before_training(train):
    Path("out/.lock").mkdir(parents=True)  # Permissions would not stop root.
    status, stdout, stderr = train()
    assert status == 1
    assert "out: cannot write here" in stderr
    assert "Iteration 0" not in stdout


def test_locked_directory_rejects_second_run(train, run_command):
    train("--iters", 1)
    partial_path = Path("out/.0123.caffemodel.partial")
    partial_path.touch()
    expected_files = read_files("out", "*")
    with FileLock("out/.lock"):
        results = train("--iters", 1), run_command("finetune", "data", "--output", "out")
        assert read_files("out", "*") == expected_files
    for status, _, stderr in results:
        assert status == 1
        assert "another run is training in this directory" in stderr

    assert train("--iters", 2, "--resume")[0] == 0
    assert not partial_path.exists()


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
def test_solver_snapshot_keeps_snapshot_of_another_solver(solver_path, snapshot_format):
    solver_path.write_text(f"{PLAIN_SOLVER_TEXT} snapshot_format: {snapshot_format}")
    first = caffe.get_solver(solver_path)
    second = caffe.get_solver(solver_path)
    first.net.params["fc"][1].data[...] = 7
    state_path = first.snapshot()
    assert first.snapshot() == state_path
    first_files = read_files(".")
    assert len(first_files) == 2

    with limit_file_size(20), pytest.raises(caffe.CaffeError, match="cannot write this file"):
        second.snapshot()
    assert read_files(".") == {f"{name}.1": content for name, content in first_files.items()}
    second.snapshot()
    second.restore(f"{state_path}.1")
    assert second.net.params["fc"][1].data == 7


def test_solver_does_not_train_from_fillers_instead_of_pretrained_weights(solver_path):
    solver_path.write_text(f'{PLAIN_SOLVER_TEXT} weights: "hf:timm/vgg16.tv_in1k"')
    solver = caffe.get_solver(solver_path)
    with pytest.raises(caffe.CaffeError, match=r"solver.prototxt:.* is not loaded"):
        solver.step(1)
    solver.net.params["fc"][1].data[...] = 7
    solver.step(1)
    assert solver.iter == 1


def test_write_file_syncs_content_before_renaming_and_directory_after(tmp_path, monkeypatch):
    def record_sync(descriptor):
        syncs.append((os.fstat(descriptor).st_ino, path.exists()))

    path = tmp_path / "file"
    syncs = []
    monkeypatch.setattr(os, "fsync", record_sync)
    write_file(path, "text")
    assert syncs == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_append_text_leaves_no_partial_line_on_full_disk(tmp_path):
    path = tmp_path / "metrics.jsonl"
    append_text(path, "first\n")
    with limit_file_size(10), pytest.raises(caffe.CaffeError, match="cannot write"):
        append_text(path, "too long\n")
    assert path.read_text() == "first\n"
