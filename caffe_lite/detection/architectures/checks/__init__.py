"""Checks that a net's anchors, strides and crops agree with each other and with its weights."""
