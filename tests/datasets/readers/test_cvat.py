"""CVAT's XML export for images."""

import numpy as np
import pytest

from caffe_lite.datasets.readers.registry import read_annotation_file
from caffe_lite.errors import CaffeError

from support.labeled import CAT_BOX, create_file, create_image, get_boxes_by_id, open_path


def read_shapes(directory, shapes):
    text = f'<annotations><version>1.1</version><image name="a.jpg">{shapes}</image></annotations>'
    (annotation,) = read_annotation_file(create_file(directory / "annotations.xml", text))
    return annotation


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="cat" xtl="10.0" ytl="20" xbr="30" ybr="50"/>',
        '<box label="cat" xtl="5" ytl="25" xbr="35" ybr="45" rotation="90"/>',
        '<polygon label="cat" points="10,25;30,20;15,50"/>',
        '<ellipse label="cat" cx="20" cy="35" rx="15" ry="10" rotation="90"/>',
        '<mask label="cat" left="10" top="20" width="20" height="30"/><points/>',
    ],
    ids=["box", "rotated_box", "polygon", "ellipse", "mask_with_landmarks"],
)
def test_cvat_reader_encloses_shape(tmp_path, shapes):
    np.testing.assert_allclose(read_shapes(tmp_path, shapes).objects.boxes, [CAT_BOX])


def test_cvat_reader_takes_image_with_only_a_tag_as_negative(tmp_path):
    assert read_shapes(tmp_path, '<tag label="empty"/>').objects.names == []


def test_cvat_reader_reads_difficult_attribute(tmp_path):
    attribute = '<attribute name="difficult">true</attribute>'
    shapes = f'<box label="cat" xtl="1" ytl="2" xbr="9" ybr="9">{attribute}</box>'
    assert read_shapes(tmp_path, shapes).objects.difficult.tolist() == [True]


@pytest.mark.parametrize("shapes", ['<cuboid label="cat"/>', '<points label="cat" points="1,2"/>'])
def test_cvat_reader_excludes_image_whose_shape_has_no_box(tmp_path, shapes):
    annotation = read_shapes(tmp_path, shapes)
    assert annotation.objects is None
    assert [issue.type.name for issue in annotation.issues] == ["BAD_ANNOTATION"]


def test_cvat_reader_rejects_video_export(tmp_path):
    path = create_file(tmp_path / "annotations.xml", "<annotations><track/></annotations>")
    with pytest.raises(CaffeError, match="export it as 'CVAT for images'"):
        read_annotation_file(path)


@pytest.mark.parametrize("subset", ["Train", "Test"])
def test_open_imdb_takes_split_and_image_directory_from_cvat_subset(tmp_path, subset):
    box = '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="50"/>'
    images = ""
    for name in ("Train", "Test"):
        create_image(tmp_path / f"images/{name}/0.jpg")
        images += f'<image name="0.jpg" subset="{name}">{box}</image>'
    create_file(tmp_path / "annotations.xml", f"<annotations>{images}</annotations>")
    dataset = open_path(tmp_path, subset.lower())
    assert get_boxes_by_id(dataset) == {f"images/{subset}/0.jpg": [CAT_BOX]}
