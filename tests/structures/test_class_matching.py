"""Comparison of class names that vary in case."""

import pytest

from caffe_lite.structures.class_matching import build_class_list, make_class_lookup, match_classes


@pytest.mark.parametrize(
    ("classes", "names", "expected"),
    [(["Cat"], ["cat"], [0]), (["K"], ["k", "K"], [-1, 0]), (["Ab", "aB"], ["ab", "aB"], [-1, 1])],
)
def test_match_classes_ignores_case_unless_a_list_distinguishes_it(classes, names, expected):
    assert match_classes(classes, names) == expected


def test_make_class_lookup_ignores_case_and_spacing():
    find_index = make_class_lookup(["cat", "hot dog"])
    assert [find_index(name) for name in ("Hot  Dog", "cat", "eel")] == [1, 0, -1]


def test_build_class_list_keeps_most_common_spelling_and_case_variants():
    assert build_class_list(["dog", "Dog", "Dog", "k", "K"], {"k", "K"}) == ["Dog", "K", "k"]
