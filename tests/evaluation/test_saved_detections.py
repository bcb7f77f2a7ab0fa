"""Tests of the files of saved boxes. Those in tests/stored must open in every later release."""

import pytest

from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.evaluation.saved_detections import read_detections

from support.evaluations import write_stored_images
from support.labeled import CAT_BOX
from support.paths import REPOSITORY_ROOT

STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored/v3"


@pytest.fixture
def dataset(tmp_path):
    return open_imdb(str(write_stored_images(tmp_path, "ab")), "")


def test_read_detections_opens_stored_file(dataset):
    rows_by_image, classes = read_detections(STORED_DIRECTORY / "detections.npz", dataset.examples)
    assert [rows.tolist() for rows in rows_by_image] == [[], [[*CAT_BOX, 0.75, 2]]]
    assert classes == ["é", "cat"]


def test_with_proposals_opens_stored_file(dataset):
    examples = with_proposals(dataset, [STORED_DIRECTORY / "proposals.npz"], "", "").examples
    proposals = [example.proposals.tolist() for example in examples]
    assert proposals == [[CAT_BOX, [0, 0, 40.5, 30]], []]
