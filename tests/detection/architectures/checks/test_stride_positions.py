"""The check of the layer in which a ResNet's block has its stride."""

import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.checks.stride_positions import check_stride_positions
from caffe_lite.proto.weights import read_weights

from support.backbones import make_narrow_resnet


def test_check_stride_positions_rejects_test_net_that_differs_from_snapshot(tmp_path):
    make_narrow_resnet(strided_branch="a").save(tmp_path / "snapshot.caffemodel")
    weights = read_weights(tmp_path / "snapshot.caffemodel")
    check_stride_positions(make_narrow_resnet(strided_branch="a").graph, weights)
    with pytest.raises(caffe.CaffeError, match="'res3a_branch2a' needs stride: 2"):
        check_stride_positions(make_narrow_resnet(strided_branch="b").graph, weights)
