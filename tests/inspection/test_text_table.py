"""Plain-text tables."""

from caffe_lite.inspection.text_table import format_table


def test_format_table_aligns_multiline_cells_and_short_rows():
    rows = [["concat", "a\nlonger", "7"], ["input"], ["fc", "b", "1024"]]
    assert format_table(["layer", "bottoms", "size"], rows, right_aligned=[2]).splitlines() == [
        "layer   bottoms  size",
        "concat  a           7",
        "        longer",
        "input",
        "fc      b        1024",
    ]
