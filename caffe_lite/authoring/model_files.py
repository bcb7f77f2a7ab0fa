"""The nets, solvers and settings of a model that is fitted to a dataset, as `new` writes them."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from caffe_lite.authoring.anchor_fitting import ALLOWED_BORDER, ANCHOR_BASE_SIZE, fit_anchors
from caffe_lite.authoring.model_directory import write_model_files
from caffe_lite.authoring.model_settings import fit_settings, format_yaml
from caffe_lite.authoring.presets import DEFAULT_BACKBONE, PRESETS, get_template, identify_backbone
from caffe_lite.authoring.recipes import Recipe, TrainingStage
from caffe_lite.authoring.writer import format_flat_message
from caffe_lite.config import Config
from caffe_lite.datasets.opening import Splits, open_splits
from caffe_lite.detection.training.run_directory import lock_directory
from caffe_lite.detection.training.weights.pretrained import read_pretrained
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_text
from caffe_lite.fileio.writing import write_file
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights, is_pretrained, read_weights

log = logging.getLogger("caffe_lite")

DEFAULT_EPOCHS = 12
"""The iterations for each training image. Mirrored copies do not add to them."""
MIN_ITERATIONS = 5000
_HEADER = "# Written by `caffe-lite new`, and yours to edit.\n"
_SETTINGS_FILE = "cfg.yml"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that `new` and `finetune` share."""

    imdb: str
    output_directory: Path
    val_imdb: str | None = None
    backbone: str | None = None
    """A key of PRESETS. None selects the backbone of `weights`, or else the default."""
    weights: str | None = None
    """A caffemodel, a safetensors file or hf:NAME, in place of the preset's weights."""
    classes: Sequence[str] | None = None
    settings: UserSettings = field(default_factory=UserSettings)

    def open_splits(self) -> Splits:
        """Open the training, validation and test sets."""
        return open_splits(self.imdb, self.val_imdb, self.settings.read().DATA_DIR)


def create_model(options: ModelOptions, recipe: Recipe) -> str:
    """Open the data, write the model's files, and return the shell command that trains them."""
    splits = options.open_splits()
    directory = options.output_directory
    # A run that has no snapshot yet still depends on the files, and it has left a lock file.
    with lock_directory(directory) if (directory / ".lock").exists() else nullcontext():
        write_model(options, splits, recipe)
    return _format_train_command(options, splits, recipe)


def write_model(options: ModelOptions, splits: Splits, recipe: Recipe) -> None:
    """Fit a model to `splits`, and write the files of `recipe` into the output directory."""
    user_cfg = options.settings.read()
    backbone, weights = _resolve_backbone(options, user_cfg)
    preset = PRESETS[backbone]
    dataset = splits.train
    fit = fit_anchors(dataset, user_cfg, preset.template.feat_stride)
    template = replace(
        get_template(backbone, weights),
        class_count=len(dataset.classes) + 1,
        anchor_scales=fit.scales,
        anchor_ratios=fit.ratios,
        allowed_border=ALLOWED_BORDER,
        pooling="ROIAlign",
    )
    texts = recipe.generate_nets(replace(template, **recipe.template_overrides))
    weights_source = preset.weights if weights is None else weights.origin
    for stage in recipe.stages:
        texts[stage.solver_file] = _format_solver(
            stage, backbone, weights_source, image_count=len(dataset.examples)
        )
    settings = fit_settings(splits, fit, recipe, user_cfg.get_assigned_values())
    texts[_SETTINGS_FILE] = format_yaml(settings)
    texts = {name: _HEADER + text for name, text in texts.items()}
    write_model_files(options.output_directory, texts, weights_source)

    *other_names, last_name = texts
    log.info(
        "Wrote %s and %s to %s: %s for %d classes, images at %d px, anchors of %s px at "
        "height/width %s",
        ", ".join(other_names),
        last_name,
        options.output_directory,
        template.name,
        len(dataset.classes),
        fit.short_side,
        ", ".join(f"{ANCHOR_BASE_SIZE * scale:.0f}" for scale in fit.scales),
        ", ".join(f"{ratio:g}" for ratio in fit.ratios),
    )


def record_schedule(solver: SolverDefinition) -> None:
    """Write the current `max_iter` and `warmup_iter` into the solver's file, keeping all else."""
    text = read_text(solver.location.path)
    for name in ("max_iter", "warmup_iter"):
        value = getattr(solver.message, name)
        text = re.sub(rf"(?m)^(\s*{name}\s*:\s*)\d+", rf"\g<1>{value}", text)
    write_file(solver.location.path, text)


def _resolve_backbone(options: ModelOptions, cfg: Config) -> tuple[str, Weights | None]:
    """Return the name of the backbone, and the user's weights if there are any."""
    source = options.weights
    if not source:
        return options.backbone or DEFAULT_BACKBONE, None
    if is_pretrained(source):
        weights = read_pretrained(source, cfg.PIXEL_MEANS)
    else:
        weights = read_weights(source)
    backbone = identify_backbone(weights)
    if options.backbone not in (None, backbone):
        raise CaffeError(f"--backbone is {options.backbone}, but {source} holds {backbone}")
    return backbone, weights


def _format_solver(
    stage: TrainingStage, backbone: str, weights_source: str | None, *, image_count: int
) -> str:
    fields: dict[str, object] = {"train_net": stage.net_file, "cfg": _SETTINGS_FILE}
    if weights_source:
        is_local = os.path.exists(weights_source)
        fields["weights"] = os.path.abspath(weights_source) if is_local else weights_source
    fields |= {
        "type": "Adam",
        "base_lr": PRESETS[backbone].learning_rate,
        "momentum": 0.9,
        "momentum2": 0.999,
        "weight_decay": 0.0001,
        "lr_policy": "cosine",
        "warmup_iter": 100,
        "max_iter": max(DEFAULT_EPOCHS * image_count, MIN_ITERATIONS),
        "display": 200,
        "average_loss": 100,
        "snapshot_prefix": f"{backbone}_{stage.component}",
    }
    return format_flat_message(fields)


def _format_train_command(options: ModelOptions, splits: Splits, recipe: Recipe) -> str:
    directory = options.output_directory
    if len(recipe.stages) > 1:
        argv = ["alt-opt", "--net_name", str(directory), "--imdb", splits.train.imdb]
        argv += ["--iters", "2000,1000,2000,1000"]
    else:
        (stage,) = recipe.stages
        solver_path = directory / stage.solver_file
        argv = ["train", "--solver", str(solver_path), "--imdb", splits.train.imdb]
        if stage.component == "fast_rcnn":
            argv += ["--proposals", "FILE"]
        else:
            argv += ["--val", (splits.val or splits.test).imdb]
    if options.classes:
        argv += ["--classes", ",".join(options.classes)]
    return shlex.join(["caffe-lite", *argv, "--output", str(directory)])
