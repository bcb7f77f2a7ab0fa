"""Reading and writing of proposal files."""

import pickle
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.io import savemat

from caffe_lite.datasets.opening import open_directory_split, open_imdb
from caffe_lite.datasets.proposals import with_proposals, write_proposals
from caffe_lite.errors import CaffeError

from support.coco import write_coco_dataset
from support.detectors import format_voc_object, write_voc
from support.labeled import (
    CAT_BOX,
    CAT_XML,
    create_file,
    create_image,
    create_labeled_images,
    get_example_ids,
    open_path,
)
from support.paths import REPOSITORY_ROOT


@pytest.fixture
def voc_directory(tmp_path):
    """A VOC 2007 whose image list, c, a, b, is not in alphabetical order."""
    return write_voc(tmp_path / "VOCdevkit2007/VOC2007", dict.fromkeys("cab", CAT_XML))


@pytest.fixture
def dataset(voc_directory):
    return open_directory_split(voc_directory, "trainval")


def make_tagged_boxes(*tags):
    """Return one box for each image, whose x1 identifies that image."""
    return [np.array([[tag, 0, 40, 50]], np.float32) for tag in tags]


def create_pickle(path, content):
    return create_file(path, pickle.dumps(content, protocol=2))


def create_mat(path, boxes, names=None):
    variables = {"boxes": np.empty((1, len(boxes)), object)}
    for index, image_boxes in enumerate(boxes):
        variables["boxes"][0, index] = np.array(image_boxes)
    if names is not None:
        variables["images"] = names
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables)
    return path


def read_proposals(dataset, *files, method="rpn", data_dir=""):
    examples = with_proposals(dataset, files, method, data_dir).examples
    for example in examples:
        assert example.proposals.dtype == np.float32
        assert example.proposals.shape[1:] == (4,)
    return [example.proposals.tolist() for example in examples]


def read_tags(dataset, *files):
    return [boxes[0][0] for boxes in read_proposals(dataset, *files)]


@pytest.mark.parametrize("protocol", range(3))
def test_with_proposals_reads_python_2_pickle(dataset, protocol):
    path = REPOSITORY_ROOT / f"tests/stored/python2/proposals_protocol{protocol}.pkl"
    expected = [[[1, 2, 30.5, 40], [0, 0, 79, 59]], [], [[5, 6, 27, 28], [3, 4, 9, 19]]]
    assert read_proposals(dataset, path) == expected


def test_pickle_follows_the_image_list_when_images_are_excluded(tmp_path):
    directory = write_voc(tmp_path / "data", dict.fromkeys("gfedcba", CAT_XML))
    create_file(directory / "ImageSets/Main/trainval.txt", "g\nf\n\ne\nd\nc\nb\na\n\n")
    (directory / "JPEGImages/f.jpg").unlink()
    create_file(directory / "JPEGImages/d.jpg", b"")
    path = create_pickle(tmp_path / "p.pkl", make_tagged_boxes(*range(7)))
    assert read_tags(open_directory_split(directory, "trainval"), path) == [0, 2, 4, 5, 6]

    training_subset = open_directory_split(directory, "trainval-80")
    expected_tags = ["gfedcba".index(image_id) for image_id in get_example_ids(training_subset)]
    assert read_tags(training_subset, path) == expected_tags

    write_voc(directory, {"z": CAT_XML}, "test")
    shutil.copy(directory / "JPEGImages/e.jpg", directory / "JPEGImages/z.jpg")
    assert read_tags(open_path(directory), path) == [0, 4, 5, 6]


def test_pickle_is_rejected_for_images_in_no_list(tmp_path):
    path = create_pickle(tmp_path / "p.pkl", make_tagged_boxes(1, 2, 3))
    with pytest.raises(CaffeError, match=r"p\.pkl: .* order of a list .*a\.jpg is in none"):
        read_proposals(open_path(create_labeled_images(tmp_path / "data", "abc")), path)


def test_pickle_is_rejected_for_images_from_two_lists(tmp_path, voc_directory):
    path = create_pickle(tmp_path / "p.pkl", make_tagged_boxes(1, 2, 3))
    create_file(voc_directory / "ImageSets/Main/x.txt", "a\nb")
    with pytest.raises(CaffeError, match="order of one list"):
        read_proposals(open_path(voc_directory, "test"), path)


