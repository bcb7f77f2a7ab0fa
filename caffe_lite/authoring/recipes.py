"""The prototxts that each training recipe needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from caffe_lite.authoring.faster_rcnn import (
    ModelTemplate,
    generate_fast_rcnn,
    generate_faster_rcnn,
    generate_rpn,
)
from caffe_lite.authoring.matlab import generate_matlab_fast_rcnn, generate_matlab_rpn
from caffe_lite.detection.training.stages import DETECTOR_FILE, PROPOSER_FILE, STAGES

NetGenerator = Callable[[ModelTemplate, bool], str]
"""Returns a prototxt, given a template and whether the net is for training."""


class TrainingStage(NamedTuple):
    """One solver of a recipe, and its training net."""

    solver_file: str
    net_file: str
    generate_net: NetGenerator
    component: str
    """The part that is trained: rpn, fast_rcnn or faster_rcnn. It ends the snapshot prefix."""


@dataclass(frozen=True)
class Recipe:
    """The training stages and test nets of one way of training."""

    stages: list[TrainingStage]
    test_nets: dict[str, NetGenerator]
    """Keyed by file name."""
    template_overrides: dict[str, Any] = field(default_factory=dict)
    """The fields of `ModelTemplate` that callers must replace for this recipe."""

    def generate_nets(self, template: ModelTemplate) -> dict[str, str]:
        """Return the text of each training net and test net, by file name."""
        texts = {stage.net_file: stage.generate_net(template, True) for stage in self.stages}
        for file_name, generate_net in self.test_nets.items():
            texts[file_name] = generate_net(template, False)
        return texts


def _create_single_stage_recipe(
    generate_net: NetGenerator, component: str, **template_overrides: Any
) -> Recipe:
    stage = TrainingStage("solver.prototxt", "train.prototxt", generate_net, component)
    return Recipe([stage], {"test.prototxt": generate_net}, template_overrides)


def _create_matlab_recipe(generate_net: NetGenerator, component: str, solver_file: str) -> Recipe:
    stage = TrainingStage(solver_file, "train_val.prototxt", generate_net, component)
    return Recipe([stage], {"test.prototxt": generate_net})


def _create_alternating_recipe() -> Recipe:
    generators: dict[str, Callable[..., str]] = {
        "rpn": generate_rpn,
        "fast_rcnn": partial(generate_fast_rcnn, carry_rpn=True),
    }
    stages = [
        TrainingStage(
            stage.solver_file,
            f"{stage.name}_train.pt",
            partial(generators[stage.component], freeze_backbone=stage.shares_backbone),
            stage.component,
        )
        for stage in STAGES
    ]
    return Recipe(stages, {PROPOSER_FILE: generate_rpn, DETECTOR_FILE: generate_faster_rcnn})


_create_end_to_end_recipe = partial(
    _create_single_stage_recipe, generate_faster_rcnn, "faster_rcnn"
)

DEFAULT_RECIPE = "end2end"
RECIPES = {
    "end2end": _create_end_to_end_recipe(),
    "crop": _create_end_to_end_recipe(pooling="CropAndResize", pooled_size=7),
    "logistic": _create_end_to_end_recipe(logistic_rpn=True),
    "exact": _create_end_to_end_recipe(pooling="CropAndResize", pooled_size=7, exact_gradient=True),
    "alt_opt": _create_alternating_recipe(),
    "fast_rcnn": _create_single_stage_recipe(generate_fast_rcnn, "fast_rcnn"),
    "matlab_rpn": _create_matlab_recipe(generate_matlab_rpn, "rpn", "solver_60k80k.prototxt"),
    "matlab_fast_rcnn": _create_matlab_recipe(
        generate_matlab_fast_rcnn, "fast_rcnn", "solver_30k40k.prototxt"
    ),
}
