"""Repeated runs and interruptions of the commands that write results lose nothing."""

import json
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from caffe_lite import Net

from support.detectors import format_voc_object, write_voc
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY

MODEL_ARGUMENTS = (
    *("--def", TINY_MODEL_DIRECTORY / "test.prototxt"),
    *("--net", REPOSITORY_ROOT / "tests/stored/v3/tiny_trained.caffemodel"),
    *("--cpu", "--batch-size", 1, "--output", "out"),
)


@pytest.fixture
def images(shapes_directory, tmp_path):
    """The relative paths of four different images, all named a.jpg."""
    paths = [f"{index}/a.jpg" for index in range(4)]
    for index, path in enumerate(paths):
        (tmp_path / path).parent.mkdir()
        shutil.copy(shapes_directory / f"JPEGImages/00000{index}.jpg", tmp_path / path)
    return paths


@pytest.fixture
def imdb(images, tmp_path):
    objects = dict.fromkeys("abcd", format_voc_object("circle", (5, 5, 40, 40)))
    data = write_voc(tmp_path / "data", objects, "test")
    for name, image in zip("abcd", images):
        shutil.copy(tmp_path / image, data / f"JPEGImages/{name}.jpg")
    return f"{data}:test"


def read_output_files(directory="out"):
    return {path.name: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_records():
    return json.loads(Path("out/detections.json").read_text())


def inject_before_second_forward(monkeypatch, action):
    """Call `action` before a net's second forward pass. Return a list with an item per pass."""
    run_forward = Net.run_forward
    passes = []

    def count_and_run_forward(net, *args, **kwargs):
        passes.append(net)
        if len(passes) == 2:
            action()
        return run_forward(net, *args, **kwargs)

    monkeypatch.setattr(Net, "run_forward", count_and_run_forward)
    return passes


@contextmanager
def use_interrupt_handler(signal_number):
    """Undo any SIG_IGN that the test process inherited, as it does under nohup."""
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def raise_memory_error():
    raise MemoryError


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def test_second_detect_keeps_first_records_and_their_files(run_command, images):
    run_command("detect", images[0], *MODEL_ARGUMENTS, "--features", "fc7")
    expected_files = read_output_files()
    expected_files["detections.json.1"] = expected_files.pop("detections.json")
    run_command("detect", images[1], *MODEL_ARGUMENTS, "--features", "fc7")
    assert expected_files.items() <= read_output_files().items()
    (record,) = read_records()
    assert record["picture"] == "out/a_detections_2.jpg"
    assert record["features"] == "out/a_detections_2.npz"


def test_detect_adds_no_files_if_repeated_or_told_to_overwrite(run_command, images):
    run_command("detect", images[0], *MODEL_ARGUMENTS)
    first_files = read_output_files()
    run_command("detect", images[0], *MODEL_ARGUMENTS)
    assert read_output_files() == first_files
    run_command("detect", images[1], *MODEL_ARGUMENTS, "--overwrite")
    assert read_output_files().keys() == first_files.keys()
    assert read_records()[0]["image"] == images[1]


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_detect_keeps_completed_records_on_signal(run_command, images, monkeypatch, signal_name):
    signal_number = getattr(signal, signal_name)
    inject_before_second_forward(monkeypatch, lambda: signal.raise_signal(signal_number))
    with use_interrupt_handler(signal_number):
        status, _, _ = run_command("detect", *images, *MODEL_ARGUMENTS)
    assert status == 128 + signal_number
    assert [record["image"] for record in read_records()] == images[:2]


def test_detect_keeps_completed_records_on_error(run_command, images, monkeypatch):
    inject_before_second_forward(monkeypatch, raise_memory_error)
    assert run_command("detect", *images, *MODEL_ARGUMENTS)[0] == 1
    assert read_records()[0]["image"] == images[0]


def test_second_test_and_reval_keep_earlier_results(run_command, imdb):
    test = "test", *MODEL_ARGUMENTS, "--imdb", imdb, "--vis"
    run_command(*test)
    expected_backups = {f"{name}.1": content for name, content in read_output_files().items()}
    run_command(*test, "--num_dets", 1)
    second_files = read_output_files()
    assert expected_backups.items() <= second_files.items()
    assert run_command("reval", "out/detections.npz.1", "--imdb", imdb)[0] == 0
    assert set(second_files.values()) <= set(read_output_files().values())


@pytest.mark.parametrize(
    ("command_name", "stop", "completed_count"),
    [("test", send_sigint, 2), ("rpn-generate", raise_memory_error, 1)],
)
def test_stopped_pass_resumes_with_equal_results(
    run_command, imdb, monkeypatch, command_name, stop, completed_count
):
    command = command_name, *MODEL_ARGUMENTS, "--imdb", imdb
    run_command(*command, "--output", "expected")
    passes = inject_before_second_forward(monkeypatch, stop)
    with use_interrupt_handler(signal.SIGINT):
        assert f"Stopped after {completed_count} of 4" in run_command(*command)[1]
    other_settings = "--set", "TEST.RPN_NMS_THRESH", 0.5
    assert "no interrupted run" in run_command(*command, "--resume", *other_settings)[2]

    assert run_command(*command, "--resume")[0] == 0
    assert len(passes) == 2 + 4 - completed_count
    assert read_output_files().keys() == read_output_files("expected").keys()
    (path,) = Path("out").glob("*.npz")
    with np.load(path) as actual, np.load(Path("expected", path.name)) as expected:
        np.testing.assert_equal(dict(actual), dict(expected))
