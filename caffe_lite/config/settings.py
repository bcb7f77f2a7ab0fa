"""Every setting, with its type and its default. docs/configuration.md describes each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from caffe_lite.errors import format_suggestion

SECTION_NAMES = ("TRAIN", "TEST")
SIZE_NAMES = ("SCALES", "MAX_SIZE", "SCALE_MULTIPLE_OF")
"""The settings, in both sections, that determine the size of a resized image."""
IMAGE_MEANS_KEY = "IMAGE_MEANS"
"""A write-only key that sets PIXEL_MEANS from the MATLAB release's RGB means."""
KEY_ALIASES = {f"{name}.AGONISTIC": f"{name}.AGNOSTIC" for name in SECTION_NAMES}
"""The spellings in py-R-FCN's early YAML files."""
KEYS_BY_MATLAB_NAME = {
    "batch_size": "TRAIN.RPN_BATCHSIZE",
    "fg_fraction": "TRAIN.RPN_FG_FRACTION",
    "fg_thresh": "TRAIN.RPN_POSITIVE_OVERLAP",
    "bg_thresh_lo": "TRAIN.RPN_BG_THRESH_LO",
    "bg_thresh_hi": "TRAIN.RPN_NEGATIVE_OVERLAP",
    "bg_weight": "TRAIN.RPN_BG_WEIGHT",
    "drop_boxes_runoff_image": "TRAIN.RPN_DROP_BOXES_RUNOFF_IMAGE",
    "test_drop_boxes_runoff_image": "TEST.RPN_DROP_BOXES_RUNOFF_IMAGE",
    "test_min_box_size": "TEST.RPN_MIN_SIZE",
    "scales": "TRAIN.SCALES",
    "max_size": "TRAIN.MAX_SIZE",
    "use_flipped": "TRAIN.USE_FLIPPED",
}
"""The MATLAB release's names for its RPN settings. They are not accepted, but get a hint."""

# An error message quotes the description. `extra` may exclude one value from the range.
_PositiveInt = Annotated[int, Meta(gt=0, description="above 0")]
_PositiveFloat = Annotated[float, Meta(gt=0, description="above 0")]
_NonNegativeInt = Annotated[int, Meta(ge=0, description="0 or more")]
_NonNegativeFloat = Annotated[float, Meta(ge=0, description="0 or more")]
_Fraction = Annotated[float, Meta(ge=0, le=1, description="between 0 and 1")]
_SoftNmsMethod = Annotated[int, Meta(ge=0, le=2, description="0, 1 (linear) or 2 (Gaussian)")]
_RoIBatchSize = Annotated[
    int, Meta(ge=-1, extra={"excluded": 0}, description="above 0, or -1 for all")
]
_PositiveWeight = Annotated[
    float, Meta(lt=1, extra={"excluded": 0}, description="negative, or strictly between 0 and 1")
]
_PositiveInts = Annotated[tuple[_PositiveInt, ...], Meta(min_length=1)]
_PositiveFloats = Annotated[tuple[_PositiveFloat, ...], Meta(min_length=1)]
_FloatPair = Annotated[tuple[float, ...], Meta(min_length=2, max_length=2)]
_DeltaValues = Annotated[tuple[float, ...], Meta(min_length=4, max_length=4)]
_DeltaStds = Annotated[tuple[_PositiveFloat, ...], Meta(min_length=4, max_length=4)]

CHANNEL_VALUE_TYPES = {
    "PIXEL_MEANS": Annotated[tuple[float, ...], Meta(min_length=3, max_length=3)],
    "PIXEL_STDS": Annotated[tuple[_PositiveFloat, ...], Meta(min_length=3, max_length=3)],
}
"""The accepted values of the settings that are held as (1, 1, 3) BGR arrays."""


def _make_unsupported(feature: str) -> Meta:
    """Return the constraint on a fork's flag for a `feature` that is not implemented."""
    return Meta(extra={"excluded": True}, description=f"False (caffe_lite has no {feature})")


