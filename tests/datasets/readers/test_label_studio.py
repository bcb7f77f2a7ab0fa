"""Label Studio's native JSON export."""

import json

import pytest

from caffe_lite.datasets.readers.registry import read_annotation_file

from support.labeled import create_file, create_image, get_boxes_by_id, open_path

RECTANGLE = {"x": 12.5, "y": 50, "width": 25, "height": 25}
EXPECTED_BOX = [10, 30, 29, 44]


def make_task(url, values):
    region = {"id": "r", "original_width": 80, "original_height": 60}
    results = [region | {"value": value} for value in values] + [{"type": "relation"}]
    return {"data": {"image": url}, "annotations": [{"result": results}]}


def read_values(directory, values):
    path = create_file(directory / "project.json", json.dumps([make_task("a.jpg", values)]))
    (annotation,) = read_annotation_file(path)
    return annotation


@pytest.mark.parametrize(
    "values",
    [
        [RECTANGLE | {"rectanglelabels": ["cat"]}],
        [RECTANGLE, RECTANGLE | {"labels": ["cat"]}],
        [{"points": [[12.5, 50], [37.5, 75]], "polygonlabels": ["cat"]}],
    ],
    ids=["rectangle", "separate_label", "polygon"],
)
def test_label_studio_reader_converts_percentages_to_pixels(tmp_path, values):
    assert read_values(tmp_path, values).objects.boxes.tolist() == [EXPECTED_BOX]


@pytest.mark.parametrize(
    "value", [{"rle": [1], "brushlabels": ["cat"]}, RECTANGLE], ids=["brush", "no_label"]
)
def test_label_studio_reader_excludes_image_with_unusable_region(tmp_path, value):
    annotation = read_values(tmp_path, [value])
    assert annotation.objects is None
    assert [issue.type.name for issue in annotation.issues] == ["BAD_ANNOTATION"]


@pytest.mark.parametrize("upload_name", ["a%20b.jpg", "0a1b2c30-a%20b.jpg"])
def test_open_imdb_matches_uploads_and_skips_unfinished_tasks(tmp_path, upload_name):
    tasks = [
        make_task(f"/data/upload/1/{upload_name}", [RECTANGLE | {"rectanglelabels": ["cat"]}]),
        {"data": {"image": "/data/upload/1/c.jpg"}, "annotations": []},
    ]
    create_image(tmp_path / "a b.jpg")
    create_image(tmp_path / "c.jpg")
    path = create_file(tmp_path / "project-1.json", json.dumps(tasks))
    assert get_boxes_by_id(open_path(tmp_path)) == {"a b": [EXPECTED_BOX]}
    assert get_boxes_by_id(open_path(path)) == {"a b": [EXPECTED_BOX]}
