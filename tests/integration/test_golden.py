"""Comparisons with results recorded from the original programs. See golden/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.readers.registry import read_annotation_file
from caffe_lite.detection.training.snapshot_files import write_snapshot
from caffe_lite.evaluation.evaluator import evaluate_detections
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.transforms import PreprocessOptions, compute_scaling
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import read_weights
from caffe_lite.structures.detections import Detection

from support.paths import GOLDEN_DIRECTORY

CASE_SETTINGS = {
    path.parent.relative_to(GOLDEN_DIRECTORY).as_posix(): json.loads(path.read_text())
    for path in sorted(GOLDEN_DIRECTORY.glob("*/*/case.json"))
}
DEVIATING_CASES = {name for name, settings in CASE_SETTINGS.items() if "instead" in settings}


class GoldenCase:
    """The case in the working directory. Indexing reads a key of its case.json."""

    def __init__(self, settings):
        self.settings = settings
        with np.load("arrays.npz") as file:
            self._arrays = dict(file)

    def __getitem__(self, key):
        return self.settings[key]

    def get_arrays(self, prefix):
        """Return the recorded arrays whose keys are "<prefix>:<name>", by name."""
        return {
            key.removeprefix(f"{prefix}:"): array.copy()
            for key, array in self._arrays.items()
            if key.startswith(f"{prefix}:")
        }

    def assert_close(self, actual, expected, label):
        actual = np.asarray(actual)
        assert actual.shape == expected.shape, label
        tolerance = self["atol"] + self["rtol"] * np.nanmax(np.abs(expected), initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=label)

    def assert_params_match(self, net, prefix="param", attribute="data"):
        for key, expected in self.get_arrays(prefix).items():
            layer_name, index = key.rsplit(":", 1)
            blob = net.params[layer_name][int(index)]
            self.assert_close(getattr(blob, attribute), expected, f"{prefix} {key}")

    def set_inputs(self, net):
        for name, array in self.get_arrays("in").items():
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array

    def run_net(self):
        phase = getattr(caffe, self["phase"])
        net = caffe.Net("net.prototxt", phase, weights=self.settings.get("weights"))
        for _ in range(self.settings.get("passes", 1)):
            self.set_inputs(net)
            net.forward()
            if self["backward"]:
                for name, array in self.get_arrays("top_diff").items():
                    net.blobs[name].diff[...] = array
                net.backward()
        return net

    def run_solver(self, step_count):
        """Return the solver, and the value of each recorded loss after each step."""
        solver = caffe.get_solver("solver.prototxt")
        if "restore" in self.settings:
            solver.restore(self["restore"])
        else:
            solver.net.copy_from(self["weights"])
        self.set_inputs(solver.net)
        losses = {name: [] for name in self.get_arrays("loss")}
        for _ in range(step_count):
            solver.step(1)
            for name, values in losses.items():
                values.append(solver.net.blobs[name].data.item())
        return solver, losses


@pytest.fixture
def case(request, monkeypatch):
    monkeypatch.chdir(GOLDEN_DIRECTORY / request.param)
    if Path("cfg.yml").exists():
        caffe.cfg_from_file("cfg.yml")
    return GoldenCase(CASE_SETTINGS[request.param])


def for_cases(*names):
    return pytest.mark.parametrize("case", names, indirect=True)


def for_case_types(*case_types):
    names = [name for name, settings in CASE_SETTINGS.items() if settings["kind"] in case_types]
    return for_cases(*(name for name in names if name not in DEVIATING_CASES))


def sort_rows(arrays, key):
    """Reorder the rows of all `arrays` so that those of arrays[key] are sorted."""
    order = np.lexsort(arrays[key].T)
    return {name: array[order] for name, array in arrays.items()}


def read_voc_results(image_ids, class_names):
    """Return the detections of each image, from the case's VOC result files."""
    detections = [[] for _ in image_ids]
    for class_name in class_names:
        for line in Path(f"results/det_test_{class_name}.txt").read_text().splitlines():
            image_id, score, *coordinates = line.split()
            box = tuple(float(coordinate) - 1 for coordinate in coordinates)
            detections[image_ids.index(image_id)].append(
                Detection(class_name, 0, float(score), box)
            )
    return detections


def test_all_cases_are_present_and_each_deviation_has_test():
    assert len(CASE_SETTINGS) == 155
    assert sorted(DEVIATING_CASES) == [
        "layers/roi_pool_float32_bins_backward",
        "layers/roi_pool_malformed_backward",
        "layers/smooth_l1_no_loss_weight",
        "rpn/anchor_target_gt_outside_all_anchors",
        "solvers/sgd_diff_holds_update",
    ]


@pytest.mark.with_fallback
@for_case_types("net", "detect")
def test_net_matches_recorded_blobs_and_gradients(case, device):
    net = case.run_net()
    expected_data = case.get_arrays("data")
    actual_data = {name: net.blobs[name].data for name in expected_data}
    if sort_key := case.settings.get("sort_rows_by"):
        expected_data = sort_rows(expected_data, sort_key)
        actual_data = sort_rows(actual_data, sort_key)
    for name, expected in expected_data.items():
        case.assert_close(actual_data[name], expected, name)
    for name, expected in case.get_arrays("diff").items():
        case.assert_close(net.blobs[name].diff, expected, f"diff {name}")
    case.assert_params_match(net)
    case.assert_params_match(net, prefix="param_diff", attribute="diff")


@for_case_types("solver")
def test_solver_matches_recorded_losses_and_weights(case, device):
    solver, losses = case.run_solver(case["steps"])
    for name, expected in case.get_arrays("loss").items():
        case.assert_close(losses[name], expected, name)
    assert solver.iter == case.get_arrays("solver")["iter"]
    case.assert_params_match(solver.net)


