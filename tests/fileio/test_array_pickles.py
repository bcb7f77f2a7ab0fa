"""Tests of the restricted reader of pickled arrays."""

import os
import pickle

import numpy as np
import pytest

from caffe_lite import CaffeError
from caffe_lite.fileio.array_pickles import read_array_lists

from support.labeled import create_file


class DirectoryMaker:
    """An object whose unpickling would create a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_read_array_lists_reads_each_protocol_dtype_and_order(tmp_path, protocol):
    expected = [[[1, 2, 30.5, 40], [0, 0, 79, 59]], [], [[5, 6, 27, 28], [3, 4, 9, 19]]]
    arrays = [
        np.array(expected[0], "f4"),
        np.empty((0, 4)),
        np.array(expected[2], ">u2", order="F"),
    ]
    path = create_file(tmp_path / "a.pkl", pickle.dumps(arrays, protocol))
    assert [array.tolist() for array in read_array_lists(path)] == expected


def test_read_array_lists_rejects_other_content_and_runs_no_code(tmp_path):
    maker = DirectoryMaker(tmp_path / "created")
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    arrays = np.array([maker]), np.array([1], object), np.array(["1"])
    values = [[maker], *([array] for array in arrays), {}, cyclic_list]
    truncated = pickle.dumps([np.ones((1, 4), np.float32)])[:-9]
    for content in [*map(pickle.dumps, values), truncated, b"", b"<html>"]:
        with pytest.raises(CaffeError, match=r"a\.pkl: not a valid pickle of a list of numeric"):
            read_array_lists(create_file(tmp_path / "a.pkl", content))
    assert not (tmp_path / "created").exists()


def test_read_array_lists_rejects_entries_multiplied_by_shared_references(tmp_path):
    path = create_file(tmp_path / "a.pkl", pickle.dumps([[[]] * 1000] * 1000))
    with pytest.raises(CaffeError, match="the lists repeat each other"):
        read_array_lists(path, depth=2)


def test_read_array_lists_rejects_setting_attributes_of_function(tmp_path):
    path = create_file(tmp_path / "a.pkl", b"c_codecs\nencode\nNb.")
    with pytest.raises(CaffeError, match="an object that is not an array"):
        read_array_lists(path)
