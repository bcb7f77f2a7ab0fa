"""Detection and proposal in batches, which must give the results of single images, in order."""

import itertools
import json
import logging
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.inference import preprocess
from caffe_lite.detection.training.weights.weight_init import fill_zero_layers
from caffe_lite.errors import LayerError
from caffe_lite.imaging.codecs import read_image

from support import fake_driver, forks
from support.detectors import copy_tiny_model
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    make_net,
    randomize_blobs,
)
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import write_recipe

TINY_TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"
IMAGE_SIZES = [(64, 80), (80, 64), (64, 80), (96, 120), (64, 96), (80, 64), (32, 40)]
"""At a short side of 64, the images at indices 0, 2, 3 and 6 have the same input size."""
THRESHOLD = 0.001
HALVING_LAYERS_SOURCE = """
    import caffe

    class Undeclared(caffe.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data / 2

    class Declared(Undeclared):
        takes_batches = True
"""


@pytest.fixture(scope="module")
def images(shapes_directory):
    paths = sorted((shapes_directory / "JPEGImages").iterdir())
    crops = (read_image(path)[:90, :90] for path in paths)
    return [cv2.resize(crop, size[::-1]) for size, crop in zip(IMAGE_SIZES, crops)]


@pytest.fixture
def detector(trained_weights):
    return caffe.Detector(TINY_TEST_NET, trained_weights, make_config())


def make_config(**test_settings):
    """Return settings for small images and few RoIs, and anchors for the MATLAB release's RPN."""
    cfg = caffe.Config(ANCHOR_SCALES=(2, 3, 4), ANCHOR_RATIOS=(1,))
    cfg.update({"TEST.SCALES": [64], "TEST.RPN_POST_NMS_TOP_N": 12, "TEST.RPN_MIN_SIZE": 4})
    cfg.update({f"TEST.{key}": value for key, value in test_settings.items()})
    return cfg


def make_random_weights(prototxt):
    """Return weights whose scores lie far apart, so that rounding cannot reorder them."""
    net = caffe.Net(prototxt, caffe.TEST, cfg=make_config(), seed=0)
    fill_zero_layers(net, "msra")
    for name, (weights, *_) in net.params.items():
        if "score" in name or "cls" in name:
            randomize_blobs([weights], scale=weights.data[0].size ** -0.5)
    return net.get_weights()


def make_flattened_rfcn_nets():
    """Return R-FCN with py-R-FCN's final Reshape, whose first dim of -1 stands for the RoIs."""
    training_net, test_net = forks.make_rfcn_nets()
    test_net = test_net.replace('"bbox_pred"', '"votes"')
    settings = "reshape_param { shape { dim: [-1, 8] } }"
    return training_net, test_net + format_layer("Reshape", "votes", "bbox_pred", settings)


def record_batch_sizes(predictor, monkeypatch):
    """Return a list that receives the number of input images of each later forward pass."""
    batch_sizes = []
    run_forward = predictor.net.run_forward

    def record_and_run():
        batch_sizes.append(predictor.net.blobs["data"].num)
        run_forward()

    monkeypatch.setattr(predictor.net, "run_forward", record_and_run)
    return batch_sizes


def assert_same_detections(actual_by_image, expected_by_image):
    assert any(expected_by_image)
    for actual, expected in zip(actual_by_image, expected_by_image, strict=True):
        assert [(d.label, d.class_id, d.roi) for d in actual] == [
            (d.label, d.class_id, d.roi) for d in expected
        ]
        assert_close([d.score for d in actual], [d.score for d in expected])
        assert_close([d.box for d in actual], [d.box for d in expected])
        for actual_detection, expected_detection in zip(actual, expected):
            assert actual_detection.features.keys() == expected_detection.features.keys()
            for name, row in expected_detection.features.items():
                assert_close(actual_detection.features[name], row)


@pytest.mark.parametrize("settings", [{}, {"SOFT_NMS": 1}, {"RPN_MIN_SIZE": 45}], ids=str)
def test_detect_many_matches_detect(device, trained_weights, images, settings, monkeypatch):
    cfg = make_config(**settings)
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, cfg, features=["fc7"])
    images = images[:3] if settings else images
    expected = [detector.detect(image, THRESHOLD, max_detections=9) for image in images]
    batch_sizes = record_batch_sizes(detector, monkeypatch)
    actual = detector.detect_many(images, THRESHOLD, max_detections=9, batch_size=3)
    assert_same_detections(actual, expected)
    assert batch_sizes == ([2, 1] if settings else [3, 2, 1, 1])


