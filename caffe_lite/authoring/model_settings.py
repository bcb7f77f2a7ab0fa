"""The cfg.yml of a model that is fitted to a dataset."""

import json
import logging
from collections.abc import Mapping

from caffe_lite.authoring.anchor_fitting import MAX_SHORT_SIDE, AnchorFit
from caffe_lite.authoring.nms_thresholds import fit_nms_thresholds
from caffe_lite.authoring.recipes import RECIPES, Recipe
from caffe_lite.datasets.dataset import count_objects_per_image
from caffe_lite.datasets.opening import Splits
from caffe_lite.detection.training.data_settings import should_mirror_images
from caffe_lite.evaluation.detection_limits import compute_test_limits

log = logging.getLogger("caffe_lite")

_SCALE_FACTORS = (0.8, 0.9, 1, 1.12, 1.25)
"""The training scales, relative to the test scale."""

Settings = Mapping[str, object]
"""Values by dotted key."""


def fit_settings(splits: Splits, fit: AnchorFit, recipe: Recipe, user_values: Settings) -> Settings:
    """Return the settings for training on `splits.train`, with `user_values` taking precedence."""
    settings = _get_recipe_settings(recipe, fit) | _get_input_settings(fit)
    settings |= _fit_detection_limits(splits, user_values)
    if "TEST.NMS" not in user_values:
        settings |= fit_nms_thresholds(splits.train)
    if "TRAIN.USE_FLIPPED" not in user_values:
        settings["TRAIN.USE_FLIPPED"] = should_mirror_images(splits.train)
    return {**settings, **user_values}


def format_yaml(settings: Settings) -> str:
    """Format the top-level keys, then the TRAIN section and the TEST section."""
    lines_by_section: dict[str, list[str]] = {"": [], "TRAIN": [], "TEST": []}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        lines_by_section[section].append(f"{name}: {json.dumps(value, ensure_ascii=False)}\n")
    text = "".join(lines_by_section.pop(""))
    for section, lines in lines_by_section.items():
        if lines:
            text += f"{section}:\n" + "".join(f"  {line}" for line in lines)
    return text


def _get_recipe_settings(recipe: Recipe, fit: AnchorFit) -> dict[str, object]:
    settings: dict[str, object] = {}
    if any(stage.component == "fast_rcnn" for stage in recipe.stages):
        settings["TRAIN.BG_THRESH_LO"] = 0  # As in end-to-end training.
    if recipe is RECIPES["matlab_rpn"]:  # This net has no layer whose params could hold these.
        settings["ANCHOR_SCALES"] = fit.scales
        settings["ANCHOR_RATIOS"] = fit.ratios
        settings["TRAIN.RPN_DROP_BOXES_RUNOFF_IMAGE"] = False
    return settings


def _get_input_settings(fit: AnchorFit) -> dict[str, object]:
    # Memory limits the largest inputs, so augmentation does not enlarge them further.
    can_enlarge = fit.short_side <= 2 * MAX_SHORT_SIDE
    factors = [factor for factor in _SCALE_FACTORS if factor <= 1 or can_enlarge]
    return {
        "ANTIALIAS": True,
        "USE_CHECKOUT": False,
        "TRAIN.SCALES": sorted({8 * round(fit.short_side * factor / 8) for factor in factors}),
        "TRAIN.MAX_SIZE": round(fit.max_size * factors[-1]),
        "TRAIN.COLOR_JITTER": 0.3,
        "TRAIN.USE_EMPTY_IMAGES": True,
        "TRAIN.BATCH_SIZE": 128,
        "TRAIN.RPN_MIN_SIZE": fit.min_proposal_size,
        "TEST.SCALES": [fit.short_side],
        "TEST.MAX_SIZE": fit.max_size,
        "TEST.RPN_MIN_SIZE": fit.min_proposal_size,
    }


def _fit_detection_limits(splits: Splits, user_values: Settings) -> dict[str, int]:
    """Return limits on proposals and detections that allow for the images of every split."""
    datasets = splits.datasets_by_role.values()
    examples = [example for dataset in datasets for example in dataset.examples]
    max_object_count = int(count_objects_per_image(examples).max())
    limits = compute_test_limits(max_object_count)
    if limits != compute_test_limits(0):
        effective_limits = {**limits, **user_values}
        log.info(
            "Images have up to %d objects, so the model keeps %d proposals and %d detections each",
            max_object_count,
            effective_limits["TEST.RPN_POST_NMS_TOP_N"],
            effective_limits["TEST.MAX_DETECTIONS"],
        )
    for name in ("RPN_PRE_NMS_TOP_N", "RPN_POST_NMS_TOP_N"):
        limits[f"TRAIN.{name}"] = limits[f"TEST.{name}"]
    return limits
