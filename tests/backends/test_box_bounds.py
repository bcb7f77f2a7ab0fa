"""No box operation accesses memory outside its arrays, whatever values it is given.

The CPU's kernels run here as Python, which checks every index. tests/backends/cuda runs this module
under AddressSanitizer for the CUDA kernels.
"""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cpu.kernels import boxes as box_kernels
from caffe_lite.backends.ops.boxes import MatchThresholds, SampleDivisor

from support.nets import assert_close, format_inputs, format_layer, format_python_layer, make_net

EXTREME_FLOATS = np.float32(
    [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -1, 0, 0.5, 1, 2, 7, 30, 45]
)
EXTREME_INDICES = np.int32([-(2**31), -2, -1, 0, 1, 5, 11, 12, 10**6, 2**31 - 1])
BOX_COUNT = 40
GT_COUNT = 12


def run_box_operations(ops, seed):
    """Return the results that all devices must agree on, and those that are indices of boxes."""
    rng = np.random.default_rng(seed)

    def make_floats(*shape):
        return ops.to_device(rng.choice(EXTREME_FLOATS, shape))

    def make_indices(*shape):
        return ops.to_device(rng.choice(EXTREME_INDICES, shape), np.int32)

    boxes = make_floats(BOX_COUNT, 4)
    gt_boxes = make_floats(GT_COUNT, 4)
    indices = make_indices(BOX_COUNT)
    count = make_indices(1)
    gathered = ops.empty((BOX_COUNT, 4))
    scattered = ops.empty((GT_COUNT, 1))
    deltas = ops.empty((BOX_COUNT, 4))
    expanded = ops.empty((BOX_COUNT, 3, 4))
    packed_count = ops.empty((1,), np.int32)
    output_count = ops.empty((1,), np.int32)

    ops.gather_rows(gt_boxes, indices, gathered, 3, count)
    ops.scatter_add_rows(ops.to_device(np.ones((BOX_COUNT, 1))), indices, scattered)
    ops.encode_boxes(boxes, gt_boxes, indices, deltas)
    ops.decode_boxes(boxes, make_floats(BOX_COUNT, 4), make_floats(3), deltas)
    ops.expand_by_class(ops.to_device(np.ones((1, 4))), make_floats(BOX_COUNT), expanded)
    scores = ops.mask_small_box_scores(make_floats(BOX_COUNT, 1), boxes, make_floats(3), 2)
    rois = make_floats(GT_COUNT, 5)
    roi_deltas = make_floats(GT_COUNT, 2, 4)
    ops.decode_rois(rois, roi_deltas, make_floats(2, 4), make_floats(2, 6), indices, 1, False)
    grouped = ops.group_rows_by_image(make_floats(BOX_COUNT, 1), count, 3, BOX_COUNT)
    packed = ops.pack_indices(make_indices(3), 10, BOX_COUNT, packed_count)

    concatenated = ops.concatenate_boxes(
        gt_boxes, make_indices(1), boxes[GT_COUNT:], make_indices(1)
    )
    thresholds = MatchThresholds(0.5, 0, 0.5, best_is_foreground=True)
    gt_indices, candidate_mask = ops.match_boxes(*concatenated, gt_boxes, count, thresholds)
    sample = ops.sample_boxes(candidate_mask, ops.to_device([seed], np.uint64), 4, 16, output_count)
    ops.fill_sampled_rows(sample, make_floats(2, 4), SampleDivisor.CATEGORY_COUNT, deltas)
    top_indices, _ = ops.select_top_k(scores, BOX_COUNT, count)
    survivors = [
        ops.apply_nms(boxes[None], make_indices(1), 0.3, 9, output_count, labels)
        for labels in (None, make_floats(1, BOX_COUNT))
    ]

    exact_results = [gathered, scattered, expanded, *grouped, packed, packed_count, *concatenated]
    box_indices = [gt_indices, sample.indices, top_indices, *survivors]
    return [
        [ops.download(array).copy() for array in arrays] for arrays in (exact_results, box_indices)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_box_operations_stay_in_bounds_with_extreme_values(cuda, seed, monkeypatch):
    for name in ("match_boxes", "decode_rois", "apply_nms"):
        monkeypatch.setattr(box_kernels, name, getattr(box_kernels, name).py_func)
    results_by_device = []
    for ops in (get_cpu_ops(), cuda):
        with ops.activate(), np.errstate(all="ignore"):
            exact_results, box_indices = run_box_operations(ops, seed)
        for indices in box_indices:
            assert indices.min() >= -1
            assert indices.max() < BOX_COUNT
        results_by_device.append(exact_results)
    for expected, actual in zip(*results_by_device):
        np.testing.assert_array_equal(actual, expected)


def format_target_net():
    """Return a net of the three RPN layers, whose ground truth comes from an earlier layer."""
    anchors = "{feat_stride: 16, scales: [1, 2], ratios: [1]}"
    return (
        format_inputs(scores=(2, 4, 5, 5), deltas=(2, 8, 5, 5), im_info=(2, 3), fed_gt=(30, 6))
        + format_layer("Split", "fed_gt", "gt")
        + format_python_layer(
            "rpn.proposal_layer.ProposalLayer", "scores deltas im_info", "proposals", anchors
        )
        + format_python_layer(
            "rpn.anchor_target_layer.AnchorTargetLayer",
            "scores gt im_info",
            "rpn_labels rpn_targets rpn_inside rpn_outside",
            anchors,
        )
        + format_python_layer(
            "rpn.proposal_target_layer.ProposalTargetLayer",
            "proposals gt",
            "rois labels targets inside outside",
            "num_classes: 3",
        )
    )


def test_target_layers_confine_extreme_ground_truth_to_its_image(cuda):
    """A GPU does not validate the output of an earlier layer, since that would synchronize."""
    rng = np.random.default_rng(0)
    scores = rng.random((2, 4, 5, 5))
    first_image_gt = [[10, 10, 40, 45, 2, 0]]
    extreme_gt = rng.choice(EXTREME_FLOATS, (29, 6))
    extreme_gt[:, 5] = rng.choice([1, 1, 1, np.nan, -1, 2, 3e38], 29)
    extreme_deltas = rng.choice(EXTREME_FLOATS, (8, 5, 5))

    def compute_first_image_targets(second_image_gt, second_image_deltas):
        outputs = make_net(format_target_net(), device=cuda, seed=0).forward(
            scores=scores,
            deltas=np.stack([np.zeros((8, 5, 5)), second_image_deltas]),
            im_info=[[80, 80, 1]] * 2,
            fed_gt=np.vstack([second_image_gt, first_image_gt]),
        )
        is_first_image = outputs["rois"][:, 0] == 0
        targets = {name: outputs[name][is_first_image] for name in ("rois", "labels", "targets")}
        return targets | {"rpn_labels": outputs["rpn_labels"][0]}

    valid_gt = np.tile([5, 5, 60, 60, 1, 1], (29, 1))
    expected = compute_first_image_targets(valid_gt, np.zeros((8, 5, 5)))
    actual = compute_first_image_targets(extreme_gt, extreme_deltas)
    assert expected["labels"].max() == 2
    for name in expected:
        assert_close(actual[name], expected[name])
