"""The tiny net in each training recipe."""

import re
from dataclasses import replace

import numpy as np

from caffe_lite.authoring.presets import TINY_TEMPLATE
from caffe_lite.authoring.recipes import RECIPES
from caffe_lite.authoring.writer import format_flat_message
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.trainer import Trainer
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition

from support.paths import TINY_MODEL_DIRECTORY

_MATLAB_ANCHOR_SETTINGS = "ANCHOR_SCALES: [2, 3, 4]\nANCHOR_RATIOS: [1]\n"


def write_recipe(directory, name, **template_overrides):
    """Write the nets, solvers and cfg.yml of the recipe `name`, and return `directory`."""
    recipe = RECIPES[name]
    template = replace(TINY_TEMPLATE, class_count=4, anchor_scales=(2, 3, 4), anchor_ratios=(1,))
    template = replace(template, **recipe.template_overrides | template_overrides)
    texts = recipe.generate_nets(template)
    for stage in recipe.stages:
        solver = {
            "train_net": stage.net_file,
            "cfg": "cfg.yml",
            "type": "Adam",  # It converges in the fewest iterations.
            "base_lr": 0.001,
            "momentum": 0.9,
            "lr_policy": "fixed",
            "snapshot_prefix": stage.component,
        }
        texts[stage.solver_file] = format_flat_message(solver)
    texts["cfg.yml"] = (TINY_MODEL_DIRECTORY / "cfg.yml").read_text()
    if name == "matlab_rpn":
        texts["cfg.yml"] += _MATLAB_ANCHOR_SETTINGS
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, text in texts.items():
        (directory / file_name).write_text(text)
    return directory


def find_solver_file(model_directory):
    return next(model_directory.glob("solver*"))


def create_trainer(model_directory, dataset, *overrides, **options):
    """Return a Trainer that writes to out/. `overrides` are KEY VALUE pairs, as for --set."""
    definition = SolverDefinition.read(find_solver_file(model_directory))
    cfg = configure(definition, TRAIN, overrides=overrides)
    return Trainer(definition, dataset, cfg, model_directory / "out", **options)


def read_with_jittered_proposals(directory, split="trainval", count=60):
    """Open a dataset with `count` proposals per image: half near its objects, half anywhere."""
    dataset = open_directory_split(directory, split)
    rng = np.random.default_rng(0)
    for example in dataset.examples:
        gt_boxes = example.objects.boxes
        max_coordinates = np.tile(example.size[::-1], 2) - 1
        near_boxes = gt_boxes[rng.integers(len(gt_boxes), size=count // 2)]
        near_boxes = near_boxes + rng.normal(0, 5, near_boxes.shape)
        random_boxes = rng.uniform(0, max_coordinates, near_boxes.shape)
        corners = np.vstack([near_boxes, random_boxes]).clip(0, max_coordinates).reshape(-1, 2, 2)
        example.proposals = np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32)
    return dataset


def parse_mean_ap(result):
    """Return the mAP in the (status, stdout, stderr) of a successful command."""
    status, stdout, stderr = result
    assert status == 0, stderr
    return float(re.search(r"Mean AP = (\S+)", stdout)[1])


def replace_in_file(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
