"""Tests of the incrementally written JSON list."""

import json
from contextlib import closing

import pytest

from caffe_lite import CaffeError
from caffe_lite.fileio.json_list import JsonListWriter

from support.file_limits import limit_file_size


def test_append_leaves_valid_json_after_each_item(tmp_path):
    items = [{"a": 1}, "b", [2, 3]]
    with closing(JsonListWriter(tmp_path / "list.json")) as writer:
        for count, item in enumerate(items, 1):
            writer.append(item)
            assert json.loads(writer.path.read_text()) == items[:count]


def test_append_keeps_earlier_items_after_write_error(tmp_path):
    with closing(JsonListWriter(tmp_path / "list.json")) as writer:
        writer.append({"a": 1})
        with limit_file_size(40), pytest.raises(CaffeError, match="json: cannot write"):
            writer.append("x" * 100)
        assert json.loads(writer.path.read_text()) == [{"a": 1}]
