"""Pascal VOC XML, and the variants that labeling tools export."""

import numpy as np
import pytest

from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.readers.registry import read_annotation_file
from caffe_lite.errors import CaffeError

from support.detectors import format_voc_object, write_voc
from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_image,
    create_labeled_images,
    create_voc_xml,
    format_object,
    get_boxes_by_id,
    get_example_ids,
    list_issue_types,
    open_path,
)


def read_objects(directory, objects):
    (annotation,) = read_annotation_file(create_voc_xml(directory / "a.xml", objects))
    return annotation.objects


@pytest.mark.parametrize("purpose", ["train", "test"])
def test_voc_reader_accepts_floats_empty_tags_and_parts(tmp_path, purpose):
    person = (
        "<filename>other.png</filename><size><width/><depth/></size><object>"
        "<part><name>hand</name><bndbox><xmin>2</xmin></bndbox></part><name>person</name><bndbox>"
        "<xmin>26.0</xmin><xmax>57.25</xmax><ymin> 45.5 </ymin><ymax>5e1</ymax></bndbox></object>"
    )
    dataset = open_path(create_labeled_images(tmp_path, "a", person), purpose)
    assert get_boxes_by_id(dataset) == {"a": [[25, 44.5, 56.25, 49]]}
    assert dataset.classes == ["person"]
    assert dataset.issues == []


def test_voc_reader_accepts_upper_case_tags(tmp_path):
    assert read_objects(tmp_path, CAT_XML.upper()).boxes.tolist() == [CAT_BOX]


def test_voc_reader_encloses_cvat_rotated_box(tmp_path):
    rotation = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    unrotated = format_voc_object("cat", (20, 25, 60, 35))
    rotated = unrotated.replace("</object>", f"<attributes>{rotation}</attributes></object>")
    np.testing.assert_allclose(read_objects(tmp_path, rotated).boxes, [[34, 9, 44, 49]])


def test_voc_reader_counts_label_studio_export_from_0_and_infers_negatives(tmp_path):
    objects = "<owner><name>Label Studio</name></owner>" + CAT_XML.replace("11", "0")
    create_labeled_images(tmp_path / "images", "a", objects, tmp_path / "Annotations")
    create_image(tmp_path / "images/b.jpg")
    dataset = open_path(tmp_path)
    assert get_boxes_by_id(dataset) == {"a": [[0, 21, 29, 49]], "b": []}
    assert dataset.issues == []


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (CAT_XML[:-3], r"a.xml:3: not valid XML"),
        (CAT_XML.replace("11", "1,5"), r"a.xml: object 1 \('cat'\): <xmin> must be a number"),
        (
            CAT_XML + CAT_XML.replace("ymax", "y2"),
            r"a.xml: object 2 \('cat'\) has no <bndbox> with <ymax>",
        ),
        (format_object(""), "a.xml: object 1 has no <name>"),
    ],
    ids=["syntax", "number", "corner", "name"],
)
def test_voc_reader_names_invalid_annotation_and_excludes_its_image(tmp_path, objects, message):
    with pytest.raises(CaffeError, match=message):
        open_directory_split(write_voc(tmp_path, {"a": objects}), "trainval")
    dataset = open_directory_split(write_voc(tmp_path, {"a": objects, "b": CAT_XML}), "trainval")
    assert get_example_ids(dataset) == ["b"]
    assert list_issue_types(dataset) == [("a.xml", "BAD_ANNOTATION")]
