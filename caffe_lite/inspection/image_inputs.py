"""A net that is fed one image, as a detector or the trainer would feed it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.config import Config, format_setting
from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.datasets.discovery.layout import DatasetLayout
from caffe_lite.datasets.discovery.selection import Selection
from caffe_lite.datasets.sources import find_sources
from caffe_lite.datasets.validation import validate_selection
from caffe_lite.detection.architectures import box_normalization
from caffe_lite.detection.architectures.analysis.wiring import find_source
from caffe_lite.detection.architectures.components import select_builtin
from caffe_lite.detection.architectures.registry import complete_training_net
from caffe_lite.detection.architectures.spec import DetectorSpec, analyze_graph
from caffe_lite.detection.inference.preprocess import build_pyramid, set_input
from caffe_lite.detection.training.data_loader import DataLoader
from caffe_lite.detection.training.weights.weight_init import record_target_encoding
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.imaging.codecs import measure_image, read_image
from caffe_lite.imaging.transforms import PreprocessOptions, preprocess_image
from caffe_lite.inspection.blob_statistics import is_training_net
from caffe_lite.inspection.synthetic_inputs import declare_inputs, fill_synthetic_inputs
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.graph import Graph, Value
from caffe_lite.runtime.image_input import load_images
from caffe_lite.runtime.net import Net
from caffe_lite.structures.boxes import clip_boxes
from caffe_lite.structures.class_names import get_standard_classes

_SYNTHETIC_ROI_COUNT = 64
_SYNTHETIC_PROPOSAL_COUNT = 500
_SYNTHETIC_BOXES = np.array([[0.1, 0.1, 0.6, 0.7], [0.5, 0.4, 0.9, 0.9]])
"""As fractions of the image's width and height."""
_BGR_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299], np.float32)


def build_net_for_image(
    graph: Graph,
    weights: Weights,
    image_path: Path,
    *,
    device: Ops,
    input_shapes: Mapping[str, Shape],
    imdb: str | None = None,
) -> tuple[Net, list[str]]:
    """Build a net that is ready to run on one image.

    Unlike a detector, this accepts weights that are incomplete or not finite.

    Args:
        graph: The net's graph. Its definition may be rewritten.
        weights: The weights to load, without layers of another shape.
        image_path: The image.
        device: The device of the net.
        input_shapes: Replacements for the declared shapes of inputs.
        imdb: The dataset with the image's boxes, for a training net. By default they are sought
            near the image.

    Returns:
        The net, and sentences that tell the user what it was given.
    """
    cfg = graph.context.cfg
    phase = graph.context.phase
    image = read_image(image_path, cfg.PIXEL_RANGE)
    definition = graph.definition
    if phase == TRAIN:
        definition = complete_training_net(definition, graph.state)
    data_layers = analyze_graph(graph).data_layers
    takes_batches = definition is not graph.definition or bool(select_builtin(data_layers))
    # A custom data layer reads its own data, so it must not become an Input layer.
    shapes = graph.declared_shapes
    if not (takes_batches or data_layers):
        shapes = declare_inputs(graph, input_shapes)

    net = Net(definition, phase, state=graph.state, cfg=cfg, device=device, seed=cfg.RNG_SEED)
    if takes_batches:
        notes = _attach_data_loader(net, image_path, imdb, weights.info.classes)
    else:
        notes = _fill_inputs(net, image, shapes)
    return net, notes + _load_weights(net, weights)


def _load_weights(net: Net, weights: Weights) -> list[str]:
    if is_training_net(net):
        form = ModelInfo()
        record_target_encoding(net.graph, form)
    else:
        form = box_normalization.get_inference_form(weights.info)
    copied_names = net.copy_from(box_normalization.convert_regressors(weights, net.graph, form))
    notes = [
        f"Box regressor '{head.layer.name}' is rescaled to this net's target normalization"
        for head in box_normalization.find_regressors_to_convert(net.graph, weights.info, form)
        if head.layer.name in copied_names
    ]
    if net.params.keys() - {layer.name for layer in weights.layers if layer.blobs}:
        notes.append("Layers that load no weights are initialized by their fillers")
    return notes


def _describe_input(cfg: Config, size: Sequence[int], resizing: str) -> str:
    settings = cfg.to_flat_dict()
    means = format_setting(settings["PIXEL_MEANS"]).strip("[]")
    note = f"Input: {size[0]}x{size[1]} ({resizing}), BGR minus PIXEL_MEANS {means}"
    if np.any(cfg.PIXEL_STDS != 1):
        note += f", divided by PIXEL_STDS {format_setting(settings['PIXEL_STDS']).strip('[]')}"
    return note


