"""Today's frame sources, and the registration of a new one."""

import json
from pathlib import Path

import numpy as np
import pytest

from caffe_lite import Detector
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.sources import registry
from caffe_lite.imaging.sources.base import Frame, PathSource
from caffe_lite.imaging.sources.registry import open_frame_source, open_paths

from support.labeled import create_image
from support.paths import TINY_MODEL_DIRECTORY


class ToyVideoSource(PathSource):
    """An .npy file of shape (N, H, W, 3), whose length is unknown in advance, as a stream's is."""

    def __init__(self, path):
        self.paths = [path]

    @classmethod
    def matches_path(cls, path):
        return path.suffix == ".npy"

    def __iter__(self):
        (path,) = self.paths
        for index, image in enumerate(np.load(path)):
            yield Frame(f"{path.with_suffix('')}_frame{index}", image)


@pytest.fixture
def video_path(tmp_path, monkeypatch):
    """A toy video of two frames, whose source is registered."""
    monkeypatch.setattr(registry, "PATH_SOURCES", [ToyVideoSource, *registry.PATH_SOURCES])
    frames = np.random.default_rng(0).integers(0, 256, (2, 60, 80, 3), np.uint8)
    np.save(tmp_path / "clip.npy", frames)
    return tmp_path / "clip.npy"


def test_open_paths_chains_files_and_directories(tmp_path):
    paths = [create_image(tmp_path / name) for name in ("z.jpg", "day/a.jpg", "day/b.png")]
    source = open_paths([tmp_path / "z.jpg", tmp_path / "day"])
    assert list(source) == [Frame(path, path) for path in paths]
    assert source.paths == paths
    assert source.frame_count == 3


def test_open_frame_source_copies_reused_buffer_of_generator():
    def capture_frames():
        buffer = np.empty((2, 2, 3), np.uint8)
        for level in range(3):
            buffer[:] = level
            yield buffer

    frames = list(open_frame_source(capture_frames()))
    assert [frame.image.max() for frame in frames] == [0, 1, 2]


def test_open_frame_source_does_not_copy_arrays_of_list():
    image = np.zeros((2, 2, 3), np.uint8)
    (frame,) = open_frame_source([image])
    assert frame.source_id is image
    assert frame.image is image


@pytest.mark.parametrize(
    ("images", "message"),
    [("absent", "no such file or directory"), (np.zeros((2, 2, 3)), "give a list"), (7, "not int")],
)
def test_open_frame_source_rejects_invalid_input_before_iteration(images, message):
    with pytest.raises(CaffeError, match=message):
        open_frame_source(images)


def test_detector_streams_new_source(video_path, trained_weights):
    detector = Detector(TINY_MODEL_DIRECTORY / "test.prototxt", trained_weights)
    results = list(detector.stream(video_path))
    assert [Path(result.source).name for result in results] == ["clip_frame0", "clip_frame1"]
    np.testing.assert_array_equal([result.image for result in results], np.load(video_path))
    assert [result.error for result in results] == [None, None]


def test_detect_command_reads_new_source(run_command, tmp_path, video_path, trained_weights):
    model_arguments = ["--def", TINY_MODEL_DIRECTORY / "test.prototxt", "--net", trained_weights]
    image_path = create_image(tmp_path / "a.jpg")
    status, _, _ = run_command(
        "detect", video_path, image_path, *model_arguments, "--output", "out"
    )
    assert status == 0
    records = json.loads((tmp_path / "out/detections.json").read_text())
    expected_names = [
        "clip_frame0_detections.jpg",
        "clip_frame1_detections.jpg",
        "a_detections.jpg",
    ]
    assert [Path(record["picture"]).name for record in records] == expected_names
