"""Tests of the handling of paths from users' files."""

import pytest

from caffe_lite.fileio.paths import escape_file_name, normalize_windows_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'net: "C:\new\train"', 'net: "C:/new/train"'),
        (r'net: "caf\303\251"', r'net: "caf\303\251"'),
        (r'name: "a\nb"', r'name: "a\nb"'),
    ],
    ids=["typed path", "intentional escape", "other key"],
)
def test_normalize_windows_paths_changes_only_typed_paths(text, expected):
    assert normalize_windows_paths(text, "net") == expected


def test_escape_file_name_encodes_separators_and_leading_dot():
    assert escape_file_name("../a\\b%.txt") == "%2E.%2Fa%5Cb%25.txt"
