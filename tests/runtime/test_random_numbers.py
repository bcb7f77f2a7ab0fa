"""Seeds, and the random draws that layers make in each pass."""

import numpy as np
import pytest
from scipy import stats

import caffe_lite as caffe

from support.nets import format_inputs, format_layer, make_net

ONES = np.ones((8, 10, 20, 25), np.float32)


def make_dropout_net(settings="", **options):
    block = f"dropout_param {{ dropout_ratio: 0.25 {settings} }}"
    layers = format_layer("Dropout", "x", "y", block) + format_layer("Dropout", "x", "z", block)
    return make_net(format_inputs(x=ONES.shape) + layers, **options)


def draw_mask(net):
    return net.forward(x=ONES)["y"].copy()


@pytest.mark.parametrize(("settings", "scale"), [("", 4 / 3), ("scale_train: false", 1)])
def test_dropout_is_independent_across_layers_passes_and_channels(device, settings, scale):
    net = make_dropout_net(settings, seed=0)
    mask = draw_mask(net)
    assert np.unique(mask) == pytest.approx([0, scale])
    assert stats.binomtest(int((mask == 0).sum()), mask.size, 0.25).pvalue > 0.01
    other_layer_mask = net.blobs["z"].data.copy()
    for other_mask in (other_layer_mask, draw_mask(net), np.roll(mask, 1, axis=1)):
        assert abs(np.corrcoef(mask.ravel(), other_mask.ravel())[0, 1]) < 0.02


def test_dropout_mask_is_equal_on_cpu_and_gpu(cuda):
    gpu_mask = draw_mask(make_dropout_net(seed=2, device=cuda))
    np.testing.assert_array_equal(gpu_mask, draw_mask(make_dropout_net(seed=2)))


def test_unseeded_nets_draw_different_numbers():
    assert not np.array_equal(draw_mask(make_dropout_net()), draw_mask(make_dropout_net()))


def test_set_random_seed_applies_to_existing_and_new_nets():
    net = make_dropout_net()
    masks = []
    for seed in (1, 2, 1):
        caffe.set_random_seed(seed)
        masks.append(draw_mask(net))
    np.testing.assert_array_equal(masks[2], masks[0])
    np.testing.assert_array_equal(draw_mask(make_dropout_net()), masks[0])
    assert not np.array_equal(masks[1], masks[0])


def test_dummy_data_refills_only_random_tops(device):
    fillers = 'data_filler { value: 2 } data_filler { type: "gaussian" }'
    block = f"dummy_data_param {{ shape {{ dim: 50 }} {fillers} }}"
    net = make_net(format_layer("DummyData", "", "constant noise", block))
    assert (net.blobs["constant"].data == 2).all()
    net.blobs["constant"].data[...] = 3
    first_noise = net.forward()["noise"].copy()
    assert (net.blobs["constant"].data == 3).all()
    assert not np.array_equal(first_noise, net.forward()["noise"])
