"""The process that generates a dataset for `scale datasets`: DIRECTORY SPEC_AS_JSON.

It writes the same images in VOC's layout and as one COCO file, with proposals in both formats.
"""

import json
import logging
import pickle
import random
import string
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.scale.datasets import DatasetSpec
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.datasets.proposals import write_proposals

_JFIF_HEADER_BYTES = 20
_POLYGON_COORDINATES = 40
_MAX_BOXES_WITH_POLYGONS = 9


class _DatasetWriter:
    def __init__(self, directory: Path, spec: DatasetSpec) -> None:
        self._directory = directory
        self._spec = spec
        self._rng = np.random.default_rng(0)
        name_rng = random.Random(0)
        self._class_names = [
            "".join(name_rng.choices(string.ascii_lowercase, k=8)) for _ in range(spec.class_count)
        ]
        self._image_ids = [f"{index:07}" for index in range(spec.image_count)]

    def write_images(self) -> None:
        image_directory = self._directory / "voc/JPEGImages"
        image_directory.mkdir(parents=True)
        # Blurred noise takes about 4 bits per pixel, like COCO's photographs.
        noise = self._rng.integers(0, 256, (self._spec.height, self._spec.width, 3), np.uint8)
        jpeg = cv2.imencode(".jpg", cv2.GaussianBlur(noise, (0, 0), 1.0))[1].tobytes()
        for image_id in self._image_ids:
            comment = b"\xff\xfe\0\x09" + image_id.encode()  # It makes each file unique.
            content = jpeg[:_JFIF_HEADER_BYTES] + comment + jpeg[_JFIF_HEADER_BYTES:]
            (image_directory / f"{image_id}.jpg").write_bytes(content)

    def write_annotations(self) -> None:
        spec = self._spec
        voc_directory = self._directory / "voc"
        (voc_directory / "Annotations").mkdir()
        (voc_directory / "ImageSets/Main").mkdir(parents=True)
        (voc_directory / "ImageSets/Main/trainval.txt").write_text("\n".join(self._image_ids))
        frequencies = 1 / np.arange(1, spec.class_count + 1)  # Zipf's law
        shape = (spec.image_count, spec.boxes_per_image)
        labels = self._rng.choice(spec.class_count, shape, p=frequencies / frequencies.sum())
        coco_annotations = []
        for index, image_id in enumerate(self._image_ids):
            boxes = self._generate_xywh_boxes(spec.boxes_per_image).tolist()
            objects = list(zip(labels[index].tolist(), boxes))
            (voc_directory / f"Annotations/{image_id}.xml").write_text(self._format_voc(objects))
            coco_annotations += [self._make_coco_annotation(index, *entry) for entry in objects]
        self._write_coco_file(coco_annotations)

    def write_proposal_files(self) -> None:
        proposals = []
        for _ in self._image_ids:
            boxes = self._generate_xywh_boxes(self._spec.proposals_per_image).astype(np.float32)
            boxes[:, 2:] += boxes[:, :2]
            proposals.append(boxes)
        with (self._directory / "proposals.pkl").open("wb") as file:
            pickle.dump(proposals, file)
        examples = open_imdb(f"{self._directory}/voc:trainval", "").examples
        scores = [boxes[:, 0] for boxes in proposals]
        write_proposals(self._directory / "proposals.npz", examples, proposals, scores)

    def _generate_xywh_boxes(self, count: int) -> np.ndarray:
        return self._rng.integers(
            4, [self._spec.width // 2, self._spec.height // 2] * 2, (count, 4)
        )

    def _format_voc(self, objects: list[tuple[int, list[int]]]) -> str:
        size = f"<size><width>{self._spec.width}</width><height>{self._spec.height}</height></size>"
        elements = [
            f"<object><name>{self._class_names[label]}</name><difficult>0</difficult><bndbox>"
            f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
            for label, (x, y, width, height) in objects
        ]
        return "\n".join([f"<annotation>{size}", *elements, "</annotation>"])

    def _make_coco_annotation(
        self, image_index: int, label: int, bbox: list[int]
    ) -> dict[str, Any]:
        x, _, width, height = bbox
        polygons = []
        if self._spec.boxes_per_image <= _MAX_BOXES_WITH_POLYGONS:
            polygons = [np.linspace(x, x + width, _POLYGON_COORDINATES).round(2).tolist()]
        return {
            "image_id": image_index,
            "category_id": label,
            "bbox": bbox,
            "area": width * height,
            "segmentation": polygons,
        }

    def _write_coco_file(self, annotations: list[dict[str, Any]]) -> None:
        size = {"height": self._spec.height, "width": self._spec.width}
        images = [
            {"id": index, "file_name": f"{image_id}.jpg", **size}
            for index, image_id in enumerate(self._image_ids)
        ]
        categories = [{"id": index, "name": name} for index, name in enumerate(self._class_names)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (self._directory / "coco").mkdir()
        (self._directory / "coco/images").symlink_to("../voc/JPEGImages")
        (self._directory / "coco/all.json").write_text(json.dumps(content))


def main(directory: str, spec_json: str) -> None:
    """Write the dataset that `spec_json` describes."""
    logging.disable()
    writer = _DatasetWriter(Path(directory), DatasetSpec(*json.loads(spec_json)))
    writer.write_images()
    writer.write_annotations()
    writer.write_proposal_files()


if __name__ == "__main__":
    main(*sys.argv[1:])