# Nets with inputs


def _fill_inputs(net: Net, image: np.ndarray, shapes: Mapping[str, Shape]) -> list[str]:
    """Put `image` into the image input, and synthetic values into the other inputs in `shapes`."""
    spec = analyze_graph(net.graph)
    inputs = {
        value.name: value for value in net.plan.shapes if value.is_source and value.name in shapes
    }
    im_info = _find_im_info_input(spec, inputs)
    image_candidates = [
        value
        for name, value in inputs.items()
        if len(shapes[name]) == 4 and shapes[name][1] in (1, 3) and value is not im_info
    ]
    if not image_candidates:
        fill_synthetic_inputs(net, shapes)
        return ["The image is not used: no input of this net has 4 axes and 1 or 3 channels"]
    # Labels can have an image's shape, but they are no layer's first bottom.
    data = max(image_candidates, key=_is_first_bottom)
    batch_size, channel_count, height, width = shapes[data.name]

    roi_sources = [find_source(pooler.rois) for pooler in select_builtin(spec.roi_poolers)]
    if im_info or roi_sources:
        input_image, scaling = build_pyramid(image, net.cfg, has_rpn=im_info is not None)[0]
        batch_size = 1
        resizing = f"scale {scaling.scale:.4g}"
    else:
        input_image = _stretch_image(image, (height, width), net.cfg)
        resizing = "the input's size"

    other_shapes = {}
    for name, shape in shapes.items():
        if inputs[name] in roi_sources and shape[0] == 1 and not is_training_net(net):
            other_shapes[name] = (_SYNTHETIC_ROI_COUNT, *shape[1:])  # One row is a placeholder.
        elif inputs[name] not in (data, im_info):
            other_shapes[name] = shape
    new_shapes = {data.name: (batch_size, channel_count, *input_image.resized_size), **other_shapes}
    for name, shape in new_shapes.items():
        net.blobs[name].reshape(*shape)
    fill_synthetic_inputs(net, new_shapes)
    with net.use_device():
        load_images(net.blobs[data.name], [input_image] * batch_size)
        if channel_count == 1:
            bgr_data = net.blobs[data.name].values.read_host()
            set_input(net, data, np.einsum("nchw,c->nhw", bgr_data, _BGR_LUMA_WEIGHTS)[:, None])
        if im_info:
            set_input(net, im_info, scaling.make_im_info(net.blobs[im_info.name].count))

    notes = [_describe_input(net.cfg, input_image.resized_size, resizing)]
    if other_shapes:
        notes.append(f"Synthetic inputs: {', '.join(other_shapes)}")
    return notes


def _find_im_info_input(spec: DetectorSpec, inputs: Mapping[str, Value]) -> Value | None:
    """Identify im_info by its built-in consumers or, for custom layers, by its name."""
    values = [proposals.im_info for proposals in select_builtin(spec.proposal_layers)]
    values += [level.im_info for level in select_builtin(spec.anchor_levels)]
    names = [*(find_source(value).name for value in values), "im_info"]
    return next((inputs[name] for name in names if name in inputs), None)


def _is_first_bottom(value: Value) -> bool:
    return any(node.bottoms[0] is value for node in value.consumers)


def _stretch_image(image: np.ndarray, size: tuple[int, int], cfg: Config) -> InputImage:
    options = PreprocessOptions(
        short_side=min(size),
        max_size=max(size),
        pixel_means=cfg.PIXEL_MEANS,
        pixel_stds=cfg.PIXEL_STDS,
    )
    return preprocess_image(cv2.resize(image.astype(np.float32), size[::-1]), options)[0]


# Nets with a data layer