def test_pickle_with_too_few_entries_names_the_first_image_without_one(tmp_path, dataset):
    path = create_pickle(tmp_path / "p.pkl", make_tagged_boxes(1, 2))
    message = (
        r"p\.pkl: .* for 2 images, but .*trainval\.txt lists 3, so it has nothing for .*b\.jpg"
    )
    with pytest.raises(CaffeError, match=message):
        read_proposals(dataset, path)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0, 0, 200, 20], r"\(0, 0, 200, 20\) of .*a\.jpg lies outside the image, which is 80x60"),
        ([0, 0, 59, 79], r"a\.jpg lies outside .* x and y swapped"),
        ([30, 30, 10, 10], r"a\.jpg ends before it begins"),
        ([0, 0, np.nan, 9], r"a\.jpg hold NaN"),
        ([0, 0, 9, 9, 0.5], r"a\.jpg must be rows of 4 numbers, not float64 of shape \(1, 5\)"),
    ],
)
def test_with_proposals_names_the_image_of_an_invalid_box(tmp_path, dataset, box, message):
    arrays = make_tagged_boxes(1, 2, 3)
    arrays[1] = np.array([box])
    with pytest.raises(CaffeError, match=rf"p\.pkl: .*{message}"):
        read_proposals(dataset, create_pickle(tmp_path / "p.pkl", arrays))


def test_with_proposals_clips_boxes_that_are_slightly_outside(tmp_path, dataset):
    path = create_pickle(tmp_path / "p.pkl", [np.array([[-1, -0.5, 81, 60]])] * 3)
    assert read_proposals(dataset, path) == [[[0, 0, 79, 59]]] * 3


@pytest.mark.usefixtures("voc_directory")
def test_selective_search_file_is_located_converted_and_filtered(tmp_path):
    rows = [[21, 11, 50, 30], [1, 1, 60, 80], [21, 11, 50, 30], [1, 1, 3, 9], [1, 1, 9, 3]]
    cells = [np.array(rows, np.uint16), [], [[1, 1, 9, 2]]]
    create_mat(tmp_path / "selective_search_data/voc_2007_trainval.mat", cells)
    read_by_method = partial(read_proposals, method="selective_search", data_dir=tmp_path)
    expected = [[CAT_BOX, [0, 0, 79, 59], [0, 0, 2, 8]], [], []]
    assert read_by_method(open_imdb("voc_2007_trainval", tmp_path)) == expected
    rejoined = open_imdb("voc_2007_trainval-80+voc_2007_trainval-20", tmp_path)
    assert sorted(read_by_method(rejoined)) == sorted(expected)


@pytest.mark.parametrize("name_dtype", [object, str])
def test_mat_file_matches_images_by_name(tmp_path, dataset, name_dtype):
    cells = [[[1, x, 50, 40]] for x in (1, 2, 3, 4)]
    path = create_mat(tmp_path / "p.mat", cells, np.array(["a", "b.jpg", "other", "c"], name_dtype))
    assert read_tags(dataset, path) == [3, 0, 1]
    create_mat(path, cells, np.array(list("abde"), name_dtype))
    with pytest.raises(CaffeError, match=r"p\.mat: there are no proposals for .*c\.jpg"):
        read_proposals(dataset, path)


def test_mat_file_without_boxes_is_rejected(tmp_path, dataset):
    savemat(tmp_path / "p.mat", {"aboxes": np.ones((3, 4))})
    with pytest.raises(CaffeError, match=r"p\.mat: expected a cell array 'boxes'"):
        read_proposals(dataset, tmp_path / "p.mat")


@pytest.mark.parametrize(
    ("method", "directory_name", "row"),
    [
        ("selective_search", "selective_search", [11, 21, 30.5, 50]),
        ("edge_boxes", "edge_boxes_AR", [11, 21, 30, 50]),
        ("mcg", "MCG", [21, 11, 50, 30]),
    ],
)
def test_coco_proposals_are_read_from_one_file_per_image(tmp_path, method, directory_name, row):
    write_coco_dataset(tmp_path, "instances_minival2014", "val2014", [447991])
    dataset = open_imdb("coco_2014_minival", tmp_path)
    file_name = "COCO_val2014_000000447991.mat"
    with pytest.raises(CaffeError, match=f"{file_name}: .*--proposals FILE"):
        read_proposals(dataset, method=method, data_dir=tmp_path)

    root = tmp_path / "coco_proposals" / directory_name / "mat"
    directory = root / "COCO_val2014_0/COCO_val2014_000000447"
    directory.mkdir(parents=True)
    filler_rows = [[1, y, x, z] for x in range(10, 60) for y in range(1, 6) for z in range(50, 60)]
    savemat(directory / file_name, {"boxes": np.array([row, row, *filler_rows])})
    (boxes,) = read_proposals(dataset, method=method, data_dir=tmp_path)
    assert boxes[0] == CAT_BOX
    assert boxes.count(CAT_BOX) == 1
    assert len(boxes) == 2000


