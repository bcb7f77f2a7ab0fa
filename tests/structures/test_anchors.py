import numpy as np

from caffe_lite.structures.anchors import generate_base_anchors, generate_grid_anchors


def test_generate_base_anchors_orders_by_ratio_then_scale():
    anchors = generate_base_anchors(16, ratios=[0.5, 1], scales=[8, 16])
    assert anchors.tolist() == [
        [-84, -40, 99, 55],
        [-176, -88, 191, 103],
        [-56, -56, 71, 71],
        [-120, -120, 135, 135],
    ]


def test_generate_grid_anchors_orders_by_row_column_and_anchor():
    base_anchors = np.float32([[0, 0, 3, 3], [1, 1, 2, 2]])
    anchors = generate_grid_anchors(base_anchors, height=2, width=3, stride=10)
    assert anchors.reshape(2, 3, 2, 4)[1, 2].tolist() == [[20, 10, 23, 13], [21, 11, 22, 12]]
