"""py-faster-rcnn's COCO dataset names: their files, and the order of their images and classes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from caffe_lite.datasets.dataset import ListPosition
from caffe_lite.datasets.discovery.selection import Entry
from caffe_lite.errors import CaffeError

_NAME_PATTERN = re.compile(r"coco_(\d{4})_([\w-]+)(?::([\w-]+))?")
_PARENT_SETS = {"minival": "val", "valminusminival": "val", "test-dev": "test"}
"""The image set in whose directory a subset's images are stored."""


class CocoName(NamedTuple):
    """The components of a name such as coco_2014_minival or coco_2017_train:test."""

    year: str
    image_set: str
    split: str | None
    """The text after the colon, which selects a side of the automatic holdout split."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the components of `text`, or None if it is not a COCO name."""
        match = _NAME_PATTERN.fullmatch(text)
        return cls(*match.groups()) if match else None

    @property
    def title(self) -> str:
        """The name without its split."""
        return f"coco_{self.year}_{self.image_set}"

    def locate_files(self, data_dir: Path) -> tuple[Path, Path]:
        """Return the annotation file and the image directory, or raise CaffeError."""
        root = data_dir / "coco"
        prefix = "image_info" if "test" in self.image_set else "instances"
        annotation_path = root / "annotations" / f"{prefix}_{self.image_set}{self.year}.json"
        directory_name = _PARENT_SETS.get(self.image_set, self.image_set) + self.year
        # The first is py-faster-rcnn's layout, and the second is where COCO's archives unpack.
        candidates = [root / "images" / directory_name, root / directory_name]
        image_directory = next(filter(Path.is_dir, candidates), candidates[0])
        for path in (annotation_path, image_directory):
            if not path.exists():
                raise CaffeError(
                    f"{self.title} needs {path}, which does not exist. Put the data there, use "
                    "--set DATA_DIR PATH, or give --imdb FILE.json"
                )
        return annotation_path, image_directory


def apply_py_faster_rcnn_order(entries: Sequence[Entry]) -> list[str]:
    """Set the list positions of one COCO file's `entries`, and return its classes sorted by id."""
    coco_images = {
        entry: entry.annotation.coco
        for entry in entries
        if entry.annotation and entry.annotation.coco
    }
    if not coco_images:
        return []
    file = next(iter(coco_images.values())).file
    if not all(isinstance(key, int) for key in (*file.image_ids, *file.categories)):
        raise CaffeError(f"{file.path}: the ids of images and categories must be integers")
    indices = {key: index for index, key in enumerate(sort_like_python2_dict(file.image_ids))}
    for entry, coco_image in coco_images.items():
        entry.list_position = ListPosition(file.path, indices[coco_image.id], len(indices))
    return [name for _, name in sorted(file.categories.items())]


def sort_like_python2_dict(keys: Iterable[int]) -> list[int]:
    """Return distinct `keys` in the iteration order of a 64-bit Python 2.7 dict.

    py-faster-rcnn lists COCO's images in this order, so its proposal and detection files do too.
    """
    slots: list[int | None] = [None] * 8

    def insert_key(key: int) -> None:
        index = key % 2**64
        perturbation = index
        while slots[index % len(slots)] is not None:
            index = 5 * index + perturbation + 1
            perturbation >>= 5
        slots[index % len(slots)] = key

    for key_count, key in enumerate(keys, 1):
        insert_key(key)
        if 3 * key_count >= 2 * len(slots):
            inserted_keys = [slot for slot in slots if slot is not None]
            growth_factor = 2 if key_count > 50000 else 4
            slots = [None] * 2 ** (key_count * growth_factor).bit_length()
            for inserted_key in inserted_keys:
                insert_key(inserted_key)
    return [slot for slot in slots if slot is not None]
