"""Separation of the images that are scored from those that are trained on."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from caffe_lite.datasets.discovery.selection import Entry, Selection
from caffe_lite.datasets.discovery.split_names import parse_split_name
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.imaging.codecs import measure_image
from caffe_lite.structures.class_matching import fold_name, make_class_lookup

TRAINING_SUFFIX = "-80"
HOLDOUT_SUFFIX = "-20"
"""SPLIT-80 and SPLIT-20 name the two sides of the automatic holdout split of SPLIT."""

_HOLDOUT_PERIOD = 5
"""One in this many images is held out."""
_ROBOFLOW_COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-z]+(\.\w+)?$")


def is_training_split(name: str) -> bool:
    """Return whether the split `name` means training data, as train2017 and all-80 do."""
    if is_held_out_split(name):
        return False
    return name.endswith(TRAINING_SUFFIX) or parse_split_name(name, strict=False) is not None


def is_held_out_split(name: str) -> bool:
    """Return whether the split `name` means held-out data, as val2017 and train-20 do."""
    if name.endswith((TRAINING_SUFFIX, HOLDOUT_SUFFIX)):
        return name.endswith(HOLDOUT_SUFFIX)
    return parse_split_name(name, strict=False) in ("val", "test")


def split_holdout(
    selection: Selection, imdb: str, classes: Sequence[str]
) -> tuple[Selection, Selection]:
    """Divide `selection` into about 80% for training and 20% for testing.

    A hash of each image's name decides, so adding images moves few of the others. Augmented copies
    of a photo stay together, and each class keeps a training image where that is possible.

    Raises:
        CaffeError: If fewer than two photos have objects. The message starts with `imdb`.
    """
    entries_by_photo = defaultdict(list)
    for entry in selection.entries:
        if entry.is_labeled:
            entries_by_photo[_ROBOFLOW_COPY_SUFFIX.sub("", fold_name(entry.id))].append(entry)
    find_class = make_class_lookup(classes)
    classes_by_photo = {
        photo: {find_class(name) for entry in entries for name in entry.object_names}
        for photo, entries in entries_by_photo.items()
    }
    photos = sorted(entries_by_photo, key=_hash_name)
    positives = [photo for photo in photos if classes_by_photo[photo]]
    negatives = [photo for photo in photos if not classes_by_photo[photo]]
    if len(positives) < 2:
        raise CaffeError(
            f"{imdb}: a holdout split needs at least 2 different images with objects, and there "
            f"are {len(positives)}"
        )

    training_counts = Counter(index for indices in classes_by_photo.values() for index in indices)
    held_out_photos: set[str] = set()
    for candidates in (positives, negatives):
        quota = max(len(held_out_photos) + round(len(candidates) / _HOLDOUT_PERIOD), 1)
        for photo in candidates:
            if len(held_out_photos) >= quota:
                break
            if any(training_counts[index] <= 1 for index in classes_by_photo[photo]):
                continue
            # The first must be readable, or validation might leave the holdout split empty.
            if held_out_photos or _is_readable(entries_by_photo[photo][0].image_path):
                held_out_photos.add(photo)
                training_counts.subtract(classes_by_photo[photo])
        if not held_out_photos:  # Every image is the only one of some class.
            held_out_photos.add(positives[0])

    held_out = {entry for photo in held_out_photos for entry in entries_by_photo[photo]}
    return (
        Selection(
            [entry for entry in selection.entries if entry not in held_out], selection.issues
        ),
        Selection([entry for entry in selection.entries if entry in held_out]),
    )


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()


def _is_readable(image_path: Path) -> bool:
    try:
        measure_image(image_path)
    except CaffeError:
        return False
    return True


def find_duplicates(
    selections: Sequence[Selection], references: Sequence[Selection]
) -> dict[Entry, Path]:
    """Map the entries of `selections` to the images in `references` that have the same bytes."""
    if not selections or not references:
        return {}
    entries = [entry for selection in selections for entry in selection.entries]
    reference_paths = dict.fromkeys(
        entry.image_path for selection in references for entry in selection.entries
    )
    originals = _find_originals([*reference_paths, *(entry.image_path for entry in entries)])
    return {
        entry: originals[entry.image_path]
        for entry in entries
        if originals[entry.image_path] in reference_paths
    }


def _find_originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each file to the first with the same bytes. Only files of equal size are read."""
    originals = {path: path for path in paths}
    paths_by_size = defaultdict(list)
    for path in originals:
        with suppress(OSError):  # Validation reports the unreadable image.
            paths_by_size[path.stat().st_size].append(path)
    candidates = [path for group in paths_by_size.values() if len(group) > 1 for path in group]
    first_by_digest: dict[bytes, Path] = {}
    for path in candidates:
        with suppress(CaffeError):
            digest = hashlib.sha256(read_bytes(path)).digest()
            originals[path] = first_by_digest.setdefault(digest, path)
    return originals