def test_gt_method_omits_difficult_objects(tmp_path):
    objects = CAT_XML + format_voc_object("cat", (1, 1, 9, 9), difficult=1)
    dataset = open_path(create_labeled_images(tmp_path, "a", objects))
    assert read_proposals(dataset, method="gt") == [[CAT_BOX]]


@pytest.mark.parametrize("method", ["selective_search", "rpn", "mcg"])
def test_method_without_files_suggests_rpn_generate(tmp_path, dataset, method):
    with pytest.raises(CaffeError, match="Give --proposals FILE; `caffe-lite rpn-generate`"):
        read_proposals(dataset, method=method, data_dir=tmp_path)


@pytest.mark.usefixtures("voc_directory")
def test_joined_dataset_needs_one_file_per_part_in_order(tmp_path):
    write_voc(tmp_path / "VOCdevkit2012/VOC2012", dict.fromkeys("ab", CAT_XML))
    joined = open_imdb("voc_2007_trainval+voc_2012_trainval", tmp_path)
    first_path = create_pickle(tmp_path / "07.pkl", make_tagged_boxes(1, 2, 3))
    second_path = create_mat(tmp_path / "12.mat", [[[1, 5, 9, 20]], [[1, 6, 9, 20]]])
    assert read_tags(joined, first_path, second_path) == [1, 2, 3, 4, 5]
    with pytest.raises(CaffeError, match=r"for each part .*voc_2007_trainval, voc_2012_trainval"):
        read_proposals(joined, first_path)
    with pytest.raises(CaffeError, match=r"12\.mat: this file is for 2 images"):
        read_proposals(joined, second_path, first_path)


def test_archive_matches_images_of_joined_partial_and_moved_datasets(tmp_path):
    first = create_labeled_images(tmp_path / "first", "ab")
    second = create_labeled_images(tmp_path / "second", "ab")
    joined = open_path(f"{first}+{second}")
    path = tmp_path / "p.npz"
    boxes = [np.vstack(make_tagged_boxes(9, tag)) for tag in range(4)]
    write_proposals(path, joined.examples, boxes, [np.array([[0.1], [0.9]])] * 4)
    assert read_tags(joined, path) == [0, 1, 2, 3]

    moved = open_path(second.rename(tmp_path / "moved"))
    assert read_tags(moved, path) == [2, 3]
    assert read_tags(replace(moved, examples=moved.examples[1:]), path) == [3]

    create_image(tmp_path / "moved/b.jpg")
    with pytest.raises(CaffeError, match=r"p\.npz: .* for .*b\.jpg, only for another image of"):
        read_proposals(moved, path)


@pytest.fixture
def empty_archive(tmp_path, dataset):
    path = tmp_path / "p.npz"
    write_proposals(path, dataset.examples, [np.empty((0, 4))] * 3, [np.empty(0)] * 3)
    return path


def test_archive_may_hold_no_boxes(dataset, empty_archive):
    assert read_proposals(dataset, empty_archive) == [[], [], []]


@pytest.mark.parametrize(
    ("changed_arrays", "message"),
    [
        ({"version": 2}, "a later caffe_lite"),
        ({"kind": "detections"}, "holds detections, not proposals"),
        ({"counts": [1, 0, 0]}, "not a valid caffe_lite proposals file"),
        ({"boxes": np.array([None])}, "not a valid caffe_lite proposals file"),
    ],
)
def test_archive_with_invalid_array_is_rejected(dataset, empty_archive, changed_arrays, message):
    with np.load(empty_archive) as archive:
        arrays = dict(archive)
    np.savez(empty_archive, **arrays | changed_arrays)
    with pytest.raises(CaffeError, match=message):
        read_proposals(dataset, empty_archive)


def test_truncated_archive_is_rejected(dataset, empty_archive):
    create_file(empty_archive, empty_archive.read_bytes()[:-40])
    with pytest.raises(CaffeError, match=r"p\.npz: not a valid caffe_lite proposals file"):
        read_proposals(dataset, empty_archive)


def test_write_proposals_rejects_other_suffix(tmp_path):
    with pytest.raises(CaffeError, match=r"must end in \.npz"):
        write_proposals(tmp_path / "p.pkl", [], [], [])