@pytest.mark.parametrize("make_nets", [make_flattened_rfcn_nets, forks.make_pvanet_nets])
def test_detect_many_batches_nets_of_forks(device, tmp_path, images, make_nets, monkeypatch):
    prototxt = forks.write_model(tmp_path, make_nets()) / "test.prototxt"
    detector = caffe.Detector(prototxt, make_random_weights(prototxt), make_config())
    expected = list(map(detector.detect, images[:4]))
    batch_sizes = record_batch_sizes(detector, monkeypatch)
    assert_same_detections(detector.detect_many(images[:4], batch_size=8), expected)
    assert batch_sizes == [3, 1]


def test_detect_many_batches_proposals_and_pyramids(device, tmp_path, images, monkeypatch):
    prototxt = forks.write_model(tmp_path, forks.make_ohem_nets()) / "test.prototxt"
    cfg = make_config(SCALES=[32, 64])
    detector = caffe.Detector(prototxt, make_random_weights(prototxt), cfg, features=["pool"])
    images = [images[0], images[2], images[3]]
    rng = np.random.default_rng(0)
    proposals = [rng.uniform(0, 60, (count, 2, 2)).cumsum(1).reshape(-1, 4) for count in (9, 0, 4)]
    proposals[2] = np.vstack([proposals[2][:1], proposals[2], [0, 0, 119, 95]])  # With a duplicate.
    expected = [detector.detect(image, proposals=boxes) for image, boxes in zip(images, proposals)]
    batch_sizes = record_batch_sizes(detector, monkeypatch)
    assert_same_detections(
        detector.detect_many(images, proposals=proposals, batch_size=3), expected
    )
    assert batch_sizes == [6]


def test_stream_reports_invalid_proposals(tmp_path, images):
    prototxt = forks.write_model(tmp_path, forks.make_ohem_nets()) / "test.prototxt"
    detector = caffe.Detector(prototxt, make_random_weights(prototxt), make_config())
    boxes = [[0, 0, 40, 40]]
    valid, ragged = detector.stream(images[:2], proposals=[boxes, [[0, 0, 9, 9], [1]]])
    assert valid.detections
    assert "proposals must be rows" in str(ragged.error)
    with pytest.raises(caffe.CaffeError, match="one array of proposals for each image"):
        detector.detect_many(images[:2], proposals=[boxes])
    with pytest.raises(caffe.CaffeError, match="has no RPN, so it needs proposals"):
        detector.stream(images)


def test_matlab_rpn_and_fast_rcnn_take_batches(device, tmp_path, images, monkeypatch):
    rpn = write_recipe(tmp_path / "rpn", "matlab_rpn") / "test.prototxt"
    head = write_recipe(tmp_path / "head", "matlab_fast_rcnn") / "test.prototxt"
    proposer = caffe.Proposer(rpn, make_random_weights(rpn), make_config())
    detector = caffe.Detector(head, make_random_weights(head), make_config(), proposer=proposer)
    images = images[:4]
    expected_proposals = list(map(proposer.propose, images))
    expected_detections = list(map(detector.detect, images))
    batch_sizes = record_batch_sizes(proposer, monkeypatch)
    for actual, expected in zip(proposer.propose_many(images, 4), expected_proposals, strict=True):
        assert_close(np.column_stack(actual), np.column_stack(expected))
    assert_same_detections(detector.detect_many(images, batch_size=4), expected_detections)
    assert batch_sizes == [3, 1, 3, 1]


