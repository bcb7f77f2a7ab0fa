"""InnerProduct and Embed. The golden and BVLC cases check their values."""

from support.layer_runs import assert_layer_rejected


def test_inner_product_rejects_missing_num_output():
    assert_layer_rejected("InnerProduct", "", "needs a num_output above 0")


def test_embed_rejects_missing_input_dim():
    assert_layer_rejected("Embed", "embed_param { num_output: 2 }", "needs an input_dim above 0")


def test_embed_rejects_index_out_of_range():
    settings = "embed_param { num_output: 2 input_dim: 9 }"
    assert_layer_rejected("Embed", settings, "is not from 0 to 8")
