"""The demo dataset: colored shapes on cluttered backgrounds, in the Pascal VOC layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from caffe_lite.fileio.writing import write_file
from caffe_lite.imaging.codecs import write_image
from caffe_lite.structures.boxes import compute_ious

CLASSES = ("circle", "square", "triangle")
_DEFAULT_SIZES = ((160, 208), (208, 160), (160, 160), (160, 224))
_CLUTTER_LINE_COUNT = 4
_MAX_SHAPE_IOU = 0.03


class _Shape(NamedTuple):
    name: str
    box: list[int]


def write_shapes_dataset(
    directory: Path,
    train_count: int = 1000,
    test_count: int = 100,
    seed: int = 0,
    sizes: Sequence[tuple[int, int]] = (),
) -> None:
    """Write the disjoint splits `trainval` and `test` to `directory`.

    `sizes` gives the (height, width) of each image. By default, the sizes are small and random.
    """
    image_ids = [f"{index:06d}" for index in range(train_count + test_count)]
    for index, image_id in enumerate(image_ids):
        rng = np.random.default_rng([seed, index])
        size = sizes[index] if sizes else _DEFAULT_SIZES[rng.integers(len(_DEFAULT_SIZES))]
        image, shapes = _draw_scene(rng, *size)
        write_image(directory / "JPEGImages" / f"{image_id}.jpg", image)
        annotation = _format_annotation(image_id, image, shapes)
        write_file(directory / "Annotations" / f"{image_id}.xml", annotation)
    splits = {"trainval": image_ids[:train_count], "test": image_ids[train_count:]}
    for split, split_ids in splits.items():
        write_file(directory / "ImageSets" / "Main" / f"{split}.txt", "\n".join([*split_ids, ""]))


def _draw_scene(
    rng: np.random.Generator, height: int, width: int
) -> tuple[np.ndarray, list[_Shape]]:
    color_grid = rng.integers(20, 110, (4, 4, 3), np.uint8)
    image = cv2.resize(color_grid, (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(_CLUTTER_LINE_COUNT):
        start, end = rng.integers(0, (width, height), (2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(0, 200, 3).tolist(), 1, cv2.LINE_AA)

    shapes: list[_Shape] = []
    for _ in range(rng.integers(2, 6)):
        size = int(rng.integers(14, 36)) * min(height, width) // 160 * 2
        left, top = rng.integers(0, (width - size, height - size)).tolist()
        box = [left, top, left + size, top + size]
        other_boxes = np.array([shape.box for shape in shapes])
        if shapes and compute_ious(np.array([box]), other_boxes).max() > _MAX_SHAPE_IOU:
            continue
        shape = _Shape(CLASSES[rng.integers(len(CLASSES))], box)
        color = rng.permutation([rng.integers(190, 256), *rng.integers(60, 256, 2)])
        _draw_shape(image, shape, color.tolist())
        shapes.append(shape)
    noisy_image = image + rng.normal(0, 5, image.shape)
    return noisy_image.clip(0, 255).astype(np.uint8), shapes


def _draw_shape(image: np.ndarray, shape: _Shape, color: list[int]) -> None:
    left, top, right, bottom = shape.box
    center = (left + right) // 2, (top + bottom) // 2
    if shape.name == "circle":
        cv2.circle(image, center, center[0] - left, color, cv2.FILLED, cv2.LINE_AA)
    elif shape.name == "square":
        cv2.rectangle(image, (left, top), (right, bottom), color, cv2.FILLED)
    else:
        vertices = np.array([(left, bottom), (right, bottom), (center[0], top)], np.int32)
        cv2.fillConvexPoly(image, vertices, color, cv2.LINE_AA)


def _format_annotation(image_id: str, image: np.ndarray, shapes: list[_Shape]) -> str:
    height, width, depth = image.shape
    lines = [
        "<annotation>",
        f"  <filename>{image_id}.jpg</filename>",
        f"  <size><width>{width}</width><height>{height}</height><depth>{depth}</depth></size>",
    ]
    for name, box in shapes:
        tagged_values = zip(("xmin", "ymin", "xmax", "ymax"), box)
        corners = "".join(f"<{tag}>{value + 1}</{tag}>" for tag, value in tagged_values)
        lines += [
            "  <object>",
            f"    <name>{name}</name><difficult>0</difficult>",
            f"    <bndbox>{corners}</bndbox>",
            "  </object>",
        ]
    return "\n".join([*lines, "</annotation>", ""])
