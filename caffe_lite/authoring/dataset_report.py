"""The analysis behind `check-data`: a dataset's statistics and issues, and its anchor coverage."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffe_lite.authoring.anchor_fitting import fit_anchors
from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.discovery.scan import CONTACT_SHEET
from caffe_lite.datasets.opening import load_parts, load_splits
from caffe_lite.datasets.sources import find_sources
from caffe_lite.datasets.statistics import (
    BoxSizes,
    ObjectCounts,
    count_image_sizes,
    count_objects,
    group_by_class,
    measure_box_sizes,
)
from caffe_lite.detection.architectures.components import select_builtin
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.anchor_coverage import (
    COVERAGE_IOU_THRESHOLDS,
    AnchorCoverage,
    AnchorGrid,
    compute_anchor_coverage,
)
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.imaging.codecs import write_image
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph
from caffe_lite.visualization.contact_sheet import draw_contact_sheet

log = logging.getLogger("caffe_lite")

_DEFAULT_SOLVER = "models/pascal_voc/VGG16/faster_rcnn_end2end/solver.prototxt"
_MIN_COVERED_FRACTION = 0.25


class ScaleCoverage(NamedTuple):
    """The coverage of a dataset's boxes by one set of anchors at one image scale."""

    anchors_name: str
    short_side: int
    max_size: int
    coverage: AnchorCoverage


@dataclass
class DatasetReport:
    """The results of checking a dataset."""

    dataset: Dataset
    """The images and issues of all splits together."""
    counts_by_role: dict[str, ObjectCounts]
    """The counts of each split that training would use, or of the one that was requested."""
    image_sizes: list[tuple[tuple[int, int], int]]
    box_sizes: dict[str, BoxSizes]
    coverages: list[ScaleCoverage]
    """The solver's anchors at each of TRAIN.SCALES, then the fitted anchors if there are any."""
    warnings: list[str]
    """The obstacles to training that no single file causes. Each may have several lines."""

    @property
    def has_boxes(self) -> bool:
        """Whether any image has a usable box."""
        return bool(self.box_sizes)

    def write_contact_sheet(self, output_directory: Path) -> Path:
        """Write the contact sheet, keeping any earlier one as a backup, and return its path."""
        path = output_directory / CONTACT_SHEET
        with preserve_files(path):
            write_image(path, draw_contact_sheet(self.dataset))
        return path


def build_dataset_report(
    data: str, settings: UserSettings, solver_path: str | None = None
) -> DatasetReport:
    """Open the dataset `data`, log its layout, and measure it.

    The anchors are those of the solver's training net, by default py-faster-rcnn's for VGG16.
    """
    solver = SolverDefinition.read(solver_path or _DEFAULT_SOLVER)
    cfg = settings.configure(solver, TRAIN)
    anchor_levels = _find_anchor_levels(solver, cfg)
    datasets_by_role = _open_datasets(data, cfg.DATA_DIR)
    datasets = list(datasets_by_role.values())
    dataset = _merge_datasets(datasets)
    report = DatasetReport(
        dataset=dataset,
        counts_by_role={role: count_objects(split) for role, split in datasets_by_role.items()},
        image_sizes=count_image_sizes(dataset),
        box_sizes=measure_box_sizes(dataset),
        coverages=[],
        warnings=[],
    )
    if not report.has_boxes:
        report.warnings = ["no usable box was read, so there is nothing to train on or to score"]
        return report

    anchors_name = solver_path or "py-faster-rcnn"
    solver_coverages = [
        _measure_coverage(dataset, anchors_name, anchor_levels, short_side, cfg.TRAIN.MAX_SIZE)
        for short_side in cfg.TRAIN.SCALES
    ]
    report.coverages += solver_coverages
    fitted_coverage = None
    with suppress(CaffeError):  # No anchors can be fitted if, for example, all boxes are difficult.
        fit = fit_anchors(datasets[0], settings.read())
        fitted_coverage = _measure_coverage(
            dataset,
            "what `new` and `finetune` fit",
            [fit.build_anchors()],
            fit.short_side,
            fit.max_size,
        )
        report.coverages.append(fitted_coverage)
    report.warnings = _describe_low_coverage(dataset.classes, solver_coverages, fitted_coverage)
    return report


