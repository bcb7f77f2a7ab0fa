"""Images that have been matched with their annotations, but not yet opened."""

from dataclasses import dataclass, field
from pathlib import Path

from caffe_lite.datasets.annotation import Annotation
from caffe_lite.datasets.dataset import ListPosition
from caffe_lite.datasets.issues import Issue


@dataclass(eq=False, slots=True)
class Entry:
    """An image file and its annotation, if it has one."""

    id: str
    image_path: Path
    annotation: Annotation | None
    list_position: ListPosition | None = None

    @property
    def is_labeled(self) -> bool:
        """Whether the image has a readable annotation, with or without objects."""
        return self.annotation is not None and self.annotation.objects is not None

    @property
    def object_names(self) -> list[str]:
        """The class name of each object."""
        return self.annotation.objects.names if self.annotation and self.annotation.objects else []


@dataclass
class Selection:
    """Some of a dataset's entries, and the issues that concern them."""

    entries: list[Entry] = field(default_factory=list)
    issues: list[Issue] = field(default_factory=list)

    @property
    def is_labeled(self) -> bool:
        """Whether any entry is labeled."""
        return any(entry.is_labeled for entry in self.entries)

    @property
    def image_paths(self) -> set[Path]:
        """The images of the entries."""
        return {entry.image_path for entry in self.entries}

    def extend(self, other: "Selection") -> None:
        """Append the entries and issues of `other`."""
        self.entries += other.entries
        self.issues += other.issues
