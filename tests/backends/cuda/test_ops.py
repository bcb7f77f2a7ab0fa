"""The CUDA operations stay in bounds and compute what the CPU's do."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cuda.launcher import parse_signatures, read_kernel_source
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.backends.ops.roi import MaxAlignParams
from caffe_lite.backends.selftest import cases
from caffe_lite.backends.selftest.runner import KernelCheck, ProblemSize
from caffe_lite.structures.boxes import compute_ious

from support import fake_driver
from support.emulation import get_sanitizer_environment
from support.nets import assert_close
from support.paths import REPOSITORY_ROOT

SIZES = {
    "zero": ProblemSize(batch_size=0, height=1, width=1, channel_count=8, roi_count=0, box_count=0),
    "one": ProblemSize(batch_size=1, height=1, width=1, channel_count=1, roi_count=1, box_count=1),
    "odd": cases.ODD_SIZE,
    "small": cases.SMALL_SIZE,
    "full": ProblemSize(
        batch_size=1, height=38, width=63, channel_count=512, roi_count=300, box_count=38 * 63 * 9
    ),
}
# These use only float32 arrays, so bf16 would repeat the same kernels at the slowest size.
FLOAT32_CASES = (
    cases.prepare_images,
    cases.prepare_losses,
    cases.prepare_proposals,
    cases.prepare_sampling,
)


def assert_case_matches_cpu(case, ops, size_name, monkeypatch):
    monkeypatch.setattr(ops, "forward_block_size", 1 << 23)
    monkeypatch.setattr(ops, "backward_block_size", 1 << 23)
    size = SIZES[size_name]
    expected = KernelCheck(case, get_cpu_ops(), size, ops.precision).run_eagerly()
    # At full size, each precision runs the emulated threads in one of the two orders.
    orders = [ops.precision == "bf16"]
    if size_name != "full" or case in FLOAT32_CASES:
        orders = [False, True]
    for reverse in orders:
        monkeypatch.setattr(fake_driver.state, "reverse", reverse)
        check = KernelCheck(case, ops, size, ops.precision)
        assert check.describe_mismatch(expected, replay=False) is None


@pytest.mark.parametrize(
    ("case", "precision", "size_name"),
    [
        (case, precision, size_name)
        for case, precision, size_name in itertools.product(
            cases.ALL_CASES, ["fp32", "bf16"], SIZES
        )
        if not (case in FLOAT32_CASES and (precision, size_name) == ("bf16", "full"))
    ],
)
def test_selftest_case_matches_cpu(open_cuda, case, precision, size_name, monkeypatch):
    assert_case_matches_cpu(case, open_cuda(precision), size_name, monkeypatch)


@pytest.mark.fallback_only
@pytest.mark.parametrize("size_name", SIZES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", [cases.prepare_gemm, cases.prepare_convolutions])
def test_fallback_path_matches_cpu(open_cuda, case, precision, size_name, monkeypatch):
    assert_case_matches_cpu(case, open_cuda(precision), size_name, monkeypatch)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
@pytest.mark.usefixtures("open_emulated_gpu")
def test_kernels_pass_address_and_undefined_behavior_sanitizers():
    # At full size, only the box kernels take other paths than at the odd size.
    selection = "emulated and (matches_cpu or box_bounds) and (not full or proposals or sampling)"
    paths = [__file__, REPOSITORY_ROOT / "tests/backends/test_box_bounds.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", *paths, "-k", selection],
        env=get_sanitizer_environment(),
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_selftest_cases_reach_every_operation_and_kernel(open_emulated_gpu, monkeypatch):
    ops = open_emulated_gpu("bf16")
    called_names = set()

    def record_calls(name, method):
        def wrapper(*arguments, **options):
            called_names.add(name)
            return method(*arguments, **options)

        return wrapper

    for name in Ops.__abstractmethods__:
        monkeypatch.setitem(vars(ops), name, record_calls(name, getattr(ops, name)))
    monkeypatch.setattr(ops, "cudnn", None)
    with fake_driver.count_calls() as calls:
        for case, size in itertools.product(cases.ALL_CASES, [cases.SMALL_SIZE, cases.ODD_SIZE]):
            KernelCheck(case, ops, size, "bf16").run_eagerly()
    assert called_names == Ops.__abstractmethods__
    assert parse_signatures(read_kernel_source()).keys() - calls.keys() == {"busy_wait"}


@pytest.mark.parametrize("seed", range(12))
def test_select_top_k_orders_by_score_then_index(device, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([0, 1, 5, 700, 5000]))
    special_values = np.float32([-np.inf, -2, -0.0, 0, 1e-20, 0.5, np.inf, np.nan])
    shape = (3, length)
    scores = rng.choice(special_values, shape) if seed % 2 else rng.standard_normal(shape, "f4")
    capacity, valid_count = rng.integers(0, length + 3, 2).tolist()
    threshold = [np.nan, 0, -1][seed % 3]
    with device.activate():
        count = device.to_device([valid_count], np.int32)
        results = device.select_top_k(device.to_device(scores), capacity, count, threshold)
        indices, counts = map(device.download, results)
    for group, row in enumerate(scores):
        is_excluded = np.isnan(row) | (row <= threshold)
        candidates = np.flatnonzero(~is_excluded[:valid_count])
        ranked = sorted(candidates, key=lambda index: -row[index])[:capacity]
        expected = [group * length + index for index in ranked]
        assert counts[group] == len(expected)
        assert indices[group].tolist() == expected + [-1] * (capacity - len(expected))


def run_nms(ops, boxes, valid_count, iou_threshold, capacity):
    """Return the padded indices of the kept boxes, and their count."""
    with ops.activate():
        counts = ops.to_device([valid_count], np.int32)
        kept_counts = ops.empty((1,), np.int32)
        indices = ops.apply_nms(
            ops.to_device(boxes[None]), counts, iou_threshold, capacity, kept_counts
        )
        return ops.download(indices)[0].tolist(), ops.download(kept_counts)[0]


@pytest.mark.parametrize(
    ("valid_count", "capacity"),
    [(0, 5), (33, 33), (1024, 1024), (1025, 10), (2100, 2100), (2100, 420)],
)
def test_apply_nms_is_greedy_and_stops_at_capacity(device, valid_count, capacity):
    corners = np.random.default_rng(valid_count).integers(0, 60, (2120, 2, 2))
    boxes = corners.cumsum(1).reshape(-1, 4).astype(np.float32)
    iou = compute_ious(boxes, boxes)
    expected = []
    for index in range(valid_count):
        if len(expected) < capacity and not (iou[index, expected] > 0.5).any():
            expected.append(index)
    indices, kept_count = run_nms(device, boxes, valid_count, 0.5, capacity)
    assert kept_count == len(expected)
    assert indices == expected + [-1] * (capacity - len(expected))


def test_apply_nms_keeps_alternate_boxes_of_chain_across_tiles(device):
    """Each box overlaps only its neighbors, so its result depends on every box before it."""
    isolated_count = 990
    box_count = 1090
    x1 = np.cumsum(np.where(np.arange(box_count) <= isolated_count, 100, 4))
    boxes = np.float32([[x, 0, x + 9, 9] for x in x1])
    indices, kept_count = run_nms(device, boxes, box_count, 0.3, box_count)
    assert indices[:kept_count] == [*range(isolated_count), *range(isolated_count, box_count, 2)]


@pytest.mark.parametrize("size", [(1, 1), (1, 90), (37, 2), (45, 61), (333, 500)])
@pytest.mark.parametrize("scale", [0.01, 0.5, 1, 1.0004, 600 / 333])
def test_preprocess_image_resizes_like_opencv(cuda, size, scale):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)[..., :3]
    scale_factors = tuple(max(scale, 1 / length) for length in size)
    image = InputImage(pixels, np.float32([103, 116, 123]), scale_factors, is_flipped=size[1] % 2)
    results = []
    for ops in (get_cpu_ops(), cuda):
        with ops.activate():
            out = ops.empty((1, *image.resized_size, 3))
            ops.preprocess_image(image, out)
            results.append(ops.download(out))
    assert_close(*results, 1e-4)


def test_to_compute_dtype_rounds_bf16_to_nearest_even(open_cuda):
    ops = open_cuda("bf16")
    bits = np.random.default_rng(0).integers(0x0080_0000, 0x7F80_0000, 4096, np.uint32)
    bits[::2] = bits[::2] & 0xFFFF_0000 | 0x8000  # Exact ties.
    values = np.append(-bits.view(np.float32), np.float32([np.nan, np.inf, 3.4e38, 0] * 2))
    with ops.activate(), np.errstate(over="ignore"):
        actual = ops.download(ops.to_compute_dtype(ops.to_device(values))).astype(np.float32)
        expected = values.astype(ops.compute_dtype).astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def run_all_roi_operations(ops, host_x, host_rois):
    """Return the outputs and gradients of every RoI operation, with y also used as dy."""
    results = []

    def record_arrays(*arrays):
        results.extend(ops.download(array).copy() for array in arrays)

    x = ops.to_device(host_x)
    rois = ops.to_device(host_rois)
    y = ops.empty((len(rois), 2, 2, 3))
    dx = ops.empty(x.shape)
    ops.roi_pool_forward(x, rois, 0.5, y)
    ops.roi_pool_backward(x, rois, 0.5, y, y, dx)
    record_arrays(y, dx)

    for sampling_ratio in (0, 2):
        ops.roi_align_forward(x, rois, 0.5, sampling_ratio, y)
        ops.roi_align_backward(rois, 0.5, sampling_ratio, y, dx)
        record_arrays(y, dx)

    drois = ops.empty(rois.shape)
    ops.crop_and_resize_forward(x, rois, 0.5, y)
    ops.crop_and_resize_backward(rois, 0.5, y, dx)
    ops.crop_and_resize_backward_rois(x, rois, 0.5, y, drois)
    record_arrays(y, dx, drois)

    argmax = ops.empty(y.shape, np.uint8)
    for params in (MaxAlignParams(0.0, 2, 2), MaxAlignParams(0.5, 4, 2)):
        ops.roi_max_align_forward(x, rois, 0.5, params, y, argmax)
        ops.roi_max_align_backward(rois, 0.5, params, y, argmax, dx)
        record_arrays(y, dx)

    score_maps = ops.to_device(np.tile(host_x, 4))
    ops.ps_roi_pool_forward(score_maps, rois, 0.5, y)
    ops.ps_roi_pool_backward(rois, 0.5, y, score_maps)
    record_arrays(y, score_maps)
    return results


def test_roi_pooling_matches_cpu_on_non_finite_rois(cuda):
    rng = np.random.default_rng(0)
    values = np.float32([np.nan, np.inf, -np.inf, 3e38, -1, 0, 0.5, 1, 2, 7])
    rois = rng.choice(values, (400, 5))
    x = rng.standard_normal((2, 5, 6, 3), np.float32)
    results = []
    for ops in (cuda, get_cpu_ops()):
        with ops.activate():
            results.append(run_all_roi_operations(ops, x, rois))
    for actual, expected in zip(*results):
        assert_close(actual, expected)


def test_pool_forward_propagates_nan(device):
    with device.activate():
        y = device.empty((1, 1, 1, 1))
        device.pool_forward(device.to_device([[[[1], [np.nan], [2]]]]), Window(1, 3), False, y)
        assert np.isnan(device.download(y)).all()
