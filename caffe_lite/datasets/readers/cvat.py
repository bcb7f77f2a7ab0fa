"""The reader of CVAT's "CVAT for images" XML export."""

from pathlib import Path

import numpy as np

from caffe_lite.datasets.annotation import (
    Annotation,
    AnnotationFormat,
    Label,
    LabelingTool,
    describe_object,
)
from caffe_lite.datasets.readers.base import AnnotationFile, AnnotationReader, ReaderContext
from caffe_lite.datasets.readers.values import (
    enclose_points,
    enclose_rotated_box,
    parse_flag,
    parse_number,
    parse_stated_size,
)
from caffe_lite.datasets.readers.xml_documents import Element, find_children, get_tag
from caffe_lite.errors import CaffeError


class CvatReader(AnnotationReader):
    """One XML file for many images, with an <image> that holds the shapes of each."""

    format = AnnotationFormat("CVAT for images")
    suffixes = (".xml",)

    def matches_file(self, file: AnnotationFile, context: ReaderContext) -> bool:
        return get_tag(file.xml) == "annotations"

    def read_annotations(self, file: AnnotationFile, context: ReaderContext) -> list[Annotation]:
        if find_children(file.xml, "track"):
            raise CaffeError(
                f"{file.path}: this is 'CVAT for video'; export it as 'CVAT for images'"
            )
        return [self._read_image(file.path, image) for image in find_children(file.xml, "image")]

    def _read_image(self, path: Path, image: Element) -> Annotation:
        annotation = Annotation(
            path,
            self.format,
            image_name=image.get("name", "").strip(),
            stated_size=parse_stated_size(image.get("height"), image.get("width")),
            subset=image.get("subset", ""),
            tool=LabelingTool.CVAT,
        )
        shapes = [shape for shape in image if get_tag(shape) != "tag"]
        # Beside boxes, points are landmarks of the objects. Alone, they are objects without a box.
        regions = [shape for shape in shapes if get_tag(shape) not in ("points", "skeleton")]
        annotation.read_objects(_parse_label, regions or shapes)
        return annotation


def _parse_label(index: int, shape: Element) -> Label:
    name = shape.get("label", "").strip()
    if not name:
        raise CaffeError(f"object {index + 1} has no label")
    corners = _enclose_shape(shape, describe_object(index, name))
    attributes = find_children(shape, "attribute")
    flag = next((child.text for child in attributes if child.get("name") == "difficult"), "")
    return Label(name, corners, difficult=parse_flag(flag))


def _enclose_shape(shape: Element, description: str) -> list[float]:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(shape.get(key, ""), f"{description}: {key}") for key in keys]

    degrees = parse_number(shape.get("rotation", 0), f"{description}: rotation")
    match get_tag(shape):
        case "box":
            return enclose_rotated_box(parse_attributes("xtl", "ytl", "xbr", "ybr"), degrees)
        case "polygon" | "polyline":
            points = shape.get("points", "").split(";")
            return enclose_points([point.partition(",")[::2] for point in points], description)
        case "ellipse":
            x, y, x_radius, y_radius = parse_attributes("cx", "cy", "rx", "ry")
            cosine = np.cos(np.radians(degrees))
            sine = np.sin(np.radians(degrees))
            half_width = np.hypot(x_radius * cosine, y_radius * sine)
            half_height = np.hypot(x_radius * sine, y_radius * cosine)
            return [x - half_width, y - half_height, x + half_width, y + half_height]
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            return [left, top, left + width, top + height]
    raise CaffeError(f"{description} is a <{get_tag(shape)}>, which defines no box")
