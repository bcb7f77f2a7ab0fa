"""Tests of numbered backups."""

import pytest

from caffe_lite.fileio.backups import find_sibling_file, preserve_files, rename_to_backups
from caffe_lite.fileio.writing import write_file

from support.labeled import create_file


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_rename_to_backups_gives_all_files_first_unused_number(tmp_path):
    for name in "a", "b", "b.1":
        create_file(tmp_path / name, name)
    rename_to_backups(tmp_path / "a", tmp_path / "b", tmp_path / "absent")
    assert read_directory(tmp_path) == {"a.2": "a", "b.2": "b", "b.1": "b.1"}


def test_preserve_files_keeps_backups_if_any_file_differs(tmp_path):
    paths = [create_file(tmp_path / name, "earlier") for name in "ab"]
    with preserve_files(*paths):
        write_file(paths[0], "later")
    assert read_directory(tmp_path) == {"a": "later", "a.1": "earlier", "b.1": "earlier"}


def test_preserve_files_restores_names_if_nothing_differs(tmp_path):
    paths = [create_file(tmp_path / name, "earlier") for name in "ab"]
    with pytest.raises(MemoryError), preserve_files(*paths):
        write_file(paths[0], "earlier")
        raise MemoryError
    assert read_directory(tmp_path) == {"a": "earlier", "b": "earlier"}


@pytest.mark.parametrize(("name", "expected"), [("a.1", "b.1"), ("a.2", "b"), ("a", "b")])
def test_find_sibling_file_prefers_backup_with_same_number(tmp_path, name, expected):
    create_file(tmp_path / "b.1", "")
    assert find_sibling_file(tmp_path / name, "b") == tmp_path / expected
