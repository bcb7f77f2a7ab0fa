"""Training a net with an RPN on several images per pass: the layers, gradients and commands."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.workflows.alternating import AlternatingTrainer
from caffe_lite.solver.solver import Solver
from caffe_lite.structures.boxes import compute_ious

from support import fake_driver, forks
from support.detectors import create_tiny_trainer, format_voc_object, write_voc
from support.nets import (
    assert_close,
    format_inputs,
    format_python_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import (
    create_trainer,
    find_solver_file,
    parse_mean_ap,
    replace_in_file,
    write_recipe,
)

ANCHOR_TARGET_NET = format_inputs(
    scores=(2, 18, 9, 8), gt_boxes=(1, 6), im_info=(2, 3)
) + format_python_layer(
    "rpn.anchor_target_layer.AnchorTargetLayer",
    "scores gt_boxes im_info",
    "labels targets inside outside",
    "{feat_stride: 16, scales: [1, 2, 3], allowed_border: 999}",
)
ROI_TARGET_NET = format_inputs(proposals=(1, 5), gt_boxes=(1, 6)) + format_python_layer(
    "rpn.proposal_target_layer.ProposalTargetLayer",
    "proposals gt_boxes",
    "rois labels targets inside outside",
    "num_classes: 3",
)
GT_BOXES = np.float32([[60, 50, 105, 80, 2, 1], [20, 20, 55, 55, 1, 0], [5, 90, 60, 130, 2, 0]])
IM_INFO = np.float32([[144, 70, 1], [90, 128, 1]])
SMALL_SIZES = "TRAIN.SCALES", 64, "TRAIN.RPN_POST_NMS_TOP_N", 30, "TRAIN.RPN_BATCHSIZE", 16
SCORING_LAYERS = ("rpn_cls_score", "rpn_score", "proposal_cls_score", "rfcn_cls")


@pytest.fixture(scope="module")
def equal_size_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("equal_size")
    write_shapes_dataset(directory, train_count=4, test_count=0, sizes=[(160, 200)] * 4)
    return directory


@pytest.fixture
def equal_size_dataset(equal_size_directory):
    return open_directory_split(equal_size_directory, "trainval")


def make_train_cfg(**settings):
    cfg = caffe.Config()
    cfg.update({f"TRAIN.{key}": value for key, value in settings.items()})
    return cfg


def write_frozen_model(directory, name):
    """Write a recipe or a fork's net with a learning rate of 0, and return `directory`."""
    net_path = directory / "train.prototxt"
    if name in ("r_fcn", "r_fcn_without_ohem"):
        forks.write_model(directory, forks.make_rfcn_nets())
        replace_in_file(net_path, "roi_per_img: 32", "roi_per_img: 8")
    elif name == "pvanet":
        forks.write_model(directory, forks.make_pvanet_nets())
    else:
        write_recipe(directory, name, pooled_size=2)
    if name == "r_fcn_without_ohem":
        replace_in_file(net_path, 'cls_score" bottom: "hard', 'cls_score" bottom: "labels')
        replace_in_file(net_path, 'bottom: "hard_weights"', 'bottom: "inside"')
    if name == "alt_opt":
        next(directory.glob("stage1_rpn_solver*")).rename(directory / "solver.prototxt")
    replace_in_file(find_solver_file(directory), "0.001", "0")
    return directory


def compute_mean_gradients(
    model, dataset, *, batch_size, iterations, samples_all_rois, device=None
):
    """Return the last iteration's mean gradients. Each iteration has two images."""
    iter_size = 2 // batch_size
    solver_path = find_solver_file(model)
    solver_text = solver_path.read_text().split("\niter_size")[0]
    solver_path.write_text(f"{solver_text}\niter_size: {iter_size}")
    overrides = (
        *SMALL_SIZES,
        *("TRAIN.IMS_PER_BATCH", batch_size, "TRAIN.ASPECT_GROUPING", False),
        *("TRAIN.BATCH_SIZE", -1 if samples_all_rois else 12 * batch_size),
    )
    solver = create_trainer(model, dataset, *overrides, init="msra", device=device).solver
    for name, blobs in solver.net.params.items():
        if name in SCORING_LAYERS:  # Distinct scores keep rounding from changing the selection.
            randomize_blobs(blobs, scale=0.3)
        else:  # With zero biases, the padding would lie exactly on each ReLU's discontinuity.
            randomize_blobs(blobs[1:], scale=0.01)
    solver.step(iterations)
    return [blob.diff / iter_size for blob in get_param_blobs(solver.net)]