def test_proposal_layer_ignores_padding_of_batch(device):
    text = format_inputs(prob=(2, 18, 9, 8), deltas=(2, 36, 9, 8), im_info=(2, 3))
    text += format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "prob deltas im_info", "rois scores", "feat_stride: 16"
    )
    net = make_net(text, caffe.TEST)
    rng = np.random.default_rng(0)
    prob = rng.random((2, 18, 9, 8), np.float32)
    deltas = rng.normal(0, 0.2, (2, 36, 9, 8))
    im_info = np.float32([[144, 70, 1], [90, 128, 1]])
    outputs = net.forward(prob=prob, deltas=deltas, im_info=im_info)
    rois = outputs["rois"].copy()
    scores = outputs["scores"].copy()
    assert (np.diff(rois[:, 0]) >= 0).all()
    for index, cells in enumerate([np.s_[:1, :, :, :5], np.s_[1:, :, :6]]):
        expected = net.forward(prob=prob[cells], deltas=deltas[cells], im_info=im_info[index, None])
        mask = rois[:, 0] == index
        np.testing.assert_array_equal(rois[mask, 1:], expected["rois"][:, 1:])
        np.testing.assert_array_equal(scores[mask], expected["scores"])
    with pytest.raises(caffe.CaffeError, match="im_info must have a row for each of the 2 images"):
        net.forward(prob=prob, deltas=deltas, im_info=im_info[:1])


def test_warm_gpu_batch_only_uploads_replays_and_downloads(
    open_emulated_gpu, trained_weights, images
):
    device = open_emulated_gpu("fp32")
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, make_config(), device=device)
    batch = [images[0], images[2]]
    warmup_results = [detector.detect_many(batch[::-1], THRESHOLD, batch_size=2) for _ in range(4)]
    with fake_driver.count_calls() as calls:
        detections = detector.detect_many(batch, THRESHOLD, batch_size=2)
    assert_same_detections(detections, warmup_results[0][::-1])
    assert calls.pop("wait", 0) <= 1
    assert calls == {"upload": 3, "preprocess_image": 2, "graph": 2, "read": 2}


def test_stream_holds_few_images_of_endless_input(detector, images, monkeypatch):
    live_images = weakref.WeakValueDictionary()
    convert_array = preprocess.convert_array_to_bgr

    def record_and_convert(image, pixel_range):
        live_images[id(image)] = image
        return convert_array(image, pixel_range)

    monkeypatch.setattr(preprocess, "convert_array_to_bgr", record_and_convert)
    # No later image has the size of the first one.
    endless_images = itertools.chain(images[4:5], itertools.cycle(images[:4]))
    results = itertools.islice(detector.stream(endless_images, batch_size=2), 60)
    assert 2 <= max(len(live_images) for _ in results) <= 20


def test_stream_finishes_frames_from_reused_buffer_before_raising(detector, images):
    frames = [images[0], images[2]]

    def read_camera():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[...] = frame
            yield buffer
        raise OSError("unplugged")

    detections = []
    with pytest.raises(OSError, match="unplugged"):
        for result in detector.stream(read_camera(), THRESHOLD, batch_size=4):
            detections.append(result.detections)
    assert_same_detections(detections, [detector.detect(frame, THRESHOLD) for frame in frames])


@pytest.fixture
def photo_directory(shapes_directory, tmp_path):
    """A directory with the images a, c and d, and a corrupt file b."""
    directory = tmp_path / "photos"
    directory.mkdir()
    for name in "acd":
        shutil.copy(shapes_directory / "JPEGImages" / "000000.jpg", directory / f"{name}.jpg")
    (directory / "b.jpg").write_bytes(b"not an image")
    return directory


def test_stream_continues_after_corrupt_file(detector, photo_directory):
    results = list(detector.stream(photo_directory, batch_size=4))
    assert [result.source.stem for result in results] == list("abcd")
    assert [bool(result.error) for result in results] == [False, True, False, False]
    with pytest.raises(caffe.CaffeError, match=r"b\.jpg: cannot be decoded"):
        _ = results[1].detections


def test_detect_command_continues_after_corrupt_file(
    run_command, trained_weights, photo_directory, tmp_path
):
    options = "--def", TINY_TEST_NET, "--net", trained_weights, "--batch-size", 4, "--output", "out"
    status, _, stderr = run_command("detect", photo_directory, *options)
    records = json.loads((tmp_path / "out/detections.json").read_text())
    assert status == 1
    assert "b.jpg: cannot be decoded" in stderr
    assert [record["image"][-5] for record in records if record["detections"]] == list("acd")