def _find_anchor_levels(solver: SolverDefinition, cfg: Config) -> list[AnchorGrid]:
    graph = Graph(solver.net, Context(TRAIN, cfg), solver.message.train_state)
    levels = select_builtin(analyze_graph(graph).anchor_levels)
    if not levels:
        path = solver.net.location.path
        raise CaffeError(f"{path}: this net trains no anchors with a built-in layer")
    return [level.layer for level in levels]


def _open_datasets(data: str, data_dir: str) -> dict[str, Dataset]:
    """Return the splits that training would use by role, or the one split that `data` names."""
    sources = find_sources(data, data_dir)
    for source in sources:
        log.info("%s: %s", source.path, source.layout.format_summary())
    if not any(source.split for source in sources):
        try:
            datasets_by_role = load_splits(sources, []).datasets_by_role
        except CaffeError as error:
            reason = str(error).partition("\n")[0]
            log.warning("the data cannot be divided for training: %s", reason)
        else:
            for role, dataset in datasets_by_role.items():
                log.info("  %-5s = %s", role, dataset.imdb)
            return datasets_by_role
    dataset = load_parts([source.select_part(source.split) for source in sources])
    return {dataset.split: dataset}


def _merge_datasets(datasets: list[Dataset]) -> Dataset:
    examples = {example.image_path: example for split in datasets for example in split.examples}
    issues = dict.fromkeys(issue for split in datasets for issue in split.issues)
    return replace(datasets[0], examples=list(examples.values()), issues=list(issues))


def _measure_coverage(
    dataset: Dataset,
    anchors_name: str,
    levels: Sequence[AnchorGrid],
    short_side: int,
    max_size: int,
) -> ScaleCoverage:
    coverage = compute_anchor_coverage(dataset, levels, short_side=short_side, max_size=max_size)
    return ScaleCoverage(anchors_name, short_side, max_size, coverage)


def _describe_low_coverage(
    classes: list[str], solver_coverages: list[ScaleCoverage], fitted_coverage: ScaleCoverage | None
) -> list[str]:
    """Return warnings about the classes and images that the solver's anchors miss at all scales."""
    fractions = _compute_covered_fractions(classes, solver_coverages)
    if not fractions:
        return ["every box is marked difficult or as a crowd, so none is trained on or scored"]
    anchors_name = solver_coverages[0].anchors_name
    warnings = []
    missed = [name for name, fraction in fractions.items() if fraction < _MIN_COVERED_FRACTION]
    if missed:
        advice = "cut the images into tiles, or raise TRAIN.SCALES and TEST.SCALES"
        if fitted_coverage:
            fitted_fractions = _compute_covered_fractions(classes, [fitted_coverage])
            if all(fitted_fractions[name] >= _MIN_COVERED_FRACTION for name in missed):
                advice = "use the anchors that `new` and `finetune` fit"
        threshold = COVERAGE_IOU_THRESHOLDS[0]
        lines = [f"anchors of {anchors_name} cover too few boxes at IoU {threshold}: {advice}"]
        lines += [f"  {name}: {fractions[name]:.1%}" for name in missed]
        warnings.append("\n".join(lines))
    image_count = min(len(scale.coverage.examples_without_anchors) for scale in solver_coverages)
    if image_count:
        warnings.append(
            f"no anchor of {anchors_name} fits inside {image_count} images, listed above"
        )
    return warnings


def _compute_covered_fractions(classes: list[str], scales: list[ScaleCoverage]) -> dict[str, float]:
    """Return the fraction of each class's boxes that an anchor covers at any of the `scales`."""
    best_ious = np.max([scale.coverage.best_ious for scale in scales], axis=0)
    is_covered = best_ious >= COVERAGE_IOU_THRESHOLDS[0]
    groups = group_by_class(is_covered, scales[0].coverage.class_ids, classes)
    return {name: float(group.mean()) for name, group in groups.items()}
