"""The defects found in a dataset's files, and the action taken for each."""

from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Self

from caffe_lite.errors import CaffeError


class IssueType(Enum):
    """A type of defect. The members are in order of decreasing severity."""

    BAD_ANNOTATION = "annotation cannot be read", "excluded"
    UNREAD_LABELS = (
        "file may hold labels, but its format is not supported",
        "ignored; export the labels as Pascal VOC XML or COCO JSON",
    )
    BAD_IMAGE = "image cannot be read", "excluded"
    MISSING_IMAGE = "image is missing", "excluded"
    AMBIGUOUS_IMAGE = "annotation's image is ambiguous", "excluded"
    SIDEWAYS = "image was rotated after labeling", "excluded, since the direction is unknown"
    UNLABELED = "image has no annotation", "excluded, since it may hold objects"
    CONFLICTING = (
        "two annotations of one image disagree",
        "excluded; remove one, or give the other as the dataset",
    )
    SECOND_ANNOTATION = "image has another annotation", "excluded"
    NO_SPLIT = "labeled image is in no split that is used", "excluded"
    ALSO_HELD_OUT = "training image is also in a held-out split", "excluded from training"
    ALL_HELD_OUT = (
        "every training image is also held out",
        "kept, so the score is not a held-out score",
    )
    MATCHED_BY_FILENAME = (
        "no image has the annotation's name",
        "matched by <filename>, which may be stale",
    )
    TYPO = "label may be a typo", "kept as a separate class"
    MERGED_CASE = (
        "labels differ only in case",
        "one class, unless label_options.yml has 'class_case: distinct'",
    )
    EXIF_ROTATED = "boxes were drawn without the EXIF rotation", "boxes rotated to match"
    RESIZED = "image was resized after labeling", "boxes scaled to match"
    WRONG_SIZE = "annotation gives a stale image size", "boxes unchanged"
    OUTSIDE = "box lies outside the image", "box excluded"
    NO_AREA = "box is a point or a line", "box excluded"
    REPEATED = "box is repeated", "kept once"
    SWAPPED = "box's minimum exceeds its maximum", "swapped"
    CLIPPED = "box crosses the image's edge", "clipped"

    def __init__(self, description: str, action: str) -> None:
        self.description = description
        self.action = action


class Issue(NamedTuple):
    """One defect in one file."""

    file: Path
    type: IssueType
    detail: str = ""
    """The text that follows the file's path, such as ': object 2' or ':14: not valid XML'."""
    image_path: Path | None = None
    """The affected image, once it is known."""

    @classmethod
    def from_error(cls, file: Path, issue_type: IssueType, error: CaffeError) -> Self:
        """Return the issue for an `error` whose message starts with the path of `file`."""
        return cls(file, issue_type, str(error).removeprefix(str(file)))

    def __str__(self) -> str:
        return f"{self.file}{self.detail}"


def summarize_issues(issues: Iterable[Issue], max_per_type: int | None = None) -> str:
    """Return indented lines that list the distinct `issues` by type, most severe first."""
    distinct_issues = dict.fromkeys(issues)
    lines = []
    for issue_type in IssueType:
        group = [issue for issue in distinct_issues if issue.type is issue_type]
        if not group:
            continue
        lines.append(f"  {issue_type.description} ({len(group)}): {issue_type.action}")
        lines += [f"    {issue}" for issue in group[:max_per_type]]
        if max_per_type is not None and len(group) > max_per_type:
            lines.append(f"    and {len(group) - max_per_type} more, which check-data lists")
    return "\n".join(lines)
