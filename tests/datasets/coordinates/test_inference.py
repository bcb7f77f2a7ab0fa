"""Boxes of images that were resized after labeling, or that have an orientation tag."""

import json
from functools import partial

import numpy as np
import pytest

from caffe_lite.errors import CaffeError

from support.detectors import format_voc_object
from support.labeled import create_file, create_image, create_voc_xml, list_issue_types, open_path

OBJECT_EDGES = (8, 12, 24, 28)
"""The object's x1, y1, x2, y2 in the upright image, as edges between pixels."""
EXPECTED_BOX = [8, 12, 23, 27]
UPRIGHT_TO_STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).T,
    8: lambda pixels: np.rot90(pixels, -1),
}


def draw_object(size, is_visible=True):
    pixels = np.zeros(size, np.uint8)
    if is_visible:
        x1, y1, x2, y2 = OBJECT_EDGES
        pixels[y1:y2, x1:x2] = 255
    return pixels


def find_edges(pixels):
    rows, columns = np.nonzero(pixels)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def write_voc_xml(directory, edges, size, stem="a"):
    x1, y1, x2, y2 = edges
    create_voc_xml(
        directory / f"{stem}.xml", format_voc_object("cat", (x1 + 1, y1 + 1, x2, y2)), size
    )


def write_cvat_voc_xml(directory, edges, size):
    source = "".join(f"<{tag}>Unknown</{tag}>" for tag in ("database", "annotation", "image"))
    objects = format_voc_object("cat", [float(edge) for edge in edges])
    create_voc_xml(directory / "a.xml", f"<source>{source}</source>{objects}", size)