@pytest.mark.parametrize(
    "name",
    [
        "end2end",
        "logistic",
        "exact",
        "alt_opt",
        "matlab_rpn",
        "r_fcn",
        "r_fcn_without_ohem",
        "pvanet",
    ],
)
def test_batch_gradient_is_mean_of_image_gradients(equal_size_dataset, tmp_path, name):
    model = write_frozen_model(tmp_path, name)
    options = {"iterations": 2, "samples_all_rois": name == "r_fcn"}
    expected_gradients = compute_mean_gradients(model, equal_size_dataset, batch_size=1, **options)
    assert all(gradient.any() for gradient in expected_gradients[:4])
    if name == "r_fcn_without_ohem":  # The fixed normalizer follows TRAIN.BATCH_SIZE.
        replace_in_file(model / "train.prototxt", "normalizer: 32", "normalizer: 64")
    actual_gradients = compute_mean_gradients(model, equal_size_dataset, batch_size=2, **options)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("name", ["exact", "r_fcn"])
def test_captured_batch_of_unequal_images_matches_cpu(cuda, tmp_path, name):
    sizes = [(160, 200), (160, 160)]
    write_shapes_dataset(tmp_path / "data", train_count=2, test_count=0, sizes=sizes)
    dataset = open_directory_split(tmp_path / "data", "trainval")
    model = write_frozen_model(tmp_path / name, name)
    options = {"batch_size": 2, "iterations": 3, "samples_all_rois": name == "r_fcn"}
    expected_gradients = compute_mean_gradients(model, dataset, **options)
    actual_gradients = compute_mean_gradients(model, dataset, **options, device=cuda)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(actual, expected, 1e-3)


def test_iteration_after_warmup_only_uploads_and_replays(open_emulated_gpu, tmp_path):
    images = {
        str(count): format_voc_object("cat", (5, 5, 40 + count, 50)) * count for count in (1, 2, 3)
    }
    overrides = *SMALL_SIZES, "TRAIN.IMS_PER_BATCH", 2, "TRAIN.BATCH_SIZE", 8, "TRAIN.SCALES", 32
    data_directory = write_voc(tmp_path / "data", images)
    device = open_emulated_gpu("fp32")
    solver = create_tiny_trainer(data_directory, tmp_path, *overrides, device=device).solver
    solver.step(4)
    with fake_driver.count_calls() as calls:
        solver.run_iteration()
    assert calls.keys() - {"wait"} == {"upload", "graph", "fill", "preprocess_image", "copy"}


def test_anchor_targets_of_batch_equal_padded_targets_of_each_image(device):
    cfg = make_train_cfg(RPN_BATCHSIZE=9999, RPN_POSITIVE_OVERLAP=0.4)
    net = make_net(ANCHOR_TARGET_NET, cfg=cfg)
    outputs = net.forward(gt_boxes=GT_BOXES, im_info=IM_INFO)
    batch_outputs = {name: values.reshape(2, -1, 9, 8).copy() for name, values in outputs.items()}
    for image_index, (height, width) in enumerate([(9, 5), (6, 8)]):
        image_outputs = net.forward(
            scores=np.zeros((1, 18, height, width)),
            gt_boxes=GT_BOXES[GT_BOXES[:, 5] == image_index, :5],
            im_info=IM_INFO[image_index, None],
        )
        assert (image_outputs["labels"] == 1).any()
        padding = (0, 0), (0, 9 - height), (0, 8 - width)
        for name, values in image_outputs.items():
            fill_value = -1 if name == "labels" else 0
            expected = np.pad(
                values.reshape(-1, height, width), padding, constant_values=fill_value
            )
            np.testing.assert_array_equal(batch_outputs[name][image_index], expected)


def test_roi_targets_give_each_image_equal_share_matched_to_its_objects(device):
    rng = np.random.default_rng(0)
    boxes = GT_BOXES[rng.integers(3, size=200), :4] + rng.normal(0, 5, (200, 4))
    proposals = np.column_stack([rng.integers(3, size=200), boxes])  # Image 2 has no object.
    cfg = make_train_cfg(IMS_PER_BATCH=3, BATCH_SIZE=50, BG_THRESH_LO=0)
    outputs = make_net(ROI_TARGET_NET, cfg=cfg).forward(proposals=proposals, gt_boxes=GT_BOXES)
    rois = outputs["rois"]
    labels = outputs["labels"]

    image_indices = rois[:, 0].astype(int)
    assert image_indices.tolist() == [0] * 16 + [1] * 16 + [2] * 16
    ious = compute_ious(rois[:, 1:], GT_BOXES[:, :4]) * (image_indices[:, None] == GT_BOXES[:, 5])
    np.testing.assert_array_equal(labels, GT_BOXES[ious.argmax(1), 4] * (ious.max(1) >= 0.5))
    assert np.bincount(image_indices, labels > 0).tolist() == [4, 4, 0]
    candidates = np.vstack([proposals, GT_BOXES[:, [5, 0, 1, 2, 3]]]).astype(np.float32)
    assert set(map(tuple, rois)) <= set(map(tuple, candidates))


