"""The files that a dataset's scan skips or reports."""

from caffe_lite.datasets.discovery.scan import find_unreadable_images

from support.image_files import HEIC_HEADER, encode_with_pillow, make_scene
from support.labeled import (
    create_file,
    create_image,
    create_labeled_images,
    create_voc_xml,
    get_example_ids,
    list_issue_types,
    open_path,
)

JPEG = encode_with_pillow(make_scene(3), "JPEG")


def test_open_imdb_ignores_system_files_results_and_link_cycles(tmp_path):
    create_labeled_images(tmp_path, "a")
    for name in ("._a.jpg", "._a.xml", "__MACOSX/b.xml", "run/solver.prototxt", "run/vis/a.jpg"):
        create_file(tmp_path / name, "?")
    create_file(tmp_path / "notes.json", "{}")
    create_file(tmp_path / "project.xml", "<project/>")
    create_image(tmp_path / "contact_sheet.jpg")
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a"]
    assert dataset.issues == []


def test_open_imdb_keeps_images_beside_detect_output(tmp_path):
    create_labeled_images(tmp_path / "images", "a", annotation_directory=tmp_path / "labels")
    for name in ("detections.json", "a_detections.jpg", "a_detections_2.jpg", "net.caffemodel"):
        create_file(tmp_path / "images" / name, "[]")
    dataset = open_path(tmp_path)
    assert get_example_ids(dataset) == ["a"]
    assert dataset.issues == []


def test_find_unreadable_images_gives_the_cause(tmp_path):
    contents = {"a.heic": HEIC_HEADER, "b.dat": JPEG, "c.jpg.1": JPEG, "README.md": b"BMP files"}
    paths = [create_file(tmp_path / name, content) for name, content in contents.items()]
    causes = {
        issue.file.name: issue.detail.split(";")[0] for issue in find_unreadable_images(paths)
    }
    assert causes == {
        "a.heic": ": HEIC images are not supported",
        "b.dat": ": this is a JPEG image",
    }


def test_open_imdb_reports_unsupported_image(tmp_path):
    create_file(create_labeled_images(tmp_path, "a") / "b.heic", HEIC_HEADER)
    assert list_issue_types(open_path(tmp_path)) == [("b.heic", "BAD_IMAGE")]


def test_open_imdb_reads_jfif_and_avif(tmp_path):
    contents = {"a.jfif": JPEG, "b.AVIF": encode_with_pillow(make_scene(3), "AVIF")}
    for name, content in contents.items():
        create_voc_xml(create_file(tmp_path / name, content).with_suffix(".xml"))
    assert [example.image_path.name for example in open_path(tmp_path).examples] == list(contents)
