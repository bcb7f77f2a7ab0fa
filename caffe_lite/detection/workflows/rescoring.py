"""The workflows of `reval` and `eval-recall`, which score saved boxes and run no net."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.proposals import read_proposer_training_images, with_proposals
from caffe_lite.detection.workflows.results import ResultWriter
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.evaluation import saved_detections
from caffe_lite.evaluation.class_order_check import check_shared_classes, infer_class_names
from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.evaluation.recall import ProposalRecall, compute_proposal_recall
from caffe_lite.evaluation.scored_dataset import DatasetSelection
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.structures.class_matching import build_class_list, find_case_variants
from caffe_lite.structures.detections import DetectionArray

log = logging.getLogger("caffe_lite")


def rescore_detections(
    location: Path,
    selection: DatasetSelection,
    settings: UserSettings,
    *,
    classes: Sequence[str] | None = None,
    apply_nms: bool = False,
    write_to_devkit: bool = False,
) -> Evaluation:
    """Score saved detections, write the results beside them, and log the scores.

    Args:
        location: A detections.npz, py-faster-rcnn's detections.pkl, or the directory of either.
        selection: The images to score.
        settings: The source of DATA_DIR and TEST.NMS.
        classes: Class names in the net's order, which replace those in the file.
        apply_nms: Whether to apply NMS at TEST.NMS first.
        write_to_devkit: Whether VOC's result files also go into the devkit.
    """
    path = saved_detections.find_detections_file(location)
    cfg = settings.read_over_checkout()
    is_archive = saved_detections.is_detections_archive(path)
    training_images = saved_detections.read_training_images(path) if is_archive else []
    dataset = selection.open_dataset(cfg.DATA_DIR, training_images)
    writer = ResultWriter(path.parent, dataset, write_to_devkit=write_to_devkit)

    log.info("Reading %s", path)
    if is_archive:
        rows_by_image, stored_classes = saved_detections.read_detections(path, dataset.examples)
        output_count = len(stored_classes)
    else:
        rows_by_image, output_count = saved_detections.read_pickled_detections(
            path, dataset.examples
        )
        stored_classes = []
    classes = (
        classes or stored_classes or _infer_classes(path, dataset, rows_by_image, output_count)
    )
    case_variants = find_case_variants(stored_classes) | find_case_variants(dataset.classes)
    if not len(build_class_list(classes, case_variants)) == len(classes) <= output_count:
        raise CaffeError(
            f"{path} has {output_count} classes, so name at most that many, each once: "
            f"{format_list(classes)}"
        )
    check_shared_classes(classes, dataset, str(path))

    if apply_nms:
        log.info("Applying NMS at %g to all detections", cfg.TEST.NMS)
        rows_by_image = [
            saved_detections.apply_class_nms(rows, cfg.TEST.NMS) for rows in rows_by_image
        ]
    detections = [
        saved_detections.convert_rows_to_detections(rows, classes) for rows in rows_by_image
    ]
    with preserve_files(*writer.list_paths(classes)):
        return writer.write_results(
            detections,
            classes,
            model_name=path.resolve().parent.name,
            metadata={"Data": selection.imdb, "Detections": str(path)},
        )


def evaluate_proposals(
    proposal_files: Sequence[str],
    selection: DatasetSelection,
    settings: UserSettings,
    *,
    method: str | None = None,
    limit: int | None = None,
    area: str = "all",
) -> tuple[str, ProposalRecall]:
    """Measure the recall of saved proposals.

    Args:
        proposal_files: One file, one for each part of a joined dataset, or none.
        selection: The images to score.
        settings: The source of DATA_DIR and TEST.PROPOSAL_METHOD.
        method: Where to look if there are no files. The default is TEST.PROPOSAL_METHOD.
        limit: As in `compute_proposal_recall`.
        area: As in `compute_proposal_recall`.

    Returns:
        The method or the files that the proposals came from, and their recall.

    Raises:
        CaffeError: The dataset has no object in the range of `area`.
    """
    cfg = settings.read_over_checkout()
    method = method or ", ".join(proposal_files) or cfg.TEST.PROPOSAL_METHOD
    dataset = selection.open_dataset(cfg.DATA_DIR, read_proposer_training_images(proposal_files))
    dataset = with_proposals(dataset, proposal_files, method, cfg.DATA_DIR)
    recall = compute_proposal_recall(dataset.examples, limit, area)
    if not len(recall.ious):
        condition = "" if area == "all" else f" with --area {area}"
        raise CaffeError(f"{dataset.name} has no labeled object to measure recall on{condition}")
    return method, recall


def _infer_classes(
    path: Path, dataset: Dataset, rows_by_image: Sequence[np.ndarray], output_count: int
) -> list[str]:
    rows_by_path = {
        example.image_path: rows for example, rows in zip(dataset.examples, rows_by_image)
    }
    blank_names = [""] * output_count

    def get_detections(examples: Sequence[Example]) -> Iterator[DetectionArray]:
        for example in examples:
            rows = rows_by_path[example.image_path]
            yield saved_detections.convert_rows_to_detections(rows, blank_names)

    return infer_class_names(dataset, output_count, get_detections, str(path))
