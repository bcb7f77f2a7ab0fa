"""The workflow of `detect`: annotated images, feature archives and detections.json."""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.detection.detector import StreamResult
from caffe_lite.detection.workflows.model_loading import ModelLoader
from caffe_lite.detection.workflows.progress import create_progress_bar
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.backups import preserve_files
from caffe_lite.fileio.json_list import JsonListWriter
from caffe_lite.fileio.output_names import OutputNames
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.fileio.writing import make_output_directory, write_file
from caffe_lite.imaging.codecs import encode_image
from caffe_lite.imaging.sources.registry import open_paths
from caffe_lite.signals import catch_stop_signals
from caffe_lite.structures.detections import Detection
from caffe_lite.visualization.drawing import draw_detections

log = logging.getLogger("caffe_lite")

_RECORDS_FILE = "detections.json"
_SAVEZ_PARAMETERS = "file", "allow_pickle"


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """The options of `detect_in_images`.

    Attributes:
        output_directory: The directory for all files.
        threshold: The score that a detection must exceed.
        features: The per-RoI blobs whose rows are saved for each detection.
        batch_size: The maximum number of images in one forward pass, or None to choose it.
        overwrite: Whether an earlier run's files are replaced, rather than kept.
    """

    output_directory: PathLike
    threshold: float = 0.5
    features: Sequence[str] = ()
    batch_size: int | None = None
    overwrite: bool = False


class DetectionOutcome(NamedTuple):
    """The number of images that failed, and the signal that stopped the run, if any did."""

    error_count: int
    stop_signal: int | None


def detect_in_images(
    loader: ModelLoader,
    paths: Sequence[Path],
    options: DetectionOptions,
    report_error: Callable[[str], None],
) -> DetectionOutcome:
    """Detect objects in images, and write each image's results as soon as they exist.

    Args:
        loader: The detector.
        paths: Image files and directories of them.
        options: See `DetectionOptions`.
        report_error: Receives the message for an image that fails. The others are still processed.
    """
    frames = open_paths(paths)
    detector = loader.load_detector(options.features)
    if detector.needs_proposals:
        raise CaffeError(
            f"{loader.files.prototxt}: this Fast R-CNN net needs proposals. Give an RPN to make "
            "them, with --rpn-def and --rpn-net"
        )
    if not (options.threshold < 1 or detector.net.cfg.TEST.SVM):
        raise CaffeError(f"--threshold {options.threshold:g}: scores are below 1; try 0.5")
    directory = make_output_directory(options.output_directory)
    names = OutputNames(directory, frames.paths)
    records_path = directory / _RECORDS_FILE
    error_count = 0
    with (
        catch_stop_signals() as received_signals,
        nullcontext() if options.overwrite else preserve_files(records_path),
        closing(JsonListWriter(records_path, options.overwrite)) as records,
        create_progress_bar(frames.frame_count, "image") as progress_bar,
    ):
        results = detector.stream(
            frames, options.threshold, loader.max_detections, batch_size=options.batch_size
        )
        for result in results:
            progress_bar.update()
            source = str(result.source)
            try:
                record = _write_image_results(result, detector.features, names, options.overwrite)
            except CaffeError as error:
                error_count += 1
                report_error(str(error) if source in str(error) else f"{source}: {error}")
            else:
                records.append(record)
            if received_signals:
                log.info("Stopped after %d of %s images", records.item_count, frames.frame_count)
                break
    if records.item_count:
        outputs = "annotated images, features" if detector.features else "annotated images"
        log.info("Wrote %s and %s to: %s", outputs, _RECORDS_FILE, directory)
    return DetectionOutcome(error_count, received_signals[0] if received_signals else None)


def _write_image_results(
    result: StreamResult, feature_shapes: Mapping[str, Shape], names: OutputNames, overwrite: bool
) -> dict[str, Any]:
    """Write the annotated image and the features, and return the record for detections.json."""
    detections = result.detections
    image = result.image
    assert image is not None
    source = str(result.source)
    stem = f"{Path(source).stem}_detections"
    contents = {".jpg": encode_image(f"{stem}.jpg", draw_detections(image, detections))}
    if feature_shapes:
        contents[".npz"] = _encode_features(detections, feature_shapes)

    def is_usable(path: Path) -> bool:
        # An earlier run's file keeps its name, since that run's records refer to it.
        if overwrite or not os.path.isfile(path):
            return True
        content = contents[path.suffix]
        return path.stat().st_size == len(content) and read_bytes(path) == content

    paths = names.reserve_paths(stem, list(contents), is_usable)
    for path in paths:
        write_file(path, contents[path.suffix])
    label_counts = Counter(detection.label for detection in detections)
    summary = ", ".join(f"{count} {label}" for label, count in label_counts.items()) or "nothing"
    note = "" if paths[0].stem == stem else f" (drawn in {paths[0].name})"
    log.info("%s: %s%s", source, summary, note)
    return {
        "image": source,
        **dict(zip(("picture", "features"), map(str, paths))),
        "width": image.shape[1],
        "height": image.shape[0],
        "detections": [detection._asdict() | {"roi": detection.roi} for detection in detections],
    }


def _encode_features(detections: Sequence[Detection], feature_shapes: Mapping[str, Shape]) -> bytes:
    """Return an .npz archive in which every array has a row for each detection."""
    arrays: dict[str, Any] = {
        "boxes": np.array([detection.box for detection in detections], np.float32).reshape(-1, 4),
        "scores": np.array([detection.score for detection in detections], np.float32),
        "class_ids": np.array([detection.class_id for detection in detections], np.int32),
        "rois": np.array([detection.roi for detection in detections], np.int32),
    }
    for name, shape in feature_shapes.items():
        key = f"blob_{name}" if name in (*arrays, *_SAVEZ_PARAMETERS) else name
        rows = np.array([detection.features[name] for detection in detections], np.float32)
        arrays[key] = rows.reshape(len(detections), *shape)
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return archive.getvalue()
