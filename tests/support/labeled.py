"""Small labeled datasets in the formats that annotation tools write, and views of opened ones."""

import json
import struct
import zlib

import cv2
import numpy as np

from caffe_lite.datasets.opening import open_imdb, open_splits

from support.detectors import format_voc_object

CAT_XML = format_voc_object("cat", (11, 21, 30, 50))
CAT_BOX = [10, 20, 29, 49]
"""The box of CAT_XML, counted from 0."""
TEN_NAMES = "abcdefghij"


def create_file(path, content):
    """Write text or bytes, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def create_image(path, size=(60, 80), pixels=None, orientation=None):
    """Write `pixels`, or noise that is unique to `path`. Only a JPEG takes an `orientation`."""
    if pixels is None:
        rng = np.random.default_rng(zlib.crc32(bytes(path)))
        pixels = rng.integers(0, 256, (*size, 3), np.uint8)
    content = cv2.imencode(path.suffix.lower(), pixels)[1].tobytes()
    if orientation:
        exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, orientation, 0, 0)
        content = content[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + content[2:]
    return create_file(path, content)


def create_voc_xml(path, objects=CAT_XML, size=None):
    """Write a VOC annotation from the XML of its `objects` and a stated (height, width)."""
    size_xml = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>" if size else ""
    return create_file(path, f"<annotation>{size_xml}\n{objects}\n</annotation>")


def create_labeled_images(directory, names, objects=CAT_XML, annotation_directory=None):
    """Write an image and a VOC annotation for each of `names`, and return `directory`."""
    for name in names:
        create_image(directory / f"{name}.jpg")
        create_voc_xml((annotation_directory or directory) / f"{name}.xml", objects)
    return directory


def create_listed_dataset(directory, **lists):
    """Write TEN_NAMES in VOC's layout, with an image list for each keyword."""
    annotation_directory = directory / "Annotations"
    create_labeled_images(directory / "JPEGImages", TEN_NAMES, CAT_XML, annotation_directory)
    for split, names in lists.items():
        create_file(directory / f"ImageSets/Main/{split}.txt", "\n".join(names))
    return directory


def create_coco_json(path, file_names, categories=({"id": 7, "name": "cat"},), **fields):
    """Write a COCO file that gives each image CAT_BOX. `fields` override those of each record."""
    images = [
        {"id": index, "file_name": name, "height": 60, "width": 80}
        for index, name in enumerate(file_names)
    ]
    annotations = [
        {"image_id": image["id"], "category_id": 7, "bbox": [10, 20, 20, 30]} | fields
        for image in images
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return create_file(path, json.dumps(content))


def format_object(name):
    """Return CAT_XML with another class name."""
    return CAT_XML.replace("cat", name)


def open_path(path, purpose="train"):
    return open_imdb(str(path), "", purpose)


def get_boxes_by_id(dataset):
    return {example.id: example.objects.boxes.tolist() for example in dataset.examples}


def get_example_ids(dataset):
    return [example.id for example in dataset.examples]


def list_issue_types(dataset):
    """Return the sorted (file name, issue type name) pairs."""
    return sorted((issue.file.name, issue.type.name) for issue in dataset.issues)


def get_split_ids(path):
    """Return the concatenated ids of each split, and check that its `imdb` opens it again."""
    splits = open_splits(str(path), None, "")
    ids_by_role = {}
    for role, dataset in splits.datasets_by_role.items():
        reopened = open_path(dataset.imdb, "train" if role == "train" else "test")
        assert get_example_ids(reopened) == get_example_ids(dataset)
        assert dataset.classes == splits.train.classes
        ids_by_role[role] = "".join(get_example_ids(dataset))
    return ids_by_role
