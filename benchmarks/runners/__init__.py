"""Adapters that run one model in caffe_lite, in torchvision and in inference engines."""
