"""Tests of size-limited reads and of text decoding."""

import pytest

from caffe_lite import CaffeError
from caffe_lite.fileio.reading import read_bytes, read_text

from support.labeled import create_file


def test_read_bytes_rejects_file_above_limit(tmp_path):
    path = create_file(tmp_path / "a", bytes((1 << 20) + 1))
    with pytest.raises(CaffeError, match="a: this file is larger than the limit of 1 MiB"):
        read_bytes(path, max_bytes=1 << 20)


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), ("a\0b", "null byte")])
def test_read_bytes_names_reason_for_unreadable_path(tmp_path, name, reason):
    with pytest.raises(CaffeError, match=f"cannot read this file: .*{reason}"):
        read_bytes(tmp_path / name)


def test_read_text_drops_byte_order_mark_and_normalizes_line_endings(tmp_path):
    assert read_text(create_file(tmp_path / "a", "\ufeffé\r\nb\rc\n")) == "é\nb\nc\n"


def test_read_text_replaces_invalid_bytes(tmp_path):
    path = create_file(tmp_path / "a.txt", "# café\ncat".encode("latin-1"))
    assert read_text(path) == "# caf\ufffd\ncat"


def test_read_text_rejects_utf16(tmp_path):
    with pytest.raises(CaffeError, match=r"UTF-16 file.*save the file as UTF-8"):
        read_text(create_file(tmp_path / "a.txt", "cat".encode("utf-16")))