@dataclass(slots=True)
class Section:
    """A group of settings with attribute and item access, like py-faster-rcnn's EasyDict."""

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __setattr__(self, key: str, value: Any) -> None:
        if key not in self.__dataclass_fields__:
            hint = format_suggestion(key, self)
            hint = hint or " For custom keys, keep your fast_rcnn.config, with --own."
            raise AttributeError(f"cfg has no key {key}.{hint}")
        object.__setattr__(self, key, value)

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in fields(self) if entry.name.isupper())

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default` if there is no such setting."""
        return getattr(self, key, default)

    def keys(self) -> list[str]:
        """Return the names of the settings and subsections."""
        return list(self)


@dataclass(slots=True)
class TrainSettings(Section):
    """The `TRAIN` section."""

    SCALES: _PositiveInts = (600,)
    MAX_SIZE: _PositiveInt = 1000
    SCALE_MULTIPLE_OF: _PositiveInt = 1
    IMS_PER_BATCH: _PositiveInt = 2
    BATCH_SIZE: _RoIBatchSize = 128
    FG_FRACTION: _Fraction = 0.25
    FG_THRESH: _Fraction = 0.5
    BG_THRESH_HI: _Fraction = 0.5
    BG_THRESH_LO: float = 0.1
    USE_FLIPPED: bool = True
    USE_EMPTY_IMAGES: bool = False
    COLOR_JITTER: _Fraction = 0.0
    ALLOW_STRIDE_MISMATCH: bool = False
    ALLOW_TARGET_MISMATCH: bool = False
    BBOX_REG: bool = True
    BBOX_THRESH: _Fraction = 0.5
    SNAPSHOT_ITERS: _PositiveInt = 10000
    SNAPSHOT_INFIX: str = ""
    USE_PREFETCH: bool = False
    BBOX_NORMALIZE_TARGETS: bool = True
    BBOX_INSIDE_WEIGHTS: _DeltaValues = (1.0, 1.0, 1.0, 1.0)
    BBOX_NORMALIZE_TARGETS_PRECOMPUTED: bool = False
    BBOX_NORMALIZE_MEANS: _DeltaValues = (0.0, 0.0, 0.0, 0.0)
    BBOX_NORMALIZE_STDS: _DeltaStds = (0.1, 0.1, 0.2, 0.2)
    PROPOSAL_METHOD: str = "selective_search"
    ASPECT_GROUPING: bool = True
    HAS_RPN: bool = False
    RPN_POSITIVE_OVERLAP: _Fraction = 0.7
    RPN_NEGATIVE_OVERLAP: _Fraction = 0.3
    RPN_CLOBBER_POSITIVES: bool = False
    RPN_FG_FRACTION: _Fraction = 0.5
    RPN_BATCHSIZE: _PositiveInt = 256
    RPN_IMS_PER_BATCH: _PositiveInt = 1
    RPN_NMS_THRESH: _Fraction = 0.7
    RPN_PRE_NMS_TOP_N: int = 12000
    RPN_POST_NMS_TOP_N: int = 2000
    RPN_MIN_SIZE: float = 16.0
    RPN_BBOX_INSIDE_WEIGHTS: _DeltaValues = (1.0, 1.0, 1.0, 1.0)
    RPN_POSITIVE_WEIGHT: _PositiveWeight = -1.0
    RPN_BG_THRESH_LO: _Fraction = 0.0
    RPN_BG_WEIGHT: _NonNegativeFloat = 1.0
    RPN_DROP_BOXES_RUNOFF_IMAGE: bool = True
    RPN_NORMALIZE_TARGETS: bool = False
    RPN_NORMALIZE_TARGETS_PRECOMPUTED: bool = True
    RPN_NORMALIZE_MEANS: _DeltaValues = (0.0, 0.0, 0.0, 0.0)
    RPN_NORMALIZE_STDS: _DeltaStds = (0.1, 0.1, 0.2, 0.2)
    AGNOSTIC: bool = False
    USE_OHEM: bool = False
    OHEM_USE_NMS: bool = True
    OHEM_NMS_THRESH: _Fraction = 0.7
    HAS_ATTRIBUTES: bool = False
    HAS_RELATIONS: Annotated[bool, _make_unsupported("relations between objects")] = False


@dataclass(slots=True)
class TestSettings(Section):
    """The `TEST` section."""

    SCALES: _PositiveInts = (600,)
    MAX_SIZE: _PositiveInt = 1000
    SCALE_MULTIPLE_OF: _PositiveInt = 1
    NMS: _Fraction = 0.3
    MAX_DETECTIONS: _NonNegativeInt = 100
    SVM: bool = False
    BBOX_REG: bool = True
    HAS_RPN: bool = False
    PROPOSAL_METHOD: str = "selective_search"
    RPN_NMS_THRESH: _Fraction = 0.7
    RPN_PRE_NMS_TOP_N: int = 6000
    RPN_POST_NMS_TOP_N: int = 300
    RPN_MIN_SIZE: float = 16.0
    RPN_DROP_BOXES_RUNOFF_IMAGE: bool = False
    AGNOSTIC: bool = False
    HAS_ATTRIBUTES: bool = False
    HAS_RELATIONS: Annotated[bool, _make_unsupported("relations between objects")] = False
    SOFT_NMS: _SoftNmsMethod = 0
    BBOX_VOTE: Annotated[bool, _make_unsupported("box voting")] = False


@dataclass(slots=True, eq=False)
class Settings(Section):
    """The two sections, and the settings that apply to both phases."""

    TRAIN: TrainSettings = field(default_factory=TrainSettings)
    TEST: TestSettings = field(default_factory=TestSettings)
    DEDUP_BOXES: float = 1 / 16
    PIXEL_MEANS: np.ndarray = field(
        default_factory=lambda: np.array([[[102.9801, 115.9465, 122.7717]]])
    )
    PIXEL_STDS: np.ndarray = field(default_factory=lambda: np.ones((1, 1, 3)))
    PIXEL_RANGE: _FloatPair = (0.0, 0.0)
    ANTIALIAS: bool = False
    MATLAB_BOXES: bool = False
    ANCHOR_SCALES: _PositiveFloats = (8.0, 16.0, 32.0)
    ANCHOR_RATIOS: _PositiveFloats = (0.5, 1.0, 2.0)
    ANCHOR_BASE_SIZE: _PositiveFloat = 16.0
    USE_CHECKOUT: bool = True
    RNG_SEED: _NonNegativeInt = 3
    EPS: float = 1e-14
    ROOT_DIR: str = "."
    DATA_DIR: str = "data"
    MODELS_DIR: str = "models/pascal_voc"
    MATLAB: str = "matlab"
    EXP_DIR: str = "default"
    USE_GPU_NMS: bool = True
    GPU_ID: _NonNegativeInt = 0
