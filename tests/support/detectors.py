"""The tiny detector, and small datasets for it."""

import shutil

import cv2
import numpy as np

from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition

from support.paths import TINY_MODEL_DIRECTORY

_TINY_CFG_PATH = TINY_MODEL_DIRECTORY / "cfg.yml"


def create_tiny_trainer(
    data_directory, output, *overrides, solver=TINY_MODEL_DIRECTORY / "solver.prototxt", **options
):
    """Return a Trainer for the trainval split. `overrides` are KEY VALUE pairs, as for --set."""
    definition = SolverDefinition.read(solver)
    cfg = configure(definition.net, TRAIN, cfg_file=_TINY_CFG_PATH, overrides=overrides)
    dataset = open_directory_split(data_directory, "trainval")
    return Trainer(definition, dataset, cfg, output, **options)


def copy_tiny_model(root, **replacements):
    """Copy the tiny model below `root`, and return its directory.

    Each keyword is a prototxt's stem, with the (old, new) pairs of text to replace in that file.
    """
    directory = root / "models" / "demo" / "tiny" / "faster_rcnn_end2end"
    shutil.copytree(TINY_MODEL_DIRECTORY, directory)
    for stem, pairs in replacements.items():
        path = directory / f"{stem}.prototxt"
        text = path.read_text()
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        path.write_text(text)
    return directory


def get_train_arguments(data_directory, model=TINY_MODEL_DIRECTORY):
    """Return the `train` options for the tiny model, or for a copy in the directory `model`."""
    solver_path = model / "solver.prototxt"
    return "--solver", solver_path, "--cfg", _TINY_CFG_PATH, "--imdb", f"{data_directory}:trainval"


def format_voc_object(name, box, difficult=0):
    """Return an <object> element. `box` is xmin, ymin, xmax, ymax, counted from 1."""
    tags = "xmin", "ymin", "xmax", "ymax"
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box))
    return (
        f"<object><name>{name}</name><difficult>{difficult}</difficult>"
        f"<bndbox>{corners}</bndbox></object>"
    )


def write_voc(directory, images, split="trainval", size=(60, 80)):
    """Write a VOC dataset of noise images, and return `directory`.

    `images` maps each image's id to the XML of its objects. `size` is (height, width).
    """
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, (image_id, objects) in enumerate(images.items()):
        pixels = np.random.default_rng(index).integers(0, 256, (*size, 3), np.uint8)
        (directory / f"JPEGImages/{image_id}.jpg").write_bytes(cv2.imencode(".jpg", pixels)[1])
        xml = f"<annotation>\n{objects}\n</annotation>"
        (directory / f"Annotations/{image_id}.xml").write_text(xml, encoding="utf-8")
    (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(images), encoding="utf-8")
    return directory


def write_single_class_voc(directory, image_ids="ab"):
    """Write a VOC dataset with one object of the class 'x' per image, and return `directory`."""
    return write_voc(directory, dict.fromkeys(image_ids, format_voc_object("x", (5, 5, 40, 40))))


def write_one_image_dataset(directory, class_names=("circle", "square", "triangle")):
    """Return a dataset with one object of each class, for trainers that are only built."""
    objects = (
        format_voc_object(name, (5 + index, 5, 40, 40)) for index, name in enumerate(class_names)
    )
    return open_directory_split(write_voc(directory, {"a": "".join(objects)}), "trainval")