@for_case_types("detect")
def test_detector_matches_recorded_pipeline(case, device):
    expected = case.get_arrays("detect")
    proposals = expected.get("proposals")
    image = read_image(case["image"])
    options = PreprocessOptions.for_testing(caffe.cfg, caffe.cfg.TEST.SCALES[0])
    scaling = compute_scaling(image.shape[:2], options)
    case.assert_close(scaling.scale, expected["im_scale"], "scale")

    detector = caffe.Detector("net.prototxt", case["weights"])
    scores, boxes = detector.score_rois(image, proposals)
    case.assert_close(scores, expected["scores"], "scores")
    case.assert_close(boxes, expected["boxes"], "boxes")
    case.assert_close(detector.net.blobs["data"].data, case.get_arrays("in")["data"], "data")

    for key, max_detections in (("detections", case["max_per_image"]), ("detections_uncapped", 0)):
        detections = detector.detect(case["image"], case["score_thresh"], max_detections, proposals)
        detections.sort(key=lambda detection: detection.class_id)
        rows = expected[key]
        assert [detection.class_id for detection in detections] == rows[:, 0].tolist()
        case.assert_close([detection.box for detection in detections], rows[:, 1:5], key)
        case.assert_close([detection.score for detection in detections], rows[:, 5], key)


@for_case_types("snapshot")
def test_snapshot_folds_regressor_without_changing_solver_weights(case, tmp_path):
    train = caffe.cfg.TRAIN
    solver = caffe.get_solver("solver.prototxt")
    solver.net.copy_from(case["weights"])
    solver.net.info = ModelInfo(
        box_form="normalized",
        box_means=train.BBOX_NORMALIZE_MEANS,
        box_stds=train.BBOX_NORMALIZE_STDS,
    )
    path = write_snapshot(solver, tmp_path)
    assert path.name == case["snapshot"]
    case.assert_params_match(caffe.Net("net.prototxt", path, caffe.TEST))
    for layer in read_weights(case["weights"]).layers:
        for index, array in enumerate(layer.blobs):
            np.testing.assert_array_equal(solver.net.params[layer.name][index].data, array)


@for_case_types("voc_eval")
def test_voc_evaluation_matches_recorded_curves(case):
    image_ids = Path("ImageSets/Main/test.txt").read_text().split()
    examples = []
    for image_id in image_ids:
        [annotation] = read_annotation_file(Path(f"Annotations/{image_id}.xml"))
        examples.append(Example(image_id, Path(), annotation.objects, (0, 0)))
    dataset = Dataset("golden", "test", examples, [])
    detections = read_voc_results(image_ids, case["classes"])
    curves = evaluate_detections(dataset, detections, case["classes"]).curves
    for class_name in case["classes"]:
        curve = curves[class_name]
        results = {
            "recall": curve.recall,
            "precision": curve.precision,
            "ap_11point": curve.compute_ap(eleven_point=True),
            "ap_area": curve.compute_ap(eleven_point=False),
        }
        for key, actual in results.items():
            expected = case.get_arrays(key)[class_name]
            np.testing.assert_allclose(
                actual, expected, rtol=0, atol=case["atol"], err_msg=f"{key} {class_name}"
            )


# In the remaining cases, caffe_lite deviates from the original as the case's `instead` describes.


@for_cases("layers/roi_pool_float32_bins_backward", "layers/roi_pool_malformed_backward")
def test_roi_pooling_backward_is_true_gradient(case, device):
    net = case.run_net()
    [(top_name, dy)] = case.get_arrays("top_diff").items()
    features = net.blobs[net.inputs[0]]
    y = net.blobs[top_name].data
    case.assert_close(y, case.get_arrays("data")[top_name], top_name)
    assert len(np.unique(features.data)) == features.count
    # Each output is a copy of one input, so its gradient belongs to the input of that value.
    expected = np.array([dy[y == value].sum() for value in features.data.ravel()])
    case.assert_close(features.diff, expected.reshape(features.shape), "diff")


@for_cases("layers/smooth_l1_no_loss_weight")
def test_smooth_l1_has_loss_weight_one_by_default(case, device):
    net = case.run_net()
    case.assert_close(net.blobs["loss"].data, case.get_arrays("data")["loss"], "loss")
    errors = net.blobs["pred"].data - net.blobs["target"].data
    case.assert_close(net.params["fc"][1].diff, np.clip(errors, -1, 1).mean(axis=0), "bias diff")


@for_cases("rpn/anchor_target_gt_outside_all_anchors")
def test_box_that_overlaps_no_anchor_makes_no_anchor_positive(case, device):
    net = case.run_net()
    recorded = case.get_arrays("data")
    labels = net.blobs["rpn_labels"].data
    assert (labels[recorded["rpn_labels"] == -1] == -1).all()
    assert (labels == 0).sum() > (labels == 1).sum()
    case.assert_close(net.blobs["rpn_bbox_targets"].data, recorded["rpn_bbox_targets"], "targets")
    has_positive_anchor = [
        bool((net.forward(gt_boxes=box[None])["rpn_labels"] == 1).any())
        for box in case.get_arrays("in")["gt_boxes"]
    ]
    assert has_positive_anchor.count(False) == 1


@for_cases("solvers/sgd_diff_holds_update")
def test_param_diff_holds_gradient_after_step(case, device):
    solver, _ = case.run_solver(case["steps"])
    case.assert_params_match(solver.net)
    previous_solver, _ = case.run_solver(case["steps"] - 1)
    reference_net = previous_solver.net
    reference_net.clear_param_diffs()
    reference_net.forward()
    reference_net.backward()
    for name, blobs in reference_net.params.items():
        for actual, expected in zip(solver.net.params[name], blobs):
            case.assert_close(actual.diff, expected.diff, name)
