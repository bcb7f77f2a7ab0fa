"""The choice of images for the contact sheet."""

from caffe_lite.visualization.contact_sheet import select_examples

from support.labeled import CAT_XML, create_labeled_images, format_object, open_path


def test_select_examples_starts_with_issues_and_includes_every_class(tmp_path):
    create_labeled_images(tmp_path, map(str, range(40)))
    create_labeled_images(tmp_path, "y", format_object("zebra"))
    create_labeled_images(tmp_path, "z", CAT_XML * 2)
    tiles = [(example.id, note) for example, note in select_examples(open_path(tmp_path))]
    assert tiles[:2] == [("z", "box is repeated"), ("y", "")]
    assert len(set(tiles)) == 20