def test_stream_continues_after_oversized_file_and_object_array(detector, images, monkeypatch):
    def exhaust_memory(path, pixel_range):
        raise MemoryError(f"Decoding {path}")

    monkeypatch.setattr(preprocess, "read_image", exhaust_memory)
    inputs = [images[0], "huge.png", images[0].astype(object), images[2]]
    first, oversized, object_array, last = detector.stream(inputs, THRESHOLD, batch_size=4)
    assert first.detections
    assert last.detections
    assert "out of memory. Decoding huge.png" in str(oversized.error)
    assert "must hold real numbers" in str(object_array.error)


def test_stream_retries_failed_batch_per_image_and_halves_batch_size(detector, images, monkeypatch):
    expected = [detector.detect(image, THRESHOLD) for image in images]
    layer = detector.net.layers[-1]
    forward = layer.forward

    def forward_single_image(bottom, top):
        if detector.net.blobs["data"].num > 1:
            raise LayerError(detector.net.context.ops.describe_out_of_memory())
        forward(bottom, top)

    monkeypatch.setattr(layer, "forward", forward_single_image)
    batch_sizes = record_batch_sizes(detector, monkeypatch)
    assert_same_detections(detector.detect_many(images, THRESHOLD, batch_size=4), expected)
    assert batch_sizes == [4, 1, 1, 1, 1, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("inserted_layer", "warning"),
    [
        (format_python_layer("halving.Declared", "fc6", "inserted", ""), ""),
        (
            format_python_layer("halving.Undeclared", "fc6", "inserted", ""),
            "does not set takes_batches",
        ),
        (format_layer("Softmax", "fc6", "inserted", "softmax_param { axis: 0 }"), "would mix"),
    ],
    ids=["declared", "undeclared", "mixing"],
)
def test_detect_many_runs_single_images_if_a_layer_may_mix_rows(
    device,
    write_file,
    tmp_path,
    trained_weights,
    images,
    inserted_layer,
    warning,
    monkeypatch,
    caplog,
):
    write_file("halving.py", HALVING_LAYERS_SOURCE)
    fc7_prefix = 'layer {\n  name: "fc7"\n  type: "InnerProduct"\n  bottom: '
    replacement = fc7_prefix + '"fc6"', inserted_layer + fc7_prefix + '"inserted"'
    prototxt = copy_tiny_model(tmp_path, test=[replacement]) / "test.prototxt"
    detector = caffe.Detector(prototxt, trained_weights, make_config())
    images = [images[0], images[2]]
    expected = [detector.detect(image, THRESHOLD) for image in images]
    batch_sizes = record_batch_sizes(detector, monkeypatch)
    with caplog.at_level(logging.WARNING, "caffe_lite"):
        assert_same_detections(detector.detect_many(images, THRESHOLD, batch_size=2), expected)
    assert batch_sizes == ([1, 1] if warning else [2])
    assert warning in caplog.text
    assert ("layer 'inserted'" in caplog.text) == bool(warning)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": np.zeros((9, 9, 3))}, "give a list"),
        ({"images": 3}, "not int"),
        ({"images": "missing"}, "no such file or directory"),
        ({"images": [], "batch_size": 0}, "integer above 0"),
        ({"images": [], "proposals": []}, "takes no proposals"),
    ],
)
def test_stream_rejects_invalid_arguments_before_iteration(detector, arguments, message):
    with pytest.raises(caffe.CaffeError, match=message):
        detector.stream(**arguments)


def test_threads_share_detector_while_stream_is_paused(device, trained_weights, images):
    detector = caffe.Detector(TINY_TEST_NET, trained_weights, make_config(), features=["fc7"])
    images = images[:3]
    expected = [detector.detect(image, THRESHOLD) for image in images]
    paused_stream = detector.stream(images, THRESHOLD, batch_size=2)
    first_result = next(paused_stream)  # The stream must not hold the net's lock after this.

    def detect_images(batch_size):
        if batch_size == 1:
            return [detector.detect(image, THRESHOLD) for image in images]
        return detector.detect_many(images, THRESHOLD, batch_size=batch_size)

    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(detect_images, [1, 2, 3] * (3 if device.on_host else 1)):
            assert_same_detections(actual, expected)
    results = [first_result, *paused_stream]
    assert_same_detections([result.detections for result in results], expected)