def write_coco_json(directory, edges, size, contributor="", **fields):
    x1, y1, x2, y2 = edges
    box = {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
    content = {
        "info": {"contributor": contributor},
        "images": [{"id": 1, "file_name": "a.jpg", "height": size[0], "width": size[1]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [box | fields],
    }
    create_file(directory / "labels.json", json.dumps(content))


def write_cvat_xml(directory, edges, size):
    box = '<box label="cat" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*edges)
    image = f'<image name="a.jpg" height="{size[0]}" width="{size[1]}">{box}</image>'
    create_file(directory / "annotations.xml", f"<annotations>{image}</annotations>")


def write_label_studio_json(directory, edges, size):
    x1, y1, x2, y2 = 100 * np.divide(edges, size[::-1] * 2)
    value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rectanglelabels": ["cat"]}
    result = {"original_height": size[0], "original_width": size[1], "value": value}
    task = {"data": {"image": "a.jpg"}, "annotations": [{"result": [result]}]}
    create_file(directory / "project.json", json.dumps([task]))


def read_boxes(imdb):
    return np.concatenate([example.objects.boxes for example in open_path(imdb).examples])


def assert_all_on_object(imdb, image_count=1):
    np.testing.assert_allclose(read_boxes(imdb), [EXPECTED_BOX] * image_count, atol=1e-9)


@pytest.mark.parametrize(
    "write_labels", [write_voc_xml, write_coco_json, write_cvat_xml, write_label_studio_json]
)
@pytest.mark.parametrize("factors", [(0.5, 0.5), (2, 2), (0.75, 0.75), (0.5, 1.5), (0.75, 4 / 3)])
def test_open_imdb_scales_boxes_of_resized_image(tmp_path, write_labels, factors):
    create_image(tmp_path / "a.jpg", pixels=draw_object((60, 80)))
    stated_size = round(60 * factors[1]), round(80 * factors[0])
    write_labels(tmp_path, np.multiply(OBJECT_EDGES, factors * 2).tolist(), stated_size)
    assert_all_on_object(tmp_path)


@pytest.mark.parametrize("stale_size", [(30, 40), (120, 160), (80, 60), (61, 80)])
def test_open_imdb_keeps_boxes_when_stated_size_is_stale(tmp_path, stale_size):
    create_image(tmp_path / "a.jpg", pixels=draw_object((60, 80)))
    write_voc_xml(tmp_path, OBJECT_EDGES, stale_size)
    assert_all_on_object(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(60, 80), (64, 64)])
def test_open_imdb_puts_boxes_on_object_for_any_orientation_and_stated_size(
    tmp_path, orientation, size
):
    stored = UPRIGHT_TO_STORED[orientation](draw_object(size)).copy()
    create_image(tmp_path / "a.jpg", pixels=stored, orientation=orientation)
    for edges in (OBJECT_EDGES, find_edges(stored)):
        for stated_size in {None, size, stored.shape}:
            write_voc_xml(tmp_path, edges, stated_size)
            assert_all_on_object(tmp_path)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_open_imdb_scales_and_rotates_boxes_together(tmp_path, orientation):
    stored = UPRIGHT_TO_STORED[orientation](draw_object((60, 80))).copy()
    create_image(tmp_path / "a.jpg", pixels=stored, orientation=orientation)
    for edges in (OBJECT_EDGES, find_edges(stored)):
        for stated_size in (120, 160), tuple(2 * np.array(stored.shape)):
            write_voc_xml(tmp_path, 2 * np.array(edges), stated_size)
            assert_all_on_object(tmp_path)


def test_open_imdb_decides_each_image_when_conventions_are_mixed(tmp_path):
    stored = UPRIGHT_TO_STORED[3](draw_object((60, 80))).copy()
    for index, edges in enumerate([OBJECT_EDGES, find_edges(stored)] * 2):
        create_image(tmp_path / f"{index}.jpg", pixels=stored, orientation=3)
        write_voc_xml(tmp_path, edges, (60, 80), index)
    assert_all_on_object(tmp_path, 4)


def test_open_imdb_takes_rotation_from_other_split_when_pixels_are_blank(tmp_path):
    create_image(
        tmp_path / "test/a.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=3
    )
    write_voc_xml(tmp_path / "test", (56, 32, 72, 48), (60, 80))
    create_image(
        tmp_path / "train/b.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=6
    )
    write_voc_xml(tmp_path / "train", (50, 5, 78, 20), (60, 80), "b")
    assert_all_on_object(f"{tmp_path}:test")


def test_open_imdb_keeps_boxes_that_fit_only_upright_image_despite_stored_size(tmp_path):
    for stem, edges in ("a", OBJECT_EDGES), ("b", (5, 50, 20, 78)):
        create_image(
            tmp_path / f"{stem}.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=6
        )
        write_voc_xml(tmp_path, edges, (60, 80), stem)
    assert read_boxes(tmp_path).tolist() == [EXPECTED_BOX, [5, 50, 19, 77]]


def test_open_imdb_scales_boxes_when_many_fit_smaller_stated_size(tmp_path):
    for index in range(6):
        create_image(tmp_path / f"{index}.jpg", pixels=draw_object((60, 80), is_visible=False))
        write_voc_xml(tmp_path, (4, 6, 12, 14), (30, 40), index)
    assert_all_on_object(tmp_path, 6)


def test_open_imdb_scales_boxes_of_one_enlarged_image_without_evidence(tmp_path):
    create_image(tmp_path / "a.jpg", pixels=draw_object((60, 80), is_visible=False))
    write_voc_xml(tmp_path, (4, 6, 12, 14), (30, 40))
    assert_all_on_object(tmp_path)


@pytest.mark.parametrize(
    "write_labels",
    [
        write_cvat_xml,
        write_cvat_voc_xml,
        partial(write_coco_json, attributes={"occluded": False}),
        partial(write_coco_json, contributor="Label Studio"),
        write_label_studio_json,
    ],
)
@pytest.mark.parametrize(("orientation", "factor"), [(2, 1), (3, 1), (1, 2), (1, 0.75), (3, 2)])
def test_open_imdb_follows_convention_of_tool_without_evidence(
    tmp_path, write_labels, orientation, factor
):
    create_image(
        tmp_path / "a.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=orientation
    )
    write_labels(tmp_path, np.multiply(OBJECT_EDGES, factor).tolist(), (60 * factor, 80 * factor))
    assert_all_on_object(tmp_path)


def test_open_imdb_keeps_upright_boxes_of_label_studio_coco_despite_stored_size(tmp_path):
    create_image(tmp_path / "a.jpg", pixels=draw_object((80, 60), is_visible=False), orientation=6)
    write_coco_json(tmp_path, OBJECT_EDGES, (80, 60), contributor="Label Studio")
    assert_all_on_object(tmp_path)


def test_open_imdb_prefers_pixels_to_convention_of_tool(tmp_path):
    stored = UPRIGHT_TO_STORED[3](draw_object((60, 80))).copy()
    create_image(tmp_path / "a.jpg", pixels=stored, orientation=3)
    write_cvat_xml(tmp_path, find_edges(stored), (60, 80))
    assert_all_on_object(tmp_path)


@pytest.mark.parametrize(
    ("orientation", "stated_size", "option", "expected_box"),
    [
        (3, (60, 80), "box_orientation: upright", EXPECTED_BOX),
        (3, (60, 80), "box_orientation: stored", [56, 32, 71, 47]),
        (1, (120, 160), "box_scale: image", EXPECTED_BOX),
        (1, (120, 160), "box_scale: annotation", [4, 6, 11, 13]),
    ],
)
def test_open_imdb_rejects_ambiguous_boxes_until_option_is_set(
    tmp_path, orientation, stated_size, option, expected_box
):
    directory = tmp_path / "train"
    create_image(
        directory / "a.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=orientation
    )
    write_voc_xml(directory, OBJECT_EDGES, stated_size)
    with pytest.raises(CaffeError, match=rf"(?s)a.xml: ambiguous.*label_options.yml.*{option}"):
        read_boxes(directory)
    create_file(tmp_path / "label_options.yml", option)
    assert read_boxes(directory).tolist() == [expected_box]


def test_open_imdb_accepts_box_that_is_the_same_in_both_orientations(tmp_path):
    create_image(tmp_path / "a.jpg", pixels=draw_object((60, 80), is_visible=False), orientation=3)
    write_voc_xml(tmp_path, (20, 10, 60, 50), (60, 80))
    assert read_boxes(tmp_path).tolist() == [[20, 10, 59, 49]]


def test_open_imdb_excludes_all_images_that_were_rotated_after_labeling(tmp_path):
    for stem, edges, size in [
        ("a", OBJECT_EDGES, (60, 80)),
        ("b", (5, 50, 20, 78), (80, 60)),
        ("c", OBJECT_EDGES, (80, 60)),
    ]:
        create_image(tmp_path / f"{stem}.jpg", pixels=draw_object((60, 80), is_visible=False))
        write_voc_xml(tmp_path, edges, size, stem)
    assert list_issue_types(open_path(tmp_path)) == [
        ("b.xml", "SIDEWAYS"),
        ("c.xml", "SIDEWAYS"),
    ]


@pytest.mark.parametrize("stated_size", [None, (60, 80)])
def test_open_imdb_rejects_boxes_beyond_downscaled_images_without_original_size(
    tmp_path, stated_size
):
    for index, edges in enumerate([OBJECT_EDGES, *[(70, 50, 110, 90)] * 3]):
        create_image(tmp_path / f"{index}.jpg")
        write_voc_xml(tmp_path, edges, stated_size, index)
    with pytest.raises(CaffeError, match=r"3 of 4 boxes.* outside the image.*box_scale: image"):
        read_boxes(tmp_path)
    create_file(tmp_path / "label_options.yml", "box_scale: image")
    assert read_boxes(tmp_path)[-1].tolist() == [70, 50, 79, 59]
