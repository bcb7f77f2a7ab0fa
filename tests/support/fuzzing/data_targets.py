"""Fuzz targets for annotations, images, proposals and saved detections."""

import functools
import io
import json
import pickle

import cv2
import numpy as np
from scipy.io import savemat

from caffe_lite import CaffeError
from caffe_lite.datasets.dataset import Dataset, Example, ListPosition
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import with_proposals, write_proposals
from caffe_lite.evaluation.saved_detections import (
    convert_rows_to_detections,
    read_detections,
    read_pickled_detections,
    write_detections,
)
from caffe_lite.imaging.codecs import measure_image, read_image
from caffe_lite.structures.detections import Detection

from support.fuzzing.base import STORED_DIRECTORY, FuzzTarget, read_corpus
from support.fuzzing.mutations import mutate_bytes, mutate_json, mutate_npz, mutate_text
from support.image_files import encode_each_format
from support.labeled import CAT_XML, create_file, create_image

_BOXES = np.array([[1, 2, 30, 40], [5, 5, 9, 20]], np.float32)
_MAT_DESCRIPTION_BYTES = 116


def create_xml_target(directory):
    """Open datasets with Pascal VOC or CVAT annotations."""
    voc = (
        '<?xml version="1.0" encoding="GB2312"?>\n<annotation>\n<filename>a.jpg</filename>\n'
        f"<size><width>80</width><height>60</height></size>\n{CAT_XML}\n{CAT_XML}\n</annotation>"
    )
    cvat = """<annotations><image name="a.jpg" width="80" height="60" subset="train">
        <box label="a" xtl="1" ytl="2" xbr="30" ybr="40" rotation="30"/>
        <polygon label="b" points="1,2;30,4;5,40"/>
        <ellipse label="c" cx="30" cy="30" rx="9" ry="8" rotation="5"/>
        <mask label="d" left="1" top="2" width="30" height="9"/>
        </image></annotations>"""
    return _create_dataset_target(directory, "a.xml", [voc, cvat], mutate_text)


def create_json_target(directory):
    """Open datasets with COCO or Label Studio annotations."""
    annotation = {"image_id": 1, "category_id": 7, "bbox": [1, 2, 30, 40], "area": 9, "iscrowd": 0}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 60, "width": 80}],
        "annotations": [annotation],
        "categories": [{"id": 7, "name": "cat", "supercategory": "pet"}],
    }
    regions = [
        {"x": 1, "y": 2, "width": 30, "height": 40, "rotation": 5, "rectanglelabels": ["cat"]},
        {"points": [[1, 2], [30, 4], [5, 40]], "polygonlabels": ["dog"]},
    ]
    size = {"original_width": 80, "original_height": 60}
    result = [{"id": index, "value": region} | size for index, region in enumerate(regions)]
    tasks = [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}]
    texts = [json.dumps(coco), json.dumps(tasks)]
    return _create_dataset_target(directory, "all.json", texts, mutate_json)


def create_image_list_target(directory):
    """Open datasets with a list of images."""
    create_file(directory / "a.xml", f"<annotation>{CAT_XML}</annotation>")
    texts = ["a\nx/a.jpg\na -1\n"]
    return _create_dataset_target(directory, "ImageSets/Main/train.txt", texts, mutate_text)


def create_image_target(directory):
    """Check that measuring an image, as opening a dataset does, agrees with decoding it."""

    def compare_sizes(path):
        try:
            decoded_size = read_image(path).shape[:2]
        except CaffeError:
            decoded_size = None
        try:
            assert measure_image(path)[0] == decoded_size, "the measured size is wrong"
        except CaffeError:
            assert decoded_size is None, "a decodable image could not be measured"
            raise

    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    corpus = [
        create_image(directory / "a.jpg", pixels=pixels, orientation=6).read_bytes(),
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_RST_INTERVAL, 2])[1].tobytes(),
        *encode_each_format(pixels),
    ]
    return FuzzTarget(directory / "a.jpg", corpus, mutate_bytes, compare_sizes)


def create_pickled_proposal_target(directory):
    """Read proposals from pickles of every protocol."""
    corpus = [pickle.dumps([_BOXES], protocol) for protocol in range(6)]
    corpus += read_corpus(STORED_DIRECTORY, "python2/*.pkl")
    return _create_proposal_target(directory / "a.pkl", corpus, mutate_bytes)


def create_mat_proposal_target(directory):
    """Read proposals from .mat files, usually uncompressed so that a mutation gets past zlib."""
    cells = np.empty(1, object)
    cells[0] = _BOXES + 1
    corpus = []
    for name_dtype, is_compressed in (str, False), (object, False), (str, False), (object, True):
        buffer = io.BytesIO()
        variables = {"boxes": cells, "images": np.array(["a"], name_dtype)}
        savemat(buffer, variables, do_compression=is_compressed)
        # The description holds a date, which would make the inputs differ between runs.
        corpus.append(b" " * _MAT_DESCRIPTION_BYTES + buffer.getvalue()[_MAT_DESCRIPTION_BYTES:])
    return _create_proposal_target(directory / "a.mat", corpus, mutate_bytes)


def create_proposal_archive_target(directory):
    """Read proposals from .npz files."""
    path = directory / "a.npz"
    write_proposals(path, [_create_example(directory)], [_BOXES], [_BOXES[:, 0]])
    return _create_proposal_target(path, [path.read_bytes()], mutate_npz)


def create_detection_archive_target(directory):
    """Read the detections that `test` saves."""
    path = directory / "a.npz"
    examples = [_create_example(directory)]
    detections = [Detection("cat", 1, 0.5, box) for box in _BOXES.tolist()]
    write_detections(path, examples, [detections], ["cat"])

    def check_labels(path):
        (rows,), classes = read_detections(path, examples)
        for detection in convert_rows_to_detections(rows, classes):
            assert isinstance(detection.label, str)

    return FuzzTarget(path, [path.read_bytes()], mutate_npz, check_labels)


def create_pickled_detection_target(directory):
    """Read the detections that py-faster-rcnn saves."""
    all_boxes = [[[]], [np.c_[_BOXES, [1, 0.5]]], [[]]]
    corpus = [pickle.dumps(all_boxes, protocol) for protocol in (2, 5)]
    consume = functools.partial(read_pickled_detections, examples=[_create_example(directory)])
    return FuzzTarget(directory / "a.pkl", corpus, mutate_bytes, consume)


def _create_dataset_target(directory, file_name, texts, mutate):
    create_image(directory / "a.jpg")

    def check_boxes(_):
        for example in open_imdb(str(directory), "", "all").examples:
            boxes = example.objects.boxes if example.objects else np.empty((0, 4))
            assert (boxes >= 0).all()
            assert (boxes[:, 2:] < example.size[::-1]).all()
            assert (boxes[:, :2] < boxes[:, 2:]).all()

    return FuzzTarget(directory / file_name, [text.encode() for text in texts], mutate, check_boxes)


def _create_example(directory):
    image_path = create_file(directory / "a.jpg", "only the name and the checksum are used")
    position = ListPosition(directory / "list.txt", 0, 1)
    return Example("a", image_path, None, (60, 80), list_position=position)


def _create_proposal_target(path, corpus, mutate):
    dataset = Dataset("data", "all", [_create_example(path.parent)], [])

    def check_proposals(path):
        boxes = with_proposals(dataset, [path], "", "").examples[0].proposals
        assert boxes.shape[1:] == (4,)
        assert (boxes >= 0).all()
        assert (boxes < 80).all()

    return FuzzTarget(path, corpus, mutate, check_proposals)
