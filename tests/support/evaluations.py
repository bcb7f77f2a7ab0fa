"""Small hand-written datasets and detections."""

from pathlib import Path

import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.structures.class_matching import build_class_list
from caffe_lite.structures.detections import Detection

from support.labeled import create_file, create_voc_xml

# Three disjoint boxes of 20 x 20 pixels, which fit in an image of 80 x 60.
LEFT_BOX = 0, 0, 19, 19
RIGHT_BOX = 40, 0, 59, 19
LOWER_BOX = 0, 35, 19, 54


def make_dataset(objects_by_file, directory=Path()):
    """Build a dataset without reading files. An object is (name, box) or (name, box, difficult)."""
    examples = []
    for file_name, rows in objects_by_file.items():
        objects = Objects(
            names=[row[0] for row in rows],
            boxes=np.array([row[1] for row in rows], float).reshape(-1, 4),
            difficult=np.array([len(row) > 2 and row[2] for row in rows], bool),
        )
        examples.append(Example(Path(file_name).stem, directory / file_name, objects, size=(0, 0)))
    names = [name for example in examples for name in example.objects.names]
    return Dataset("pets", "test", examples, build_class_list(names))


def make_detection(label, score, box):
    """Build a detection whose class is identified by its label alone."""
    return Detection(label, 1, score, box)


def write_stored_images(directory, stems):
    """Write the labeled images that the files in tests/stored were made from, byte for byte."""
    for gray_level, stem in enumerate(stems):
        create_file(directory / f"{stem}.pgm", b"P5 80 60 255\n" + bytes([gray_level]) * 4800)
        create_voc_xml(directory / f"{stem}.xml")
    return directory