def _attach_data_loader(
    net: Net, image_path: Path, imdb: str | None, stored_classes: Sequence[str]
) -> list[str]:
    """Feed the net's data layer from a dataset of one image, without augmentation."""
    cfg = net.cfg
    cfg.TRAIN.USE_FLIPPED = False
    cfg.TRAIN.COLOR_JITTER = 0
    spec = analyze_graph(net.graph)
    layer = select_builtin(spec.data_layers)[0].layer
    if labels := _find_labels(image_path, imdb, cfg.DATA_DIR):
        dataset, boxes_note = _create_labeled_dataset(labels, stored_classes, layer.num_classes)
    elif imdb:
        raise CaffeError(
            f"{imdb} has no usable boxes for {image_path}; omit --imdb to use synthetic boxes"
        )
    else:
        dataset = _create_single_class_dataset(_create_synthetic_example(image_path))
        boxes_note = (
            "Boxes: synthetic, since none were found near the image; --imdb names its dataset"
        )
    if spec.needs_proposals:
        dataset.examples[0].proposals = _create_synthetic_proposals(dataset.examples[0])
    loader = DataLoader(dataset, dataset.classes, cfg, cfg.RNG_SEED, spec.needs_proposals)
    loader.attach_to(net.graph)

    height, width, scale = loader(0).im_info[0, :3]
    notes = [_describe_input(cfg, (int(height), int(width)), f"scale {scale:.4g}"), boxes_note]
    if spec.needs_proposals:
        notes.append("Proposals: synthetic, around those boxes")
    train = cfg.TRAIN
    measures_roi_targets = (
        train.BBOX_NORMALIZE_TARGETS and not train.BBOX_NORMALIZE_TARGETS_PRECOMPUTED
    )
    measures_rpn_targets = (
        train.RPN_NORMALIZE_TARGETS and not train.RPN_NORMALIZE_TARGETS_PRECOMPUTED
    )
    if (spec.needs_proposals and measures_roi_targets) or measures_rpn_targets:
        notes.append("Box targets: normalized by the settings; training would measure its dataset")
    return notes


class _ImageLabels(NamedTuple):
    example: Example
    annotation_path: Path
    dataset_classes: Sequence[str]


def _find_labels(image_path: Path, imdb: str | None, data_dir: PathLike) -> _ImageLabels | None:
    """Return the image's first annotation that has a usable box, in `imdb` or near the image."""
    layouts: Iterator[DatasetLayout]
    if imdb:
        layouts = (source.layout for source in find_sources(imdb, data_dir))
    else:
        layouts = _find_nearby_layouts(image_path.absolute())
    for layout in layouts:
        entries = layout.select_split(None).entries
        entries = [entry for entry in entries if entry.image_path.samefile(image_path)]
        for example in validate_selection(Selection(entries))[0]:
            if example.objects and not example.objects.difficult.all():
                assert entries[0].annotation
                return _ImageLabels(example, entries[0].annotation.file, layout.classes)
    return None


def _find_nearby_layouts(image_path: Path) -> Iterator[DatasetLayout]:
    """Yield a layout for each annotation file that names the image.

    The search covers the three directories above the image, and their annotation directories.
    Opening those directories as datasets could mean walking an entire disk.
    """
    image_name = image_path.name.encode(errors="replace")
    for parent in image_path.parents[:3]:
        for directory in (parent, *sorted(parent.glob("[Aa]nnotation*/"))):
            voc_path = directory / f"{image_path.stem}.xml"
            json_paths = sorted(directory.glob("*.json"))
            for path in (voc_path, directory / "annotations.xml", *json_paths):
                with suppress(CaffeError):  # The file is unreadable, or holds no annotations.
                    if path.is_file() and (path == voc_path or image_name in read_bytes(path)):
                        yield DatasetLayout(path, image_path.parent)


def _create_labeled_dataset(
    labels: _ImageLabels, stored_classes: Sequence[str], class_count: int
) -> tuple[Dataset, str]:
    """Return a dataset with the first class list that fits the net, and a note on its boxes."""
    example = labels.example
    assert example.objects
    note = f"Boxes: the {len(example.objects.names)} in {labels.annotation_path}"
    for classes in (stored_classes, get_standard_classes(class_count), labels.dataset_classes):
        if len(classes) < class_count and (example.objects.get_class_ids(classes) > 0).all():
            return Dataset(example.image_path.name, "", [example], list(classes)), note
    note += ", all as class 1, since their classes are not the net's"
    return _create_single_class_dataset(example), note


def _create_single_class_dataset(example: Example) -> Dataset:
    assert example.objects
    objects = replace(example.objects, names=["object"] * len(example.objects.names))
    return Dataset(example.id, "", [replace(example, objects=objects)], ["object"])


def _create_synthetic_example(image_path: Path) -> Example:
    height, width = measure_image(image_path)[0]
    boxes = clip_boxes(_SYNTHETIC_BOXES * [width, height, width, height], height, width)
    objects = Objects([""] * len(boxes), boxes, np.zeros(len(boxes), bool))
    return Example(image_path.stem, image_path, objects, (height, width))


def _create_synthetic_proposals(example: Example) -> np.ndarray:
    """Return (R, 4) float32 boxes around the objects, some foreground and some background."""
    assert example.objects
    corners = np.resize(example.objects.boxes, (_SYNTHETIC_PROPOSAL_COUNT, 2, 2))
    offsets = np.random.default_rng(0).normal(0, 0.3, corners.shape) * np.diff(corners, axis=1)
    boxes = np.sort(corners + offsets, axis=1).reshape(-1, 4)
    return clip_boxes(boxes, *example.size).astype(np.float32)
