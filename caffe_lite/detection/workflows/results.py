"""The outputs that `test` and `reval` share: result files, the report and the logged scores."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from caffe_lite.datasets.dataset import Dataset
from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.evaluation.evaluator import Evaluation, evaluate_detections
from caffe_lite.evaluation.result_files import (
    get_coco_result_path,
    list_voc_result_paths,
    write_coco_results,
    write_voc_results,
)
from caffe_lite.fileio.paths import escape_file_name
from caffe_lite.fileio.writing import make_output_directory
from caffe_lite.structures.detections import Detection
from caffe_lite.visualization.report import write_report

log = logging.getLogger("caffe_lite")


class ResultWriter:
    """The writer of one dataset's results. It creates its directories at once, to fail early.

    Args:
        output_directory: The directory for all files.
        dataset: The dataset to score.
        write_to_devkit: Whether VOC's files also go into the devkit, if `dataset` is from one.
    """

    def __init__(
        self, output_directory: Path, dataset: Dataset, *, write_to_devkit: bool = False
    ) -> None:
        self._dataset = dataset
        self._output_directory = make_output_directory(output_directory)
        self._voc_directories = [output_directory]
        if write_to_devkit and dataset.submission_directory:
            self._voc_directories.append(make_output_directory(dataset.submission_directory))
        # The name includes the split, since report.html may be that of a training run.
        self._report_path = output_directory / escape_file_name(f"report_{dataset.split}.html")

    def list_paths(self, classes: Sequence[str]) -> list[Path]:
        """Return the files that `write_results` may write for a detector of `classes`."""
        paths = [self._report_path]
        if coco_path := get_coco_result_path(self._output_directory, self._dataset.examples):
            paths.append(coco_path)
        for directory in self._voc_directories:
            paths += list_voc_result_paths(directory, self._dataset, classes)
        return paths

    def write_results(
        self,
        detections: Sequence[Sequence[Detection]],
        classes: Sequence[str],
        *,
        model_name: str,
        metadata: Mapping[str, str],
    ) -> Evaluation:
        """Score `detections`, write the result files and the report, and log the scores.

        Args:
            detections: The detections of each example.
            classes: The detector's class names, without the background.
            model_name: The name of the detector in the report's title.
            metadata: Names and values for the report's header.
        """
        evaluation = self._write_files_and_evaluate(detections, classes)
        title = f"{model_name} on {self._dataset.name}"
        write_report(self._report_path, title, metadata, metrics=[], evaluation=evaluation)
        log.info("Wrote a report to: %s", self._report_path)
        evaluation.log_results()
        return evaluation

    def _write_files_and_evaluate(
        self, detections: Sequence[Sequence[Detection]], classes: Sequence[str]
    ) -> Evaluation:
        """Use one table for both steps. It is freed before COCO's metric needs the memory."""
        dataset = self._dataset
        coco_path = write_coco_results(self._output_directory, dataset.examples, detections)
        if coco_path:
            log.info("Wrote COCO's result file to: %s", coco_path)
        table = None
        if not (coco_path and dataset.metric == "coco"):
            table = DetectionTable(detections, classes)
            for directory in self._voc_directories:
                write_voc_results(directory, dataset, table)
                log.info("Wrote VOC result files to: %s", directory)
        return evaluate_detections(dataset, detections, classes, table=table)