@pytest.mark.parametrize(
    ("net_text", "inputs", "message"),
    [
        (ANCHOR_TARGET_NET, {"gt_boxes": GT_BOXES[:, :5]}, "2 images, but gt_boxes has no sixth"),
        (ANCHOR_TARGET_NET, {"scores": np.zeros((3, 18, 9, 8))}, "but TRAIN.IMS_PER_BATCH is 2"),
        (
            ANCHOR_TARGET_NET,
            {"gt_boxes": GT_BOXES + np.eye(6)[5]},
            "ground-truth box has image index 2, but",
        ),
        (
            ROI_TARGET_NET,
            {"gt_boxes": GT_BOXES[:, :5], "proposals": [[1, 0, 0, 9, 9]]},
            "proposal has image index 1",
        ),
    ],
    ids=["no-index-column", "too-many-maps", "gt-box-index", "proposal-index"],
)
def test_target_layers_reject_inconsistent_image_indices(device, net_text, inputs, message):
    with pytest.raises(caffe.CaffeError, match=message):
        make_net(net_text).forward(**inputs)


def test_net_with_rpn_defaults_to_one_image(equal_size_directory, tmp_path):
    assert caffe.Net(TINY_MODEL_DIRECTORY / "train.prototxt", caffe.TRAIN).blobs["data"].num == 1
    solver = create_tiny_trainer(equal_size_directory, tmp_path).solver
    solver.step(1)
    assert solver.net.blobs["data"].num == 1
    assert solver.net.blobs["gt_boxes"].shape[1] == 5


def test_resumed_batched_run_equals_uninterrupted_run(equal_size_directory, tmp_path):
    def make_trainer(output_name, **options):
        overrides = *SMALL_SIZES, "TRAIN.IMS_PER_BATCH", 3
        output = tmp_path / output_name
        return create_tiny_trainer(equal_size_directory, output, *overrides, **options)

    uninterrupted = make_trainer("uninterrupted")
    uninterrupted.train(4)
    checkpoint = Checkpoint.read(make_trainer("resumed").train(2)[-1])
    assert checkpoint.get_settings().TRAIN.IMS_PER_BATCH == 3
    resumed = make_trainer("resumed", resume=checkpoint)
    resumed.train(4)
    expected_blobs = get_param_blobs(uninterrupted.solver.net)
    for actual, expected in zip(get_param_blobs(resumed.solver.net), expected_blobs, strict=True):
        np.testing.assert_array_equal(actual.data, expected.data)


def test_train_learns_shapes_in_batches(run_command, shapes_directory, tmp_path):
    model = write_recipe(tmp_path, "end2end", pooled_size=4)
    status, stdout, _ = run_command(
        *("train", "--solver", model / "solver.prototxt", "--imdb", f"{shapes_directory}:trainval"),
        *("--output", ".", "--iters", 160),
        *("--set", "TRAIN.IMS_PER_BATCH", 2, "TRAIN.SCALES", 96, "TRAIN.RPN_MIN_SIZE", 8),
    )
    assert status == 0
    assert "32 RoIs each" in stdout
    result = run_command(
        *("test", "--def", model / "test.prototxt", "--net", "faster_rcnn_iter_160.caffemodel"),
        *("--imdb", f"{shapes_directory}:test"),
    )
    assert parse_mean_ap(result) > 0.3


@pytest.mark.parametrize(("settings", "rpn_batch_size"), [({}, 1), ({"RPN_IMS_PER_BATCH": 3}, 3)])
def test_alternating_training_has_separate_batch_size_for_rpn_stages(
    equal_size_dataset, tmp_path, monkeypatch, settings, rpn_batch_size
):
    batch_sizes = []
    run_iteration = Solver.run_iteration

    def record_batch_size(solver):
        run_iteration(solver)
        batch_sizes.append(solver.net.blobs["data"].num)

    monkeypatch.setattr(Solver, "run_iteration", record_batch_size)
    cfg = make_train_cfg(
        IMS_PER_BATCH=4, SCALES=[64], BATCH_SIZE=8, RPN_POST_NMS_TOP_N=20, **settings
    )
    AlternatingTrainer(
        write_recipe(tmp_path, "alt_opt"), equal_size_dataset, cfg, [1] * 4
    ).check_stages()
    assert batch_sizes == [rpn_batch_size, 4, rpn_batch_size, 4]


def test_time_and_inspect_accept_batches(run_command):
    arguments = (
        *(TINY_MODEL_DIRECTORY / "train.prototxt", "--cfg", TINY_MODEL_DIRECTORY / "cfg.yml"),
        *("--set", "TRAIN.IMS_PER_BATCH", 2),
    )
    assert run_command("time", *arguments, "--iterations", 1, "--cpu")[0] == 0
    status, stdout, _ = run_command("inspect", *arguments)
    assert status == 0
    assert "2x3x160x320" in stdout.replace(" ", "")
