"""Small COCO datasets."""

import json

from support.labeled import create_file, create_image, open_path

CATEGORIES = [
    {"id": 18, "name": "dog", "supercategory": "animal"},
    {"id": 1, "name": "person", "supercategory": "person"},
    {"id": 3, "name": "car", "supercategory": "vehicle"},
]


def make_coco_annotation(image_id, category_id=1, bbox=(10, 20, 20, 30), **fields):
    record = {"image_id": image_id, "category_id": category_id, "bbox": list(bbox)}
    return record | {"area": bbox[2] * bbox[3], "iscrowd": 0} | fields


def write_coco_dataset(
    data_dir, file_stem, image_set, image_ids, records=None, size=(60, 80), categories=CATEGORIES
):
    """Write images and an annotation file in py-faster-rcnn's layout, and return that file.

    By default each image has one person. A file whose name starts with image_info has no records.
    """
    images = []
    for image_id in image_ids:
        name = f"COCO_{image_set}_{image_id:012}.jpg"
        create_image(data_dir / "coco/images" / image_set / name, size)
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
    content = {"info": {}, "images": images, "categories": categories}
    if not file_stem.startswith("image_info"):
        if records is None:
            records = map(make_coco_annotation, image_ids)
        content["annotations"] = [record | {"id": index} for index, record in enumerate(records, 1)]
    return create_file(data_dir / "coco/annotations" / f"{file_stem}.json", json.dumps(content))


def open_one_image_coco(directory, records, categories=({"id": 1, "name": "cat"},)):
    """Write and open a dataset of one 80x60 image, whose id is 1."""
    create_image(directory / "a.jpg")
    images = [{"id": 1, "file_name": "a.jpg", "height": 60, "width": 80}]
    content = {"images": images, "categories": categories, "annotations": records}
    create_file(directory / "labels.json", json.dumps(content))
    return open_path(directory)
