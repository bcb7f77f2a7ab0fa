"""The reader of Pascal VOC XML, including the variants that labeling tools export."""

from pathlib import Path

from caffe_lite.datasets.annotation import (
    Annotation,
    AnnotationFormat,
    Label,
    LabelingTool,
    describe_object,
)
from caffe_lite.datasets.readers.base import AnnotationFile, AnnotationReader, ReaderContext
from caffe_lite.datasets.readers.values import (
    enclose_rotated_box,
    parse_cvat_rotation,
    parse_flag,
    parse_number,
    parse_stated_size,
)
from caffe_lite.datasets.readers.xml_documents import (
    Element,
    find_children,
    get_tag,
    get_text,
    index_children,
)
from caffe_lite.errors import CaffeError

_LABEL_STUDIO_FORMAT = AnnotationFormat(
    "Label Studio's VOC XML", is_per_image=True, has_fixed_labels=True, omits_empty_images=True
)


class VocReader(AnnotationReader):
    """One XML file for each image, with an <object> for each box."""

    format = AnnotationFormat("VOC XML", is_per_image=True)
    suffixes = (".xml",)
    class_list_names = ("labelmap.txt",)

    def matches_file(self, file: AnnotationFile, context: ReaderContext) -> bool:
        return get_tag(file.xml) == "annotation" or "object" in index_children(file.xml)

    def read_annotations(self, file: AnnotationFile, context: ReaderContext) -> list[Annotation]:
        fields = index_children(file.xml)
        size = index_children(fields.get("size"))
        tool = _identify_tool(fields)
        annotation = Annotation(
            file.path,
            _LABEL_STUDIO_FORMAT if tool is LabelingTool.LABEL_STUDIO else self.format,
            image_name=get_text(fields.get("filename")),
            stated_size=parse_stated_size(
                get_text(size.get("height")), get_text(size.get("width"))
            ),
            tool=tool,
        )
        objects = find_children(file.xml, "object")
        annotation.read_objects(_parse_label, objects, is_one_based=tool is None)
        return [annotation]

    def read_class_list(self, path: Path) -> list[str]:
        """Return the classes in CVAT's label map, whose lines are name:color:parts:actions."""
        lines = super().read_class_list(path)
        return [line.partition(":")[0].strip() for line in lines if not line.startswith("# ")]


def _identify_tool(fields: dict[str, Element]) -> LabelingTool | None:
    owner = index_children(fields.get("owner"))
    if get_text(owner.get("name")) == "Label Studio":
        return LabelingTool.LABEL_STUDIO
    # labelImg writes only <database> under <source>, and integer coordinates.
    source = index_children(fields.get("source"))
    tags = ("database", "annotation", "image")
    if any(get_text(source.get(tag)) != "Unknown" for tag in tags):
        return None
    first_box = index_children(index_children(fields.get("object")).get("bndbox"))
    return LabelingTool.CVAT if "." in get_text(first_box.get("xmin")) else None


def _parse_label(index: int, element: Element) -> Label:
    fields = index_children(element)
    name = get_text(fields.get("name"))
    if not name:
        raise CaffeError(f"object {index + 1} has no <name>")
    description = describe_object(index, name)
    box = index_children(fields.get("bndbox"))
    corners = []
    for tag in ("xmin", "ymin", "xmax", "ymax"):
        if tag not in box:
            raise CaffeError(f"{description} has no <bndbox> with <{tag}>")
        corners.append(parse_number(box[tag].text or "", f"{description}: <{tag}>"))
    for attribute in map(index_children, fields.get("attributes", ())):
        if get_text(attribute.get("name")) == "rotation":
            degrees = parse_cvat_rotation(get_text(attribute.get("value")))
            corners = enclose_rotated_box(corners, degrees)
    return Label(name, corners, difficult=parse_flag(get_text(fields.get("difficult"))))
