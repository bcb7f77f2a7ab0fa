"""The workflow of `test`: detection on a dataset, then scoring."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.proposals import with_proposals
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.validation import detect_on_all_ranks
from caffe_lite.detection.workflows.model_loading import ModelLoader
from caffe_lite.detection.workflows.progress import create_progress_bar
from caffe_lite.detection.workflows.results import ResultWriter
from caffe_lite.detection.workflows.resumable_pass import ResumablePass
from caffe_lite.detection.workflows.user_settings import get_experiment_directory
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.class_order_check import check_shared_classes, infer_class_names
from caffe_lite.evaluation.detection_limits import raise_test_limits
from caffe_lite.evaluation.saved_detections import (
    DETECTIONS_FILE,
    convert_rows_to_detections,
    write_detections,
)
from caffe_lite.evaluation.scored_dataset import DatasetSelection
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.fileio.output_names import OutputNames
from caffe_lite.fileio.paths import PathLike, escape_file_name
from caffe_lite.imaging.codecs import read_image, write_image
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.structures.detections import Detection
from caffe_lite.visualization.drawing import draw_detections

log = logging.getLogger("caffe_lite")

_MIN_DRAWN_SCORE = 0.3  # as in py-faster-rcnn's vis_detections


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The options of `evaluate_detector`.

    Attributes:
        proposal_files: The proposals for a net without an RPN. TEST.PROPOSAL_METHOD is the default.
        output_directory: The directory for results. The default is output/EXP_DIR/IMDB/WEIGHTS.
        batch_size: The maximum number of images in one forward pass, or None to choose it.
        resume: Whether to continue an interrupted run.
        draw_images: Whether to save each image with its detections, in `vis/`.
        write_to_devkit: Whether VOC's result files also go into the devkit.
    """

    proposal_files: Sequence[str] = ()
    output_directory: PathLike | None = None
    batch_size: int | None = None
    resume: bool = False
    draw_images: bool = False
    write_to_devkit: bool = False


def evaluate_detector(
    loader: ModelLoader, selection: DatasetSelection, options: EvaluationOptions
) -> None:
    """Detect objects in a dataset, save the detections, and write and log their scores.

    All ranks must call this. They share the images, and the main rank writes the files.
    """
    detector, dataset = _load_detector_and_dataset(loader, selection, options.proposal_files)
    classes = detector.classes
    files = loader.files
    model_name = Path(files.weights).stem
    default_directory = get_experiment_directory(detector.net.cfg, dataset.name) / model_name
    directory = Path(options.output_directory or default_directory)
    writer = ResultWriter(directory, dataset, write_to_devkit=options.write_to_devkit)

    def compute_rows(examples: Sequence[Example]) -> Iterator[np.ndarray]:
        results = detect_on_all_ranks(
            detector, examples, max_detections=loader.max_detections, batch_size=options.batch_size
        )
        return (detections.rows for detections in results)

    start_time = time.perf_counter()
    parameters = classes, loader.max_detections
    dataset_pass = ResumablePass(directory, dataset.examples, _get_nets(detector), parameters)
    with dataset_pass.collect_rows(compute_rows, options.resume) as rows_by_image:
        log.info("Tested %d images in %.1f s", len(rows_by_image), time.perf_counter() - start_time)
        if not world.is_main:
            return
        detections = [convert_rows_to_detections(rows, classes) for rows in rows_by_image]
        detections_path = directory / DETECTIONS_FILE
        image_paths = _list_image_paths(directory / "vis", dataset) if options.draw_images else []
        with preserve_files(detections_path, *writer.list_paths(classes), *image_paths):
            training_images = _get_training_images(detector)
            write_detections(
                detections_path, dataset.examples, detections, classes, training_images
            )
            log.info("Wrote all detections, for reval, to: %s", detections_path)
            if options.draw_images:
                _draw_images(image_paths, dataset.examples, detections)
                log.info("Wrote annotated images to: %s", directory / "vis")
            metadata = {"Data": selection.imdb, "Net": files.prototxt, "Weights": files.weights}
            writer.write_results(detections, classes, model_name=model_name, metadata=metadata)


def _load_detector_and_dataset(
    loader: ModelLoader, selection: DatasetSelection, proposal_files: Sequence[str]
) -> tuple[Detector, Dataset]:
    """Load both, and adapt each to the other: limits, class names, proposals, held-out images."""
    detector = loader.load_detector()
    if proposal_files and not detector.needs_proposals:
        raise CaffeError(f"{loader.files.prototxt} has an RPN, so it takes no --proposals")
    cfg = detector.net.cfg
    dataset = selection.open_dataset(
        cfg.DATA_DIR, _get_training_images(detector), run_once=world.run_on_main_rank
    )
    detector = _raise_detection_limits(detector, loader, dataset)
    if detector.needs_proposals:
        dataset = with_proposals(dataset, proposal_files, cfg.TEST.PROPOSAL_METHOD, cfg.DATA_DIR)
    if not (loader.classes or detector.net.info.classes):
        detector.classes = infer_class_names(
            dataset, detector.class_count - 1, detector.detect_examples, loader.files.weights
        )
    check_shared_classes(detector.classes, dataset, loader.files.weights)
    return detector, dataset


def _raise_detection_limits(detector: Detector, loader: ModelLoader, dataset: Dataset) -> Detector:
    """Return `detector`, or reload it with higher limits if its limits would cap its score.

    A limit that the user has set is never raised.
    """
    explicit_keys = loader.settings.read().get_explicit_keys()
    if loader.max_detections is not None:
        explicit_keys.add("TEST.MAX_DETECTIONS")
    cfg = (detector.proposer or detector).net.cfg.copy()  # the net that has the RPN's limits
    cfg.TEST.MAX_DETECTIONS = detector.net.cfg.TEST.MAX_DETECTIONS
    raised_limits = raise_test_limits(cfg, dataset.examples, explicit_keys)
    if not raised_limits:
        return detector
    base = Config()
    base.update(raised_limits)
    return loader.load_detector(base=base)


def _get_nets(detector: Detector) -> list[Net]:
    return [detector.net, detector.proposer.net] if detector.proposer else [detector.net]


def _get_training_images(detector: Detector) -> list[str]:
    return [entry for net in _get_nets(detector) for entry in net.info.training_images]


def _list_image_paths(directory: Path, dataset: Dataset) -> list[Path]:
    examples = dataset.examples
    names = OutputNames(directory, (example.image_path for example in examples))
    return [names.reserve_paths(escape_file_name(example.id), [".jpg"])[0] for example in examples]


def _draw_images(
    paths: Sequence[Path], examples: Sequence[Example], detections: Sequence[Sequence[Detection]]
) -> None:
    with create_progress_bar(len(paths), "image") as progress_bar:
        for path, example, image_detections in zip(paths, examples, detections):
            confident = [
                detection for detection in image_detections if detection.score > _MIN_DRAWN_SCORE
            ]
            write_image(path, draw_detections(read_image(example.image_path), confident))
            progress_bar.update()
