"""Fixtures for the tests of architectures."""

from dataclasses import replace

import pytest

from caffe_lite.datasets.opening import open_directory_split

from support.recipes import read_with_jittered_proposals

CUSTOM_LAYERS_SOURCE = """
    import caffe

    class Loss(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(1)

    class Copy(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

    class Proposals(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(1, 5)
"""


@pytest.fixture
def custom_module(write_file, tmp_path, monkeypatch):
    """The Python layers custom.Loss, custom.Copy and custom.Proposals, which only have shapes."""
    write_file("custom.py", CUSTOM_LAYERS_SOURCE)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def dataset(shapes_directory):
    """Five images of the demo set."""
    test_split = open_directory_split(shapes_directory, "test")
    return replace(test_split, examples=test_split.examples[:5])


@pytest.fixture(scope="module")
def proposal_dataset(shapes_directory):
    """The demo set's test images, with 60 proposals each."""
    return read_with_jittered_proposals(shapes_directory, "test")
